"""A checkpoint's tensors by name. A quantized weight comes as its stored codes times its stored scales."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gemmexp.models.packed_integers import block_size, from_awq, from_compressed_tensors, from_gptq
from gemmexp.spec.errors import InputError
from gemmexp_kernels import Format
from gemmexp_kernels.quantized import decode

_E2M1 = Format("e2m1", (1, 16), "e4m3")


class StoredWeights:
    """A file is open only while it is read, since its mapped pages count as the process's memory."""

    def __init__(self, shards: Iterable[Path], quantization_config: Mapping[str, Any] | None = None) -> None:
        self._config = quantization_config or {}
        self._files: dict[str, Path] = {}
        for path in shards:
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise InputError(f"{path} is not a safetensors file, or was not copied whole ({error})") from None

    def names(self) -> Sequence[str]:
        """As an unquantized checkpoint has them, and those of the scales and zero points."""
        return [re.sub(r"_packed$|_blocks$|(?<=\.)q(?=weight$)", "", name) for name in self._files]

    def read(self, name: str) -> torch.Tensor:
        try:
            return self._packed(name) if name not in self._files else self._scaled(name, self._raw(name))
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"the checkpoint's {name} is quantized in a way that cannot be read: {cause}") from None

    def _packed(self, name: str) -> torch.Tensor:
        module = name.removesuffix("weight")
        if f"{module}qweight" in self._files:
            codes, zeros, scales = (self._raw(module + leaf) for leaf in ("qweight", "qzeros", "scales"))
            if self._config.get("quant_method") == "awq":
                return from_awq(codes, zeros, scales)
            exact = "gptq_v2" in (self._config.get("checkpoint_format"), self._config.get("format"))
            return from_gptq(codes, zeros, scales, self._first(f"{module}g_idx"), exact)
        if f"{name}_blocks" in self._files:  # gpt-oss multiplies by its experts untransposed.
            values = decode(self._raw(f"{name}_blocks"), _E2M1) * _floats(self._raw(f"{name}_scales"))[..., None]
            return values.flatten(-2).mT
        if (codes := self._raw(f"{name}_packed")).dtype != torch.int32:
            return self._scaled(name, codes)
        shape, scales = self._raw(f"{name}_shape"), self._raw(f"{name}_scale")
        optional = self._first(f"{name}_zero_point"), self._first(f"{name}_g_idx")
        return from_compressed_tensors(codes, shape, scales, *optional)

    def _scaled(self, name: str, codes: torch.Tensor) -> torch.Tensor:
        if codes.itemsize > 1 or not (codes.is_floating_point() or name.endswith("weight")):
            return codes
        scales = self._first(f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('weight')}scale")
        if scales is None:
            raise ValueError(f"it is {codes.dtype}, and has no scales")
        if codes.dtype == torch.uint8 and scales.itemsize > 1:
            raise ValueError(f"it is packed in bytes, with scales in {scales.dtype}")
        is_e2m1 = not codes.is_floating_point() and scales.itemsize == 1
        values = decode(codes.view(torch.uint8), _E2M1) if is_e2m1 else codes.float()
        values *= _spread(_floats(scales), values.shape)
        if (multiplier := self._first(f"{name}_scale_2")) is not None:
            values *= multiplier.float()
        if (divisor := self._first(f"{name}_global_scale")) is not None:
            values /= divisor.float()
        return values

    def _first(self, *names: str) -> torch.Tensor | None:
        return next((self._raw(name) for name in names if name in self._files), None)

    def _raw(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            return file.get_tensor(name).clone()


def _floats(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """So that they broadcast to the values."""
    scales = scales.reshape([*scales.shape, *[1] * (len(shape) - scales.ndim)])
    for axis, (size, count) in enumerate(zip(shape, scales.shape, strict=True)):
        if count > 1:
            scales = scales.repeat_interleave(block_size(size, count), axis).narrow(axis, 0, size)
    return scales

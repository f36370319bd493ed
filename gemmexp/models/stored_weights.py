"""A checkpoint's tensors by name. A quantized weight comes as its stored codes times its stored scales."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gemmexp.spec.errors import InputError
from gemmexp_kernels import Format
from gemmexp_kernels.quantized import decode

_E2M1 = Format("e2m1", (1, 16), "e4m3")
_BLOCK_SIZES = (128, 32, 16, 1)


class StoredWeights:
    """A file is open only while it is read, since its mapped pages count as the process's memory."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in shards:
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise InputError(f"{path} is not a safetensors file, or was not copied whole ({error})") from None

    def names(self) -> Sequence[str]:
        """As an unquantized checkpoint has them, and those of the scales."""
        return [name.removesuffix("_packed") for name in self._files]

    def read(self, name: str) -> torch.Tensor:
        codes = self._raw(name if name in self._files else f"{name}_packed")
        names = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('weight')}scale")
        scales = next((self._raw(each) for each in names if each in self._files), None)
        if codes.itemsize > 1 and name in self._files:
            return codes
        if scales is None and (codes.is_floating_point() or name.endswith("weight")):
            raise InputError(f"the checkpoint has {name} as {codes.dtype}, but no scales for it")
        if scales is None:
            return codes
        if codes.itemsize > 1:
            raise InputError(f"the checkpoint has {name} packed in {codes.dtype}, which cannot be read")
        values = decode(codes, _E2M1) if codes.dtype == torch.uint8 else codes.float()
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        values *= _spread(scales, values.shape, name)
        if f"{name}_scale_2" in self._files:
            values *= self._raw(f"{name}_scale_2").float()
        if f"{name}_global_scale" in self._files:
            values /= self._raw(f"{name}_global_scale").float()
        return values

    def _raw(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            return file.get_tensor(name).clone()


def _spread(scales: torch.Tensor, shape: torch.Size, name: str) -> torch.Tensor:
    """One for each value. The last block along an axis may be short."""
    scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
    for axis, (size, count) in enumerate(zip(shape, scales.shape, strict=True)):
        if count > 1:
            block = next((each for each in (*_BLOCK_SIZES, size // count) if each and -(-size // each) == count), None)
            if block is None:
                raise InputError(f"the scales {list(scales.shape)} of {name} do not fit its shape, {list(shape)}")
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return scales

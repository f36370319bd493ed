"""A weight that exists only in quantized form."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import Quantized, allocate, describe
from gemmexp_kernels.quantizers.api import quantize


class FrozenWeight(torch.nn.Module):
    """Its buffers are a Quantized's tensors. Modelling code may ask it for a weight's `shape`, `dtype` and `device`."""

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    zeros: Tensor | None
    requires_grad = False
    _is_hf_initialized = True  # or transformers, having loaded a model, would try to fill it with random numbers

    def __init__(self, weight: Tensor, format: Format, backend: Backend) -> None:
        super().__init__()
        self.format, self.shape, self.dtype = format, weight.shape, weight.dtype
        if weight.is_meta:
            quantized = allocate(weight.shape, format, weight.device)
        else:
            quantized = quantize(weight, format, backend=backend)
        for name in ("codes", "scales", "tensor_scale", "zeros"):
            self.register_buffer(name, getattr(quantized, name))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.codes, self.scales, self.format, self.tensor_scale, self.zeros)

    def __matmul__(self, other: Tensor) -> Tensor:
        """Mamba's layers multiply by `dt_proj.weight` without calling its module."""
        return self.quantized.dequantize().to(other.dtype) @ other

    def extra_repr(self) -> str:
        return f"{list(self.shape)} in {self.format.name}"

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """The buffers follow a model to another device, but not to another type."""
        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        for name, buffer in list(self.named_buffers()):
            # As bytes, they are not cast.
            setattr(self, name, fn(buffer.flatten().view(torch.uint8)).view(buffer.dtype).view(buffer.shape))
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Copying would cast codes of another format without a word."""
        for name, buffer in self.named_buffers():
            if (given := state.get(prefix + name, buffer)).dtype != buffer.dtype:
                raise ValueError(f"{prefix}{name} is {describe(given)}, but {self.format.name} needs {buffer.dtype}")
        super()._load_from_state_dict(state, prefix, *args)

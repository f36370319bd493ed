"""A weight that exists only in quantized form."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.packed import Packed, prepack
from gemmexp_kernels.quantized import Quantized, allocate, describe
from gemmexp_kernels.quantizers.api import quantize

_TENSORS = ("codes", "scales", "tensor_scale", "zeros")


class FrozenWeight(torch.nn.Module):
    """Its buffers are a Quantized's tensors. Modelling code may ask it for a weight's `shape`, `dtype` and `device`.

    They are prepacked while they are where the Hopper kernels run. A state dict always has the plain layout.
    """

    codes: Tensor
    scales: Tensor | None
    tensor_scale: Tensor | None
    zeros: Tensor | None
    requires_grad = False
    _is_hf_initialized = True  # or transformers, having loaded a model, would try to fill it with random numbers

    def __init__(self, weight: Tensor, recipe: Recipe, backend: Backend) -> None:
        super().__init__()
        self.recipe, self.shape, self.dtype = recipe, weight.shape, weight.dtype
        self.backend: Backend = backend
        if weight.is_meta:
            self._hold(allocate(weight.shape, recipe.w, weight.device))
        else:
            self._hold(quantize(weight, recipe.w, backend=backend))
        self.pack()

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def quantized(self) -> Quantized:
        fields = self.codes, self.scales, self.recipe.w, self.tensor_scale, self.zeros
        size = self.shape[-2], self.shape[-1]
        return Packed(*fields, size=size, layout=self._layout) if self._layout else Quantized(*fields)

    def pack(self) -> None:
        if self.backend in ("auto", "hopper") and backends.capability(self.device) == (9, 0):
            self._hold(prepack(self.quantized, self.recipe.x))

    def __matmul__(self, other: Tensor) -> Tensor:
        """Mamba's layers multiply by `dt_proj.weight` without calling its module."""
        return self.quantized.dequantize().to(other.dtype) @ other

    def extra_repr(self) -> str:
        return f"{list(self.shape)} in {self.recipe.w.name}"

    def _hold(self, weight: Quantized) -> None:
        self._layout = weight.layout if isinstance(weight, Packed) else 0
        for name in _TENSORS:
            self.register_buffer(name, getattr(weight, name))

    def _plain(self) -> Quantized:
        return weight.unpack() if isinstance(weight := self.quantized, Packed) else weight

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """The buffers follow a model to another device, but not to another type."""
        probe = fn(self.codes.new_empty(0, dtype=self.dtype))
        self.dtype = probe.dtype
        if probe.device != self.device and self._layout:
            self._hold(self._plain())
        for name, buffer in list(self.named_buffers()):
            # As bytes, they are not cast.
            setattr(self, name, fn(buffer.flatten().view(torch.uint8)).view(buffer.dtype).view(buffer.shape))
        self.pack()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain = self._plain()
        destination.update({prefix + name: each for name in _TENSORS if (each := getattr(plain, name)) is not None})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self._hold(self._plain())
        try:
            for name, buffer in self.named_buffers():
                # Copying would cast codes of another format without a word.
                if (given := state.get(prefix + name, buffer)).dtype != buffer.dtype:
                    wanted = f"{self.recipe.w.name} needs {buffer.dtype}"
                    raise ValueError(f"{prefix}{name} is {describe(given)}, but {wanted}")
            super()._load_from_state_dict(state, prefix, *args)
        finally:
            self.pack()

"""The layer's forward pass, in four stages: route, up, down and combine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format, Recipe
from gemmexp_kernels.matmul import eager
from gemmexp_kernels.moe import fused, reference
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.routing import Routing, empty_routing
from gemmexp_kernels.quantized import DTYPES, Quantized, allocate
from gemmexp_kernels.quantizers.operands import RowQuantizer


@dataclass(frozen=True)
class Spec:
    recipe: Recipe
    activation: Activation
    backend: Backend
    dtype: torch.dtype
    """Of y, and of all that lies between the GEMMs."""
    expert_parallel_size: int = 1


@dataclass(frozen=True)
class Projection:
    """One GEMM's weights [experts, n, k], its bias [experts, n], and the delayed scaling of its rows."""

    w: Quantized
    bias: Tensor | None = None
    state: list[Tensor] | None = None


class Stages:
    """What both passes do with one routing."""

    def __init__(self, spec: Spec, routing: Routing) -> None:
        self.spec, self.routing, self.device = spec, routing.fitted(), routing.counts.device
        self.kernels = kernels_for(spec, self.device)

    def fuses(self, format: Format) -> bool:
        """Whether the kernels write this format themselves. A 16-bit one needs no quantizer at all."""
        return format.scheme == "block" and _in_triton(self.spec, self.device)

    def quantizer(self, format: Format, state: list[Tensor] | None, seed: Tensor | None = None) -> RowQuantizer:
        return RowQuantizer(format, self.spec.recipe, self.spec.backend, state, seed)

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(len(self.routing.tokens), width, dtype=dtype, device=self.device)

    def multiply(self, rows: Quantized, w: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        fast, backend = self.spec.recipe.fast_accumulation, self.spec.backend
        expected_m = 0 if (ranks := self.spec.expert_parallel_size) == 1 else -(-self.routing.rows.numel() // ranks)
        return eager.multiply(rows, w, self.routing.counts, bias, None, dtype, fast, backend, None, 0, expected_m)

    def gathered(self, x: Tensor, quantizer: RowQuantizer, columnwise: bool = False) -> tuple[Quantized, Any]:
        """x's sorted rows, as `quantize_grouped` would return them."""
        format = quantizer.format
        dtype = DTYPES[format.element] if format.bits == 16 else x.dtype
        fill = functools.partial(self.kernels.gather, x, self.routing)
        return self._quantized(fill, x.shape[1], dtype, quantizer, columnwise)

    def in_epilogue(self, format: Format, w: Quantized, width: int) -> bool:
        """Whether the GEMM of such rows by w can take the activation, or its gradient, along."""
        spec = self.spec
        is_16_bit = spec.dtype == DTYPES[format.element] if format.bits == 16 else spec.dtype.itemsize == 2
        call = spec.backend, format, w, width, self.routing, spec.activation
        return is_16_bit and fused.applies(*call, spec.expert_parallel_size)

    def up(
        self, x: Tensor, projection: Projection, down_state: list[Tensor] | None, keep: bool
    ) -> tuple[Quantized, Tensor | None]:
        """Gathers, multiplies, activates and requantizes. Returns that, and the pre-activation if it is to be kept."""
        format, activation, w = self.spec.recipe.x, self.spec.activation, projection.w
        width, dtype = w.shape[1] // activation.halves, self.spec.dtype
        if self.in_epilogue(format, w, width):
            kept = self.empty(w.shape[1], dtype) if keep else None
            return fused.up(x, format, w, projection.bias, self.routing, activation, kept, dtype), kept
        rows, _ = self.gathered(x, self.quantizer(format, projection.state))
        pre = self.multiply(rows, w, projection.bias, dtype)
        del rows
        fill = functools.partial(self.kernels.activate, pre, self.routing, activation)
        a, _ = self._quantized(fill, width, dtype, self.quantizer(format, down_state), False)
        return a, pre if keep else None

    def _quantized(
        self, fill: Callable[[Any], None], width: int, dtype: torch.dtype, quantizer: RowQuantizer, columnwise: bool
    ) -> tuple[Quantized, Any]:
        if self.fuses(quantizer.format) and not columnwise:
            fill(rowwise := allocate((len(self.routing.tokens), width), quantizer.format, self.device))
            return rowwise, None
        fill(values := self.empty(width, dtype))
        return quantizer(values, self.routing.counts, columnwise)


def forward(
    spec: Spec, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, keep: bool
) -> tuple[Tensor, Tensor | None, Routing]:
    """y, the pre-activation if it is to be kept, and the routing. The arguments are contiguous, and checked."""
    experts, width, _ = up.w.shape
    if not ids.numel():
        routing = empty_routing(ids, experts)
        routing.counts.zero_()
        return torch.zeros_like(x, dtype=spec.dtype), x.new_empty(0, width, dtype=spec.dtype) if keep else None, routing
    with backends.on(x.device):
        routing = kernels_for(spec, x.device).route(ids, experts)
        stages = Stages(spec, routing)
        a, kept = stages.up(x, up, down.state, keep)
        outputs = stages.multiply(a, down.w, down.bias, spec.dtype)
        del a
        return stages.kernels.combine(outputs, routing, weights), kept, routing


def kernels_for(spec: Spec, device: torch.device) -> Any:
    """The module that has the steps between the GEMMs."""
    if not _in_triton(spec, device):
        return reference
    from gemmexp_kernels.moe import portable

    return portable


def _in_triton(spec: Spec, device: torch.device) -> bool:
    return backends.choose_memory_bound(spec.backend, device, spec.recipe.x) == "triton"

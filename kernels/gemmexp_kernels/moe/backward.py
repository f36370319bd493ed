"""The layer's backward pass, from x, the pre-activation and the routing alone.

With p the router's weight, a the activation and da = dy W_down: p's gradient is <da, a>, a's is p da, and W_down's is
dy^T (p a). So the down-projection's output is never needed, and dy is gathered unweighted.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.gradients import WeightGradient, bias_gradient
from gemmexp_kernels.moe import fused
from gemmexp_kernels.moe.forward import Spec, Stages
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.quantized import Quantized, allocate
from gemmexp_kernels.quantizers import hopper
from gemmexp_kernels.quantizers.operands import RowQuantizer
from gemmexp_kernels.splits import most_tiles


@dataclass(frozen=True)
class Transposed:
    """One projection, as the backward pass sees it."""

    w_t: Quantized | None
    """None for the up-projection if x needs no gradient."""
    gradient: WeightGradient | None
    bias: Tensor | None
    state: list[Tensor] | None = None
    """The delayed scaling of its output's gradient."""


class Gradients(NamedTuple):
    """Those of the projections' weights go where `Transposed.gradient` says. All but x's are fp32."""

    x: Tensor | None
    weights: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


def backward(
    spec: Spec,
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    pre: Tensor,
    routing: Routing,
    up: Transposed,
    down: Transposed,
    seed: Tensor | None,
) -> Gradients:
    if not weights.numel():
        return _of_no_tokens(x, weights, up, down)
    format, counts = spec.recipe.dy, routing.counts
    assert format is not None and down.w_t is not None
    with backends.on(x.device), torch.autocast(x.device.type, enabled=False):
        stages = _Backward(spec, routing)
        dy_rows, dy_columns = stages.both_copies(dy, stages.quantizer(format, down.state, seed), bool(down.gradient))
        quantizer = stages.quantizer(format, up.state, None if seed is None else seed + len(counts))
        inner = stages.through_down(dy_rows, pre[: dy_rows.shape[0]], weights, quantizer, up, down)
        del dy_rows
        dweights, up_bias, down_bias, dx = inner.dots, None, None, None
        if down.gradient:
            down.gradient.write(dy_columns, inner.weighted_columns, counts, spec.backend)
        del dy_columns
        if up.gradient:
            up.gradient.write(inner.columns, stages.columnwise(x), counts, spec.backend)
        if up.w_t is not None:
            dx = stages.kernels.combine(stages.multiply(inner.rows, up.w_t, None, x.dtype), routing, None)
        if up.bias is not None:
            up_bias = bias_gradient(inner.values, counts, format, spec.backend)
        if down.bias is not None:
            dots, down_bias = _through_down_bias(dy.float(), weights.float(), down.bias.float(), routing)
            dweights += dots
    return Gradients(dx, dweights, up_bias, down_bias)


class _Inner(NamedTuple):
    """The pre-activation's gradient in each form that is wanted, and what comes from the same read."""

    values: Any
    rows: Any
    columns: Any
    weighted_columns: Any
    dots: Tensor


class _Backward(Stages):
    def both_copies(self, dy: Tensor, quantizer: RowQuantizer, columnwise: bool) -> tuple[Quantized, Any]:
        format = quantizer.format
        if not (columnwise and self.fuses(format)):
            return self.gathered(dy, quantizer, columnwise)
        rowwise = allocate((len(self.routing.tokens), dy.shape[1]), format, self.device)
        return rowwise, self._gathered_columnwise(dy, format, rowwise)

    def columnwise(self, x: Tensor) -> Quantized:
        """Made from the 16-bit x, with scales from its own values even in a delayed recipe."""
        format = self.spec.recipe.x
        if self.fuses(format):
            return self._gathered_columnwise(x, format, None)
        return self.gathered(x, self.quantizer(format, None), True)[1]

    def through_down(
        self, dy: Quantized, pre: Tensor, weights: Tensor, quantizer: RowQuantizer, up: Transposed, down: Transposed
    ) -> _Inner:
        """Back through the down-projection and the activation."""
        assert down.w_t is not None
        width, rest = down.w_t.shape[1], (weights, self.routing, self.spec.activation)
        values, weighted = torch.empty_like(pre), self.empty(width, pre.dtype) if down.gradient else None
        if self.in_epilogue(dy.format, down.w_t, width):
            dots = fused.activation_gradient(dy, down.w_t, pre, *rest, values, weighted)
        else:
            da = self.multiply(dy, down.w_t, None, pre.dtype)
            dots = self.kernels.activation_gradient(pre, da, *rest, values, weighted)
        weighted_columns = None if weighted is None else self._columnwise_of_sorted(weighted)
        del weighted
        return _Inner(values, *quantizer(values, self.routing.counts, bool(up.gradient)), weighted_columns, dots)

    def _columnwise_of_sorted(self, rows: Tensor) -> Quantized:
        format, counts = self.spec.recipe.x, self.routing.counts
        if self.fuses(format):
            copy = self._empty_columnwise(rows.shape[1], format)
            if hopper.filled(self.spec.backend, rows, None, copy, counts):
                return copy
        return self.quantizer(format, None)(rows, counts, True)[1]

    def _gathered_columnwise(self, x: Tensor, format: Format, rowwise: Quantized | None) -> Quantized:
        """Also fills `rowwise`."""
        copy, routing = self._empty_columnwise(x.shape[1], format), self.routing
        if not hopper.filled(self.spec.backend, x, rowwise, copy, routing.counts, routing.tokens):
            self.kernels.gather_columnwise(x, routing, copy)
            if rowwise is not None:
                self.kernels.gather(x, routing, rowwise)
        return copy

    def _empty_columnwise(self, width: int, format: Format) -> Quantized:
        blocks = most_tiles(len(self.routing.tokens), len(self.routing.counts), BLOCK)
        return allocate((blocks, width, BLOCK), format, self.device)


def _through_down_bias(dy: Tensor, weights: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The bias's share of the router weights' gradient, and its own gradient: two small dense GEMMs."""
    ends = routing.counts.cumsum(0, dtype=torch.int32)
    rows = routing.rows[..., None]
    chosen = (rows >= ends - routing.counts) & (rows < ends)
    dots = torch.where(chosen, (dy @ bias.T)[:, None], 0).sum(2)
    return dots, torch.where(chosen, weights[..., None], 0).sum(1).T @ dy


def _of_no_tokens(x: Tensor, weights: Tensor, up: Transposed, down: Transposed) -> Gradients:
    for gradient in (up.gradient, down.gradient):
        if gradient and not gradient.accumulate:
            gradient.out.zero_()
    biases = (None if each.bias is None else torch.zeros_like(each.bias, dtype=torch.float32) for each in (up, down))
    dx = None if up.w_t is None else torch.zeros_like(x)
    return Gradients(dx, torch.zeros_like(weights, dtype=torch.float32), *biases)

"""A linear layer's three GEMMs, for autograd."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gemmexp_kernels import checkpointing
from gemmexp_kernels.gradients import bias_gradient
from gemmexp_kernels.matmul.api import gemm, grouped_gemm
from gemmexp_kernels.nn.recipe_module import (
    Copies,
    RecipeModule,
    backward_error,
    check_trainable,
    needs_gradient,
    output_dtype,
    rounding_seed,
)
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers.operands import RowQuantizer
from gemmexp_kernels.quantizing_gemm import quantize_and_multiply
from gemmexp_kernels.splits import Splits


def linear(
    layer: RecipeModule, rows: Tensor, weight: Tensor, bias: Tensor | None, splits: Splits | None, is_first: bool | None
) -> Tensor:
    """`weight` and `bias` are the layer's own. With no splits, the weight is one matrix."""
    if not layer.frozen:
        check_trainable(layer.recipe, rows, weight)
    (copies,) = layer._copies(is_first, [needs_gradient(rows)])
    state = layer._scaling_state("x", checkpointing.is_recomputation())
    if splits is None and (state or any(needs_gradient(each) for each in (rows, weight, bias))):
        splits = rows.new_full((1,), len(rows), dtype=torch.int32)
    step = _Step(layer, splits, copies, state, output_dtype(rows), needs_gradient(weight))
    if splits is None:
        options = step.out_dtype, layer.recipe.fast_accumulation, layer.backend
        return quantize_and_multiply(rows, layer.recipe.x, copies.w, bias, *options)
    return _Linear.apply(rows, weight, bias, step)


@dataclass(frozen=True)
class _Step:
    layer: RecipeModule
    splits: Any
    copies: Copies
    state: list[Tensor] | None
    """The delayed scaling of x."""
    out_dtype: torch.dtype
    wants_wgrad: bool

    def multiply(self, rows: Quantized, w: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        fast, backend = self.layer.recipe.fast_accumulation, self.layer.backend
        if len(w.shape) == 2:
            return gemm(rows, w, bias=bias, out_dtype=dtype, fast_accumulation=fast, backend=backend)
        return grouped_gemm(rows, w, self.splits, bias=bias, out_dtype=dtype, fast_accumulation=fast, backend=backend)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, step: _Step) -> Any:
        recipe, (w, w_t) = step.layer.recipe, step.copies
        # 16-bit weights may be the parameter's own memory. Saving them lets autograd notice if it changes.
        aliased = w_t.codes if w_t is not None and w_t.scales is None else None
        rowwise, kept = RowQuantizer(recipe.x, recipe, step.layer.backend, step.state)(x, step.splits, step.wants_wgrad)
        ctx.save_for_backward(*((kept.codes, kept.scales, kept.tensor_scale) if kept else (None,) * 3), aliased)
        ctx.step, ctx.weight, ctx.x_dtype = step, weight, x.dtype
        return step.multiply(rowwise, w, bias, step.out_dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        step: _Step = ctx.step
        layer, recipe = step.layer, step.layer.recipe
        if recipe.dy is None and ctx.needs_input_grad[0]:
            raise backward_error(recipe)
        # The gradient of a sum or a mean arrives as one expanded value.
        dy, dx, dw, db = dy.contiguous(), None, None, None
        codes, scales, tensor_scale, _ = ctx.saved_tensors
        if recipe.dy and (step.wants_wgrad or ctx.needs_input_grad[0]):
            state, seed = layer._scaling_state("dy"), rounding_seed(recipe, layer.seed, dy.device)
            quantizer = RowQuantizer(recipe.dy, recipe, layer.backend, state, seed)
            rowwise, columnwise = quantizer(dy, step.splits, step.wants_wgrad)
        if step.wants_wgrad and (gradient := layer._gradients([ctx.weight], layer._transposed)[0]):
            gradient.write(columnwise, Quantized(codes, scales, recipe.x, tensor_scale), step.splits, layer.backend)
            dw = None if layer.fuse_wgrad_accumulation else gradient.out
        if ctx.needs_input_grad[0] and step.copies.w_t is not None:
            dx = step.multiply(rowwise, step.copies.w_t, None, ctx.x_dtype)
        if ctx.needs_input_grad[2]:
            db = bias_gradient(dy, step.splits, recipe.x, layer.backend).view(step.copies.w.shape[:-1])
        return dx, dw, db, None

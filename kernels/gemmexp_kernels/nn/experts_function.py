"""The whole MoE layer, for autograd."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gemmexp_kernels import checkpointing
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.moe import operators
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.backward import Transposed
from gemmexp_kernels.moe.forward import Projection, Spec
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.nn.recipe_module import (
    Copies,
    RecipeModule,
    backward_error,
    check_input,
    check_trainable,
    copies_of,
    fresh_gradient,
    needs_gradient,
    output_dtype,
    rounding_seed,
    upright,
)
from gemmexp_kernels.quantized import FLOAT_NAMES, describe


@dataclass(frozen=True)
class Layout:
    """How a module holds its experts, and what they compute."""

    activation: Activation
    up_name: str = "gate_up_proj"
    transposed: bool = False
    """The weights are [experts, in, out]."""
    expert_parallel_size: int = 1

    def parameters(self, module: torch.nn.Module) -> "Parameters":
        biases = (getattr(module, f"{name}_bias", None) for name in (self.up_name, "down_proj"))
        return Parameters(getattr(module, self.up_name), module.down_proj, *biases)  # type: ignore[arg-type]

    def upright(self, weight: Tensor) -> Tensor:
        return upright(weight, self.transposed)


class Parameters(NamedTuple):
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


def checked_routing(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As contiguous matrices, with a row for each token."""
    tokens = x.numel() // x.shape[-1]
    fits = isinstance(ids, Tensor) and ids.ndim and ids.shape[:-1] in (x.shape[:-1], (tokens,))
    if not fits or ids.dtype not in (torch.int32, torch.int64) or ids.device != x.device:
        raise ValueError(f"top_k_index must be int32 or int64 [{tokens}, top_k] on {x.device}, not {describe(ids)}")
    fits = isinstance(weights, Tensor) and weights.shape == ids.shape
    if not fits or weights.dtype not in FLOAT_NAMES or weights.device != x.device:
        wanted = f"bf16, fp16 or fp32 {list(ids.shape)} on {x.device}"
        raise ValueError(f"top_k_weights must be {wanted}, not {describe(weights)}")
    x, ids, weights = (each.reshape(tokens, each.shape[-1]).contiguous() for each in (x, ids, weights))
    return x, ids, weights


def experts(
    module: torch.nn.Module,
    layout: Layout,
    recipe: Recipe,
    backend: Backend,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    is_first: bool | None = None,
) -> Tensor:
    """`module` has the parameters. One of ours also keeps quantized weights and delayed scales."""
    parameters, layer = layout.parameters(module), module if isinstance(module, RecipeModule) else None
    up, down = layout.upright(parameters.up), layout.upright(parameters.down)
    check_input(x, up.shape[2], up)
    rows, ids, weights = checked_routing(x, ids, weights)
    if layer is None or not layer.frozen:
        check_trainable(recipe, rows, weights, *parameters)
    keep = recipe.dy is not None and any(needs_gradient(each) for each in (rows, weights, *parameters))
    if layer is None:
        copies = [copies_of(up, recipe, needs_gradient(rows), backend), copies_of(down, recipe, keep, backend)]
    else:
        copies = layer._copies(is_first, [needs_gradient(rows), keep])
    spec = Spec(recipe, layout.activation, backend, output_dtype(x), layout.expert_parallel_size)
    wants_wgrad = needs_gradient(parameters.up), needs_gradient(parameters.down)
    step = _Step(spec, layer, layout.transposed, copies, _states(layer, "x"), wants_wgrad, keep)
    return _Experts.apply(rows, ids, weights, *parameters, step).view(x.shape)


def _states(layer: RecipeModule | None, operand: str) -> list[list[Tensor] | None]:
    again = operand == "x" and checkpointing.is_recomputation()
    return [None if layer is None else layer._scaling_state(prefix + operand, again) for prefix in ("up_", "down_")]


@dataclass(frozen=True)
class _Step:
    """What comes in pairs is for the up-projection and the down-projection."""

    spec: Spec
    layer: RecipeModule | None
    transposed: bool
    copies: list[Copies]
    states: list[list[Tensor] | None]
    wants_wgrad: tuple[bool, bool]
    keep: bool


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        step: _Step,
    ) -> Tensor:
        first = Projection(step.copies[0].w, up_bias, step.states[0])
        second = Projection(step.copies[1].w, down_bias, step.states[1])
        y, pre, routing = operators.forward(step.spec, x, ids, weights, first, second, step.keep)
        # 16-bit weights may be the parameters' own memory. Saving them lets autograd notice if they change.
        aliased = (up, down) if step.spec.recipe.w.bits == 16 else ()
        ctx.save_for_backward(x, weights, pre, up_bias, down_bias, *routing, *aliased)
        ctx.step, ctx.parameters = step, (up, down)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        step: _Step = ctx.step
        if step.spec.recipe.dy is None:
            raise backward_error(step.spec.recipe)
        (x, weights, pre, up_bias, down_bias, *rest), layer = ctx.saved_tensors, step.layer
        wanted = [weight if wants else None for weight, wants in zip(ctx.parameters, step.wants_wgrad, strict=True)]
        if layer is None:
            gradients = [fresh_gradient(weight, step.transposed) for weight in wanted]
        else:
            gradients = layer._gradients(wanted, step.transposed)
        states = _states(layer, "dy")
        up = Transposed(step.copies[0].w_t, gradients[0], up_bias, states[0])
        down = Transposed(step.copies[1].w_t, gradients[1], down_bias, states[1])
        seed = rounding_seed(step.spec.recipe, None if layer is None else layer.seed, dy.device)
        # The gradient of a sum or a mean arrives as one expanded value.
        found = operators.backward(step.spec, dy.contiguous(), x, weights, pre, Routing(*rest[:4]), up, down, seed)
        fused = layer is not None and layer.fuse_wgrad_accumulation
        dws = [None if fused or gradient is None else gradient.out for gradient in gradients]
        return found.x, None, found.weights, *dws, found.up_bias, found.down_bias, None

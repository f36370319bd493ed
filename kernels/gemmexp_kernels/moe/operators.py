"""Each pass as one PyTorch operator, which is how torch.compile sees it. Eager calls skip this layer."""

from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels import traced
from gemmexp_kernels.formats import NAMED, Recipe
from gemmexp_kernels.gradients import WeightGradient
from gemmexp_kernels.moe import backward as backward_pass
from gemmexp_kernels.moe import forward as forward_pass
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.backward import Gradients, Transposed
from gemmexp_kernels.moe.forward import Projection, Spec
from gemmexp_kernels.moe.routing import Routing, empty_routing
from gemmexp_kernels.quantized import Quantized


def _encoded(spec: Spec) -> tuple[str, list[int], list[float], torch.dtype]:
    recipe, activation = spec.recipe, spec.activation
    names = [recipe.x.name, recipe.w.name, recipe.dy.name if recipe.dy else "", activation.function, spec.backend]
    flags = recipe.fast_accumulation, recipe.hadamard, activation.interleaved
    reals = [activation.alpha, activation.offset, *([] if activation.limit is None else [activation.limit])]
    counts = recipe.amax_history, recipe.margin, spec.expert_parallel_size
    return " ".join(names), [*counts, *(int(flag) for flag in flags)], reals, spec.dtype


def _decoded(names: str, integers: list[int], reals: list[float], dtype: torch.dtype) -> Spec:
    words: list[Any] = names.split(" ")
    (x, w, dy, function, backend), (history, margin, ranks, fast, hadamard, interleaved) = words, integers
    options: Any = {"amax_history": history, "margin": margin, "fast_accumulation": fast, "hadamard": hadamard}
    alpha, offset, limit = [*reals, None][:3]
    activation = Activation(function, alpha, limit, offset, bool(interleaved))  # type: ignore[arg-type]
    return Spec(Recipe(NAMED[x], NAMED[w], NAMED.get(dy), **options), activation, backend, dtype, ranks)


def _flat(w: Quantized | None) -> list[Tensor]:
    return [] if w is None else traced.flat(w)


def _whole(tensors: list[Tensor], spec: Spec, size: list[int] | None = None) -> Any:
    return traced.weights(tensors, spec.recipe.w, size) if tensors else None


@torch.library.custom_op("gemmexp::experts_forward", mutates_args=("up_state", "down_state"))
def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up_w: list[Tensor],
    up_bias: Tensor | None,
    up_state: list[Tensor],
    down_w: list[Tensor],
    down_bias: Tensor | None,
    down_state: list[Tensor],
    keep: bool,
    up_size: list[int] | None,
    down_size: list[int] | None,
    names: str,
    integers: list[int],
    reals: list[float],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    spec = _decoded(names, integers, reals, dtype)
    up, down = (
        Projection(_whole(up_w, spec, up_size), up_bias, up_state),
        Projection(_whole(down_w, spec, down_size), down_bias, down_state),
    )
    y, pre, routing = forward_pass.forward(spec, x, ids, weights, up, down, keep)
    # On a CPU there are no dead rows, but an operator's shapes cannot depend on its data.
    return y, y.new_empty(0) if pre is None else pre.resize_(ids.numel(), pre.shape[1]), *routing


@_forward.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor, up_w: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    (experts, width, *_), keep, up_size, dtype = up_w[0].shape, rest[5], rest[6], rest[-1]
    width = up_size[0] if up_size else width
    pre = x.new_empty((ids.numel(), width) if keep else (0,), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype), pre, *empty_routing(ids, experts)


def forward(
    spec: Spec, x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, keep: bool
) -> tuple[Tensor, Tensor | None, Routing]:
    if not torch.compiler.is_compiling():
        return forward_pass.forward(spec, x, ids, weights, up, down, keep)
    projections = [part for each in (up, down) for part in (_flat(each.w), each.bias, each.state or [])]
    sizes = traced.packed_size(up.w), traced.packed_size(down.w)
    y, pre, *routing = _forward(x, ids, weights, *projections, keep, *sizes, *_encoded(spec))
    return y, pre if keep else None, Routing(*routing)


@torch.library.custom_op("gemmexp::experts_backward", mutates_args=("up_out", "up_state", "down_out", "down_state"))
def _backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    pre: Tensor,
    routing: list[Tensor],
    up_w_t: list[Tensor],
    up_out: Tensor | None,
    up_bias: Tensor | None,
    up_state: list[Tensor],
    down_w_t: list[Tensor],
    down_out: Tensor | None,
    down_bias: Tensor | None,
    down_state: list[Tensor],
    transposed: bool,
    seed: Tensor | None,
    names: str,
    integers: list[int],
    reals: list[float],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    spec = _decoded(names, integers, reals, dtype)
    up, down = (
        Transposed(_whole(w_t, spec), None if out is None else WeightGradient(out, False, transposed), bias, state)
        for w_t, out, bias, state in ((up_w_t, up_out, up_bias, up_state), (down_w_t, down_out, down_bias, down_state))
    )
    gradients = backward_pass.backward(spec, dy, x, weights, pre, Routing(*routing), up, down, seed)
    return tuple(x.new_empty(0) if each is None else each for each in gradients)  # type: ignore[return-value]


@_backward.register_fake
def _(dy: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    up_w_t, up_bias, down_bias = rest[2], rest[4], rest[8]
    sums = (
        x.new_empty(0) if each is None else x.new_empty(each.shape, dtype=torch.float32)
        for each in (weights, up_bias, down_bias)
    )
    return x.new_empty(x.shape if up_w_t else 0), *sums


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
    """Compiled, it cannot accumulate weight gradients."""
    if not torch.compiler.is_compiling():
        return backward_pass.backward(spec, dy, x, weights, pre, routing, up, down, seed)
    projections = [
        part
        for each in (up, down)
        for part in (_flat(each.w_t), each.gradient.out if each.gradient else None, each.bias, each.state or [])
    ]
    transposed = any(each.gradient.transposed for each in (up, down) if each.gradient)
    dx, dweights, up_bias, down_bias = _backward(
        dy, x, weights, pre, list(routing), *projections, transposed, seed, *_encoded(spec)
    )
    biases = None if up.bias is None else up_bias, None if down.bias is None else down_bias
    return Gradients(None if up.w_t is None else dx, dweights, *biases)

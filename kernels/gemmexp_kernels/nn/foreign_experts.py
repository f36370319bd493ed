"""Reads transformers' experts modules, and runs them with our kernels."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.moe.activation import ACTIVATIONS, Activation
from gemmexp_kernels.moe.reference import activated
from gemmexp_kernels.nn.experts_function import Layout, experts

_PROBE = (-300, -30, -9, -3, -1, -0.1, 0.2, 0.7, 2, 2.7, 5, 8, 12, 50, 300)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it has transformers' common interface for experts."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def layout_of(module: Any) -> Layout:
    """Models write their activations in many ways, so each of ours is tried against the module's own."""
    name = type(module).__name__
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{name} normalizes each expert's output, which these kernels do not")
    values = torch.tensor(_PROBE, dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(values, values)[:-1].view(-1, 4).flip(1)
    try:
        own = module._apply_gate(probe.clone()) if module.has_gate else module.act_fn(probe.clone())
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name} has an activation with weights or inputs of its own: {error}") from error
    for activation in _candidates(module):
        ours = activated(probe, activation)[0]
        if ours.shape == own.shape and torch.allclose(ours, own.float(), rtol=1e-4, atol=1e-4):
            return Layout(activation, "gate_up_proj" if module.has_gate else "up_proj", module.is_transposed)
    raise ValueError(f"{name} has none of these kernels' activations: {', '.join(ACTIVATIONS)}")


def _candidates(module: Any) -> Iterator[Activation]:
    def constants(word: str) -> list[float]:
        return [float(value) for key, value in vars(module).items() if word in key and isinstance(value, int | float)]

    clamped = [
        Activation("silu", alpha, limit, offset)
        for limit in constants("limit")
        for alpha in (1.0, *constants("alpha"))
        for offset in (0.0, 1.0)
    ]
    for activation in (*ACTIVATIONS.values(), *clamped):
        yield dataclasses.replace(activation, interleaved=not getattr(module, "is_concatenated", True))


def implementation(recipe: Recipe, backend: Backend) -> Callable[..., Tensor]:
    """A forward method for any of those modules."""
    if recipe.amax_history:
        raise ValueError("a delayed recipe has state, which only our own modules can keep")

    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not hasattr(module, "_gemmexp_layout"):
            module._gemmexp_layout = layout_of(module)
        return experts(module, module._gemmexp_layout, recipe, backend, hidden_states, top_k_index, top_k_weights)

    return forward

"""Replaces other libraries' modules with ours, which take over their parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe
from gemmexp_kernels.nn.experts import Experts
from gemmexp_kernels.nn.foreign_experts import is_experts, layout_of
from gemmexp_kernels.nn.linear import Linear
from gemmexp_kernels.nn.recipe_module import RecipeModule
from gemmexp_kernels.quantized import FLOAT_NAMES


def swap(model: Module, recipes: Mapping[str, Recipe], backend: Backend) -> dict[str, RecipeModule]:
    """Returns the new modules. One that the model holds under several names is replaced under all."""
    layers = {}
    for name, recipe in recipes.items():
        try:
            layers[name] = _replacement(model.get_submodule(name), recipe, backend)
        except ValueError as error:
            raise ValueError(f"cannot convert {name}: {error}") from None
    by_original = {model.get_submodule(name): layer for name, layer in layers.items()}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in by_original:
            model.set_submodule(name, by_original[module])
    return layers


def _replacement(module: Any, recipe: Recipe, backend: Backend) -> RecipeModule:
    if other := next((each.dtype for each in module.parameters() if each.dtype not in FLOAT_NAMES), None):
        raise ValueError(f"its weights must be bf16, fp16 or fp32, not {other}")
    if hasattr(module, "_hf_hook") and module._hf_hook.offload:
        raise ValueError("its weights are offloaded")
    options: dict[str, Any] = {"recipe": recipe, "backend": backend, "device": "meta"}
    layer: RecipeModule
    if is_experts(module):
        layout = layout_of(module)
        experts, hidden, intermediate = layout.upright(module.down_proj).shape
        layer = Experts(experts, hidden, intermediate, **options)
        del layer.gate_up_proj, layer.gate_up_proj_bias
        layer._layout, layer._transposed = layout, layout.transposed
    else:
        transposed = not isinstance(module, torch.nn.Linear)
        in_features, out_features = module.weight.shape if transposed else module.weight.shape[::-1]
        layer = Linear(in_features, out_features, bias=False, **options)
        layer._transposed = transposed
    for name, parameter in module.named_parameters(recurse=False):
        setattr(layer, name, parameter)
    layer._add_scaling()
    return layer.train(module.training)


def is_linear(module: Module) -> bool:
    """A subclass, or a module whose weight is computed by a hook, may do anything."""
    kind = type(module)
    theirs = kind.__module__.startswith("transformers.") and kind.__name__ in ("Conv1D", "FalconLinear")
    known = theirs or kind is torch.nn.Linear
    return known and isinstance(module.weight, torch.nn.Parameter)

"""convert: a whole model in a recipe or a plan."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe, as_recipe
from gemmexp_kernels.nn import plans
from gemmexp_kernels.nn.experts import Experts
from gemmexp_kernels.nn.foreign_experts import is_experts
from gemmexp_kernels.nn.swap import is_linear, swap

Model = TypeVar("Model", bound=Module)


def convert(
    model: Model, recipe: Recipe | str | plans.Plan, *, inference: bool = False, backend: Backend = "auto"
) -> Model:
    """Replaces `torch.nn.Linear`, and transformers' Conv1D and experts, with `Linear` and `Experts`. Returns `model`.

    One recipe leaves the output head and the routers as they are. In a mapping from fnmatch patterns to recipes, the
    first pattern that fits a module's name, or the end of it, decides; None or no match leaves the module alone.

    The new modules take over the same parameters. A module is frozen, which frees them, under `inference`, if its
    recipe has no `dy`, or if its weights need no gradient. If any module cannot be converted, none is.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names = [name for name, module in model.named_modules() if name and (is_linear(module) or is_experts(module))]
    if not names:
        raise ValueError(f"this {type(model).__name__} contains no linear layer or experts left to convert")
    if isinstance(recipe, Mapping):
        recipes = plans.assign(recipe, names)
    else:
        recipes = dict.fromkeys((name for name in names if not _keeps_16_bits(model, name)), as_recipe(recipe))
        _warn_of_unknown_kinds(model)
    for layer in swap(model, recipes, backend).values():
        trains = layer.recipe.dy and any(getattr(layer, name).requires_grad for name in layer._weight_names().values())
        if inference or not trains:
            layer.freeze()
    if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        from gemmexp_kernels import pretrained

        pretrained.record(model)
    return model


def _keeps_16_bits(model: Any, name: str) -> bool:
    """As in serving engines: the output head, the routers and the shared experts' gates."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    parent, _, own = name.rpartition(".")
    routes = "router" in name or (own.endswith("gate") and hasattr(model.get_submodule(parent), "experts"))
    return routes or own == "lm_head" or model.get_submodule(name) is head


def _warn_of_unknown_kinds(model: Module) -> None:
    kinds = set()
    for name, module in model.named_modules():
        kind, stacked = type(module).__name__, any(each.ndim == 3 for each in module.parameters(recurse=False))
        if isinstance(module, torch.nn.Linear):
            if not (is_linear(module) or _keeps_16_bits(model, name)):
                kinds.add(kind)
        elif stacked and "expert" in (name + kind).lower() and not (is_experts(module) or isinstance(module, Experts)):
            kinds.add(kind)
    if kinds:
        warnings.warn(f"these kinds of module are not known, and stay as they are: {sorted(kinds)}", stacklevel=3)

"""Which of Transformer Engine's recipes has our formats, and what that recipe needs."""

import importlib
from dataclasses import dataclass
from typing import Any

from gemmexp_kernels import Recipe
from gemmexp_kernels.formats import Scheme


@dataclass(frozen=True)
class Needs:
    capability: tuple[int, int]
    """The least."""
    size_multiple: int
    """Of N and K."""
    row_multiple: int
    """Of each expert's rows, when each has a GEMM of its own."""
    grouped_row_multiple: int
    """The same, when all have one launch."""


NEEDS: dict[Scheme, Needs] = {
    "wide": Needs((8, 0), 1, 1, 1),
    "tensor": Needs((8, 9), 16, 16, 16),
    "block": Needs((9, 0), 16, 16, 128),
    "mx": Needs((10, 0), 32, 32, 128),
    "nvfp4": Needs((10, 0), 32, 128, 128),
}


def why_no_recipe(recipe: Recipe) -> str | None:
    x, w, dy = recipe.x, recipe.w, recipe.dy or recipe.x
    if x.scheme not in NEEDS:
        return "Transformer Engine has no recipe with a scale for each row"
    if "e5m2" in (x.element, w.element):
        return "Transformer Engine uses e5m2 only for gradients"
    if not x.scale == w.scale == dy.scale:
        return "Transformer Engine's recipes have one kind of scale for all operands"
    return None


def matching_recipe(recipe: Recipe) -> Any:
    """None for 16 bits."""
    scheme = recipe.x.scheme
    if scheme == "wide":
        return None
    recipes = importlib.import_module("transformer_engine.common.recipe")
    if scheme == "nvfp4":
        return recipes.NVFP4BlockScaling(
            disable_rht=not recipe.hadamard,
            disable_stochastic_rounding=not recipe.stochastic_rounding,
            disable_2d_quantization=recipe.w.block == recipe.x.block,
        )
    format = recipes.Format.HYBRID if (recipe.dy or recipe.x).element == "e5m2" else recipes.Format.E4M3
    if scheme == "mx":
        return recipes.MXFP8BlockScaling(fp8_format=format)
    if scheme == "block":
        matched = recipes.Float8BlockScaling(fp8_format=format, use_f32_scales=recipe.x.scale == "fp32")
        # Version 2.10 takes `use_f32_scales` but does not act on it.
        matched.fp8_quant_fwd_inp = matched.fp8_quant_fwd_weight = matched.fp8_quant_bwd_grad = recipes.QParams(
            power_2_scale=recipe.x.scale == "pow2"
        )
        return matched
    if recipe.amax_history:
        matched = recipes.DelayedScaling(fp8_format=format, amax_history_len=recipe.amax_history, margin=recipe.margin)
    else:
        matched = recipes.Float8CurrentScaling(fp8_format=format)
    # By default only the forward GEMM accumulates fast. DelayedScaling has no argument for this, but the layer
    # looks for these attributes on any recipe.
    matched.fp8_gemm_fprop = matched.fp8_gemm_dgrad = recipes.MMParams(
        use_split_accumulator=not recipe.fast_accumulation
    )
    return matched

"""What the serving libraries' MoE layers have in common."""

from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.requirements import why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, Recipe, quantize
from gemmexp_kernels.formats import BLOCK

_FP8_BLOCK = Recipe.named("fp8_block")


def why_not_served(case: Case, library: str) -> str | None:
    recipe = case.recipe
    is_fp8 = (recipe.x, recipe.w) == (_FP8_BLOCK.x, _FP8_BLOCK.w)
    if not (is_fp8 or recipe.w.bits == 16):
        return f"{library}'s MoE layer takes fp8_block or 16 bits here"
    if case.activation != "swiglu" or case.bias:
        return f"{library}'s MoE layer is called with swiglu and no bias here"
    multiple = BLOCK if is_fp8 else 8
    return why_not_multiples(case, f"{library}'s MoE layer", multiple, multiple)


def drops_choices(case: Case) -> bool:
    """Whether some are of other ranks' experts. A server knows that, and pays for dropping them only then."""
    return sum(case.splits) < case.m * (case.top_k or 1)


def with_weights(
    inputs: LayerFwdInputs, lay_out: Callable[[Quantized, Quantized], Any], layer: Callable[[Any], torch.Tensor]
) -> Callable[[bool], torch.Tensor]:
    """The call for `moe_layer_fwd`. `layer` gets what `lay_out` last made of both quantized weights."""
    kept = None

    def call(is_first: bool) -> torch.Tensor:
        nonlocal kept
        if is_first:
            kept = lay_out(quantize(inputs.w_up, inputs.recipe.w), quantize(inputs.w_down, inputs.recipe.w))
        return layer(kept)

    return call

"""The MoE layer on Humming's GEMMs, in the two forms that vLLM and SGLang offer: indexed, and contiguous."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.humming_tuning import options, tuning
from gemmexp.providers.humming_weights import load_layer
from gemmexp.providers.moe_glue import Gemm, IndexedGemm, indexed_layer, sorted_layer
from gemmexp.providers.moe_layouts import Tiles, packed
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, quantize

_N_MULTIPLE = 256
"""Both servers pad to this, which leaves Humming its wider tiles."""


def humming_layers(case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], Tensor]]:
    up, down = (
        load_layer(inputs.recipe.x, quantize(w, inputs.recipe.w), bias, inputs.x.dtype, _N_MULTIPLE)
        for w, bias in ((inputs.w_up, inputs.bias_up), (inputs.w_down, inputs.bias_down))
    )
    # A server tunes for the local rows that it expects.
    rows = max(sum(case.splits), 1)
    indexed = indexed_layer(inputs, _indexed(up, rows, inputs.top_k_index.shape[1]), _indexed(down, rows, 1))
    gemms = _contiguous(up, rows), _contiguous(down, rows)
    return {"indexed": lambda is_first: indexed(), "contiguous": lambda is_first: sorted_layer(inputs, packed, *gemms)}


def _indexed(layer: Any, rows: int, top_k: int) -> IndexedGemm:
    form = {"gemm_type": "indexed"}
    chosen = options(layer, rows, form)

    def multiply(x: Quantized, tiles: Tiles) -> Tensor:
        routing = {"sorted_ids": tiles.choices, "expert_ids": tiles.experts, "num_tokens_padded": tiles.used_rows}
        return layer(x.codes, input_scale=x.scales, top_k=top_k, **routing, **chosen)

    return IndexedGemm(tuning(layer, rows, form)["block_shape"][0], multiply)


def _contiguous(layer: Any, rows: int) -> Gemm:
    chosen = options(layer, rows, {"gemm_type": "grouped_contiguous"})
    return lambda x, offsets: layer(x.codes, input_scale=x.scales, expert_layout=offsets, **chosen)

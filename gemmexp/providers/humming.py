"""Humming's dense and grouped forward GEMMs on Hopper, given our codes and scales, and the MoE layer on them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from gemmexp.ops import moe
from gemmexp.ops.grouped import FwdInputs, LayerFwdInputs
from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.providers.dense_peer import DensePeer, PeerGemm, prepare_layer, prepare_matmul
from gemmexp.providers.humming_tuning import options, tuning
from gemmexp.providers.humming_weights import load_layer
from gemmexp.providers.requirements import Peer, why_not_alike, why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, quantize
from gemmexp_kernels.formats import BLOCK, is_mixed


class Humming(Peer, DensePeer):
    module, cure = "humming", 'Humming: in the gemmexp folder, pip install ".[humming]"'

    def why_not(self, case: Case) -> str | None:
        x, w = case.recipe.x, case.recipe.w
        if w.bits == 16:
            return "Humming's weights have 8 bits or fewer"
        if case.variant == "layer_fwd" and case.microbatches:
            return "Humming loads its weights once, for inference, so layer_fwd needs microbatches=null"
        if case.variant == "layer_fwd" and x.scheme == "tensor":
            return "the Humming adapter does not give each expert's activations a scale of their own"
        if OPS[case.op].whole_layers and not is_mixed(x, w):
            return "the MoE layer on Humming is for the weight-only recipes"
        if is_mixed(x, w):
            return _why_not_mixed(case)
        if reason := why_not_alike(case, "Humming"):
            return reason
        if x.scheme in ("mx", "nvfp4"):
            return "the Humming adapter does not pass MXFP8 or NVFP4"
        if x.element == "int4":
            return "Humming's default tuning refuses int4 activations on Hopper"
        if x.scheme != "integer" and x.element != w.element:
            return "the Humming adapter does not mix e4m3 with e5m2"
        if x.element == "e5m2" and case.out_dtype != "bf16":
            return "Humming multiplies e5m2 into bf16 only"
        if x.scheme in ("tensor", "row") and not case.recipe.fast_accumulation:
            return "Humming keeps the whole FP8 sum in the tensor cores, so it needs recipe.fast_accumulation=true"
        if x.scheme == "block" and (case.n % BLOCK or case.k % BLOCK):
            return f"Humming loads only whole blocks of weights, so N and K must be multiples of {BLOCK}"
        return why_not_multiples(case, "Humming", 8, 16)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        return _gemms(load_layer(case.recipe.x, w, bias, out_dtype), case, w, {}, {})

    def grouped_fwd(self, case: Case, inputs: FwdInputs) -> dict[str, Prepared]:
        gemms = _grouped_gemms(case, inputs.w, inputs.bias, inputs.out_dtype)
        return {name: prepare_matmul(gemm, inputs.x) for name, gemm in gemms.items()}

    def grouped_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Prepared]:
        gemms = _grouped_gemms(case, quantize(inputs.w, inputs.recipe.w), inputs.bias, inputs.x.dtype)
        return {name: _step(prepare_layer(gemm, inputs.x, inputs.recipe)) for name, gemm in gemms.items()}

    def moe_layer_fwd(self, case: Case, inputs: moe.LayerFwdInputs) -> dict[str, Callable[[bool], torch.Tensor]]:
        from gemmexp.providers.humming_moe import humming_layers

        return humming_layers(case, inputs)


def _why_not_mixed(case: Case) -> str | None:
    w = case.recipe.w
    height, width = w.block if isinstance(w.block, tuple) else (1, 16)
    if (w.scheme == "nvfp4" and height > 1) or (w.scheme == "block" and height == 1):
        return f"the Humming adapter does not pass weights in {w.name}"
    if w.scheme == "group" and w.scale != case.out_dtype:
        return "Humming's 16-bit scales have the output's type"
    # In the MoE layer, N is the down-projection's K.
    return why_not_multiples(case, "Humming", width if OPS[case.op].whole_layers else max(8, height), width)


def _step(prepared: Prepared) -> Prepared:
    return replace(prepared, call=lambda is_first: prepared.call())


def _grouped_gemms(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> dict[str, PeerGemm]:
    """Humming's masked form has the kernels of its contiguous one, which needs no padding, so it is not tried."""
    layer = load_layer(case.recipe.x, w, bias, out_dtype)
    contiguous, indexed = {"gemm_type": "grouped_contiguous"}, {"gemm_type": "indexed"}
    offsets = torch.tensor([0, *accumulate(case.splits)], device=w.device)
    ways = _gemms(layer, case, w, contiguous, {"expert_layout": offsets})
    # The indexed form gathers rows that are in order already, and without TMA. It can win only by having another tile.
    tile = tuning(layer, case.m, indexed)["block_shape"]
    if tile != tuning(layer, case.m, contiguous)["block_shape"]:
        ways["indexed"] = _gemms(layer, case, w, indexed, _indices(case.splits, tile[0], w.device))["row_major"]
    return ways


def _indices(splits: tuple[int, ...], tile_rows: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The rows of each tile, and its expert. A row past the last pads an expert's last tile."""
    rows: list[int] = []
    experts: list[int] = []
    for expert, (count, end) in enumerate(zip(splits, accumulate(splits), strict=True)):
        rows += [*range(end - count, end), *[sum(splits)] * (-count % tile_rows)]
        experts += [expert] * -(-count // tile_rows)
    indices = {"sorted_ids": rows, "expert_ids": experts, "num_tokens_padded": [len(rows)]}
    return {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in indices.items()}


def _gemms(
    layer: Any, case: Case, w: Quantized, form: dict[str, str], routing: dict[str, torch.Tensor]
) -> dict[str, PeerGemm]:
    """One for each layout of the activations' scales."""
    format, m = case.recipe.x, case.m
    by_row = options(layer, m, {"use_m_major_input_scale": False, **form}) | routing
    shape = (1,) if format.scheme == "tensor" and not routing else (m, -1)

    def multiply(x: Any) -> torch.Tensor:
        return layer(x.codes, input_scale=None if x.scales is None else x.scales.view(shape), **by_row)

    if format.scheme != "block":
        return {"row_major": PeerGemm(multiply)}

    codes, rows = w.codes.new_zeros(m, case.k), torch.ones(m, case.k // BLOCK, device=w.device)
    ways = {"row_major": PeerGemm(multiply, Quantized(codes, rows, format))}
    if form.get("gemm_type") != "indexed":
        # Column-major scales are loaded by TMA. Only they are padded, not the codes.
        columns = torch.ones(case.k // BLOCK, m + -m % 4, device=w.device)
        by_column = options(layer, m, {"use_m_major_input_scale": True, **form}) | routing
        ways["m_major"] = PeerGemm(
            lambda x: layer(x.codes, input_scale=columns, **by_column), Quantized(codes.clone(), columns.T[:m], format)
        )
    return ways

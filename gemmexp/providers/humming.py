"""Humming's dense products on Hopper, given our codes and scales."""

import importlib.util
import json
from typing import Any

import torch

from gemmexp.planning.case import Case
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp_kernels import Format, Quantized, backends
from gemmexp_kernels.formats import BLOCK

_ELEMENTS = {"e4m3": "float8e4m3", "e5m2": "float8e5m2", "int8": "int8", "int4": "int4"}
_SIGN_BITS = {"int8": 0x80, "int4": 0x88}
"""Flipping these turns two's complement into the offset binary that Humming loads."""


class Humming(DensePeer):
    def version(self) -> str | None:
        return importlib.import_module("humming").__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = [] if backends.capability(device) == (9, 0) else ["a GPU of compute capability 9.0"]
        if importlib.util.find_spec("humming") is None:
            missing.append('Humming: in the gemmexp folder, pip install ".[humming]"')
        return "needs " + ", and ".join(missing) if missing else None

    def why_not(self, case: Case) -> str | None:
        x, w = case.recipe.x, case.recipe.w
        if x.bits == 16:
            return "Humming's weights have 8 bits or fewer"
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
        return "Humming needs N to be a multiple of 8, and K of 16" if case.n % 8 or case.k % 16 else None

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        format, m = case.recipe.x, case.m
        layer = _load(format, w, bias, out_dtype)
        by_row, shape = _options(layer, m, m_major=False), (1,) if format.scheme == "tensor" else (m, -1)

        def multiply(x: Any) -> torch.Tensor:
            return layer(x.codes, input_scale=x.scales.view(shape), **by_row)

        if format.scheme != "block":
            return {"row_major": Product(multiply)}

        # Column-major scales are loaded by TMA. Only they are padded, not the codes.
        codes = w.codes.new_zeros(m, case.k)
        rows = torch.ones(m, case.k // BLOCK, device=w.device)
        columns = torch.ones(case.k // BLOCK, m + -m % 4, device=w.device)
        by_column = _options(layer, m, m_major=True)
        return {
            "row_major": Product(multiply, Quantized(codes, rows, format)),
            "m_major": Product(
                lambda x: layer(x.codes, input_scale=columns, **by_column),
                Quantized(codes.clone(), columns.T[:m], format),
            ),
        }


def _load(x: Format, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> Any:
    assert w.scales is not None
    words = w.codes.contiguous().view(torch.uint8) ^ _SIGN_BITS.get(w.format.element, 0)
    tensors = {"weight": words.view(torch.int32), "weight_scale": w.scales}
    weights: dict[str, Any] = {"dtype": _ELEMENTS[w.format.element]}
    activations: dict[str, Any] = {"dtype": _ELEMENTS[x.element]}
    if x.scheme == "block":
        weights |= {"group_size": BLOCK, "group_size_n": BLOCK}
        activations["group_size"] = BLOCK
    elif x.scheme == "tensor":
        weights["scale_type"], activations["quant_mode"] = "tensor", "static_tensor"
        tensors["weight_scale"] = w.scales.view(1)
    elif out_dtype == torch.bfloat16:
        tensors["weight_scale"] = w.scales.to(out_dtype)
    else:
        # A row's scale has the output's type, and is applied after the sum is rounded to that type. In fp16 the sum
        # would overflow and the scale underflow, so the largest scale goes first, as a factor in fp32.
        weights["scale_2_type"], largest = "tensor", w.scales.amax().view(1)
        tensors |= {"weight_scale": (w.scales / largest).to(out_dtype), "weight_scale_2": largest}
    if bias is not None:
        tensors["bias"] = bias.to(out_dtype)
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=w.shape[0],
        shape_k=w.shape[1],
        weight_config=weights,
        input_config=activations,
        pad_n_to_multiple=BLOCK,
        pad_k_to_multiple=BLOCK,
        has_bias=bias is not None,
        torch_dtype=out_dtype,
    )
    layer.to(w.device)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _options(layer: Any, m: int, m_major: bool) -> dict[str, str]:
    """Selects the kernel that Humming would for m rows. Left to itself, it first compiles those for every other m."""
    compute = {"use_m_major_input_scale": m_major}
    table = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config, **compute)
    tuning = next(tuning for _, most_rows, tuning in table if m <= most_rows)
    return {"compute_config": json.dumps(compute), "tuning_config": json.dumps([[0, 1 << 30, tuning]])}

"""Loads our codes, scales and zero points into a Humming layer."""

import importlib
from typing import Any

import torch

from gemmexp.providers.packing import offset_binary_words, packed_words
from gemmexp_kernels import Format, Quantized
from gemmexp_kernels.formats import BLOCK

_ELEMENTS = {"e4m3": "float8e4m3", "e5m2": "float8e5m2", "e2m1": "float4e2m1", "int8": "int8", "int4": "int4"}


def load_layer(
    x: Format, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype, n_multiple: int = BLOCK
) -> Any:
    """w is one matrix, or one for each expert. N is padded to `n_multiple`."""
    assert w.scales is not None
    experts = w.shape[0] if w.codes.ndim == 3 else None
    tensors = {"weight": offset_binary_words(w), "weight_scale": w.scales}
    weights: dict[str, Any] = {"dtype": _ELEMENTS[w.format.element]}
    activations: dict[str, Any] = {} if x.bits == 16 else {"dtype": _ELEMENTS[x.element]}
    if x.scheme == "block":
        activations["group_size"] = BLOCK
    elif x.scheme == "tensor" and experts is None:
        # All experts would share a static scale, so theirs are passed for each row.
        activations["quant_mode"] = "static_tensor"
    if w.zeros is not None:
        weights["has_zero_point"], tensors["zero_point"] = True, packed_words(w.zeros.mT, w.format.bits).mT.contiguous()
    if w.tensor_scale is not None:
        weights["scale_2_type"], tensors["weight_scale_2"] = "tensor", w.tensor_scale.reshape(-1)
    if w.format.scheme == "block":
        weights |= {"group_size": BLOCK, "group_size_n": BLOCK}
    elif w.format.scheme == "tensor":
        weights["scale_type"], tensors["weight_scale"] = "tensor", w.scales.reshape(-1)
    elif isinstance(w.format.block, tuple):
        weights["group_size"] = w.format.block[1]
        if w.format.scale_bytes == 1:
            weights["scale_dtype"] = f"float8{w.format.scale}"
        if w.format.scale == "e8m0":
            tensors["weight_scale"] = w.scales.view(torch.float8_e8m0fnu)
    elif out_dtype == torch.bfloat16:
        tensors["weight_scale"] = w.scales.to(out_dtype)
    else:
        # A row's scale has the output's type, and is applied after the sum is rounded to that type. In fp16 the sum
        # would overflow and the scale underflow, so the largest scale goes first, as a factor in fp32.
        weights["scale_2_type"], largest = "tensor", w.scales.amax(-2, keepdim=True)
        tensors |= {"weight_scale": (w.scales / largest).to(out_dtype), "weight_scale_2": largest.view(-1)}
    if bias is not None:
        tensors["bias"] = bias.to(out_dtype)
    # Otherwise its empty weights, a gigabyte for a layer of experts, are made on the host and copied.
    with w.device:
        layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=w.shape[-2],
            shape_k=w.shape[-1],
            weight_config=weights,
            input_config=activations or None,
            pad_n_to_multiple=n_multiple,
            pad_k_to_multiple=BLOCK,
            num_experts=experts,
            has_bias=bias is not None,
            torch_dtype=out_dtype,
        )
    layer.to(w.device)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer

"""PyTorch's own dense GEMMs, one for each family of formats."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.providers.blackwell import native_gemm
from gemmexp.providers.dense_peer import PeerGemm, biased, column_scaled_zeros
from gemmexp.providers.requirements import why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.quantized import decode

_LEAST_INTEGER_ROWS = 32
_INNER_K_TILES = 8


def _wide(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    return PeerGemm(lambda x: F.linear(x.codes, w.codes, bias))


def _scaled(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    assert w.scales is not None
    w_t, w_scales, fast = w.codes.T, w.scales.T, case.recipe.fast_accumulation

    def multiply(x: Any) -> torch.Tensor:
        return torch._scaled_mm(x.codes, w_t, x.scales, w_scales, bias, out_dtype=out_dtype, use_fast_accum=fast)

    return PeerGemm(multiply)


def _block_scaled(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    """cuBLASLt wants a multiple of 4 rows."""
    weights = block_weights(w)

    def multiply(x: Quantized) -> torch.Tensor:
        return biased(block_gemm(x, *weights, out_dtype), bias)

    return PeerGemm(multiply, column_scaled_zeros(case.m + -case.m % 4, case.k, case.recipe.x, w.device))


def _integer(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    """PyTorch has no int4 GEMM, and its int8 one refuses 16 rows or fewer."""
    assert w.scales is not None
    w_t, w_scales = decode(w.codes, w.format).to(torch.int8).T, w.scales.T

    def multiply(x: Any) -> torch.Tensor:
        codes = decode(x.codes, x.format).to(torch.int8) if x.format.bits == 4 else x.codes
        if case.m <= 16:
            codes = F.pad(codes, (0, 0, 0, _LEAST_INTEGER_ROWS - case.m))
        y, out = torch._int_mm(codes, w_t)[: case.m] * x.scales, w_t.new_empty((case.m, case.n), dtype=out_dtype)
        return torch.mul(y, w_scales, out=out) if bias is None else torch.addcmul(bias, y, w_scales, out=out)

    return PeerGemm(multiply, emulated=w.format.bits == 4)


def why_not_int4(case: Case) -> str | None:
    w = case.recipe.w
    if (case.recipe.x.element, w.element, w.scale) != ("bf16", "int4", "bf16") or not isinstance(w.block, tuple):
        return "PyTorch's weight-only GEMM multiplies bf16 by int4 in groups, with bf16 scales"
    if case.groups:
        return "PyTorch's weight-only GEMM is dense"
    return why_not_multiples(case, "PyTorch's int4 GEMM", 8, 128)


def _int4_weights(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    """It takes offset binary with the first code in the high nibble, and adds a bf16 offset for the zero point."""
    assert w.scales is not None
    group, offset_binary = w.format.block_shape(case.n, case.k)[1], w.codes ^ 0x88
    packed = torch._convert_weight_to_int4pack(offset_binary << 4 | offset_binary >> 4, _INNER_K_TILES)
    offsets = torch.zeros_like(w.scales) if w.zeros is None else -w.zeros * w.scales
    scales_and_offsets = torch.stack((w.scales.T, offsets.T), -1).contiguous()

    def multiply(x: Quantized) -> torch.Tensor:
        return biased(torch._weight_int4pack_mm(x.codes, packed, group, scales_and_offsets), bias)

    return PeerGemm(multiply)


GEMMS: Mapping[str, Callable[[Case, Quantized, torch.Tensor | None, torch.dtype], PeerGemm]] = {
    "wide": _wide,
    "tensor": _scaled,
    "row": _scaled,
    "block": _block_scaled,
    "integer": _integer,
    "group": _int4_weights,
    "mx": native_gemm,
    "nvfp4": native_gemm,
}


def block_weights(w: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    assert w.scales is not None
    return w.codes.mT, F.pad(w.scales, (0, -w.scales.shape[-1] % 4)).mT


def block_gemm(x: Any, w_t: torch.Tensor, w_scales: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    rows, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(x.codes, w_t, x.scales, rows, w_scales, blocks, output_dtype=out_dtype)


def block_gemm_into(x: Any, w_t: torch.Tensor, w_scales: torch.Tensor, out: torch.Tensor) -> None:
    """`F.scaled_mm` takes no `out`, but the operator under it does."""
    rows, blocks = [F.ScalingType.BlockWise1x128.value], [F.ScalingType.BlockWise128x128.value]
    torch._scaled_mm_v2(x.codes, w_t, [x.scales], rows, [], [w_scales], blocks, [], None, out.dtype, out=out)

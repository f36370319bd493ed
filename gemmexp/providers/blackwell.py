"""MXFP8 and NVFP4 through PyTorch's native GEMM, which needs compute capability 10.0 or more."""

from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.providers.dense_peer import PeerGemm
from gemmexp.providers.requirements import why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized


def why_not_native(case: Case) -> str | None:
    x, w = case.recipe.x, case.recipe.w
    if x.scheme not in ("mx", "nvfp4"):
        return "the native block-scaled GEMM is for MXFP8 and NVFP4"
    if "e5m2" in (x.element, w.element):
        return "PyTorch's MXFP8 GEMM takes only e4m3"
    return why_not_multiples(case, "cuBLASLt", 16, 32)


def native_gemm(case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    """No strides describe the order in which cuBLASLt reads scales, so each call reorders those of the activations."""
    assert w.scales is not None
    fp4, across = w.format.scheme == "nvfp4", w.scales.shape[1]
    code_type = torch.float4_e2m1fn_x2 if fp4 else w.codes.dtype
    scale_type = torch.float8_e4m3fn if fp4 else torch.float8_e8m0fnu
    kinds = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise] if fp4 else [F.ScalingType.BlockWise1x32]
    orders = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE][: len(kinds)]

    def tiles(rows: int) -> torch.Tensor:
        return torch.zeros(rows + -rows % 128, across + -across % 4, dtype=torch.uint8, device=w.device)

    def levels(padded: torch.Tensor, tensor_scale: torch.Tensor | None) -> list[torch.Tensor]:
        blocks = _swizzle(padded).view(scale_type)
        return [blocks] if tensor_scale is None else [blocks, tensor_scale.view(1)]

    x_tiles, w_tiles = tiles(case.m), tiles(case.n)
    rows_of_block = w.format.block_shape(case.n, case.k)[0]
    w_tiles[: case.n, :across] = w.scales.view(torch.uint8).repeat_interleave(rows_of_block, 0)[: case.n]
    w_codes, w_scales = w.codes.contiguous().view(code_type).T, levels(w_tiles, w.tensor_scale)
    bias = None if bias is None else bias.to(out_dtype)

    def multiply(x: Any) -> torch.Tensor:
        x_codes, x_scales = x.codes.view(code_type), levels(x_tiles, x.tensor_scale)
        return F.scaled_mm(x_codes, w_codes, x_scales, kinds, w_scales, kinds, orders, orders, bias, out_dtype)

    staging = Quantized(
        w.codes.new_zeros(case.m, w.codes.shape[1]),
        x_tiles.view(w.scales.dtype)[: case.m, :across],
        case.recipe.x,
        torch.ones((), device=w.device) if fp4 else None,
    )
    return PeerGemm(multiply, staging)


def _swizzle(scales: torch.Tensor) -> torch.Tensor:
    """Into tiles of 128 rows by 4 columns, one after another. Within each, the rows go 0, 32, 64, 96, 1, 33..."""
    return scales.view(len(scales) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()

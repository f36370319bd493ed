"""The operands of CUTLASS's scaled GEMMs, which vLLM and SGLang both wrap."""

from collections.abc import Callable
from typing import Any

import torch

from gemmexp.providers.dense_peer import PeerGemm, biased, column_scaled_zeros
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized


def cutlass_gemms(
    scaled_mm: Callable[..., torch.Tensor],
    case: Case,
    w: Quantized,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    unpadded_too: bool = False,
) -> dict[str, PeerGemm]:
    """With block scales, rows are padded beforehand to a multiple of 4: the kernels refuse others, or pad a copy."""
    assert w.scales is not None
    codes, scales = w.codes.contiguous().T, w.scales.contiguous().T
    bias = None if bias is None else bias.to(out_dtype)
    if w.format.scheme != "block":
        return {"cutlass": PeerGemm(lambda x: scaled_mm(x.codes, codes, x.scales, scales, out_dtype, bias))}

    def multiply(x: Any) -> torch.Tensor:
        return biased(scaled_mm(x.codes, codes, x.scales, scales, out_dtype), bias)

    ways = {"cutlass": PeerGemm(multiply, column_scaled_zeros(case.m + -case.m % 4, case.k, case.recipe.x, w.device))}
    if unpadded_too and case.m % 4:
        ways["unpadded"] = PeerGemm(multiply, column_scaled_zeros(case.m, case.k, case.recipe.x, w.device))
    return ways

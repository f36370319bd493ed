"""The operands of CUTLASS's scaled products, which vLLM and SGLang both wrap."""

from collections.abc import Callable
from typing import Any

import torch

from gemmexp.providers.dense_peer import Product
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK


def cutlass_products(
    scaled_mm: Callable[..., torch.Tensor],
    case: Case,
    w: Quantized,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    unpadded_too: bool = False,
) -> dict[str, Product]:
    """With block scales, rows are padded beforehand to a multiple of 4: the kernels refuse others, or pad a copy."""
    assert w.scales is not None
    codes, scales = w.codes.contiguous().T, w.scales.contiguous().T
    bias = None if bias is None else bias.to(out_dtype)
    if w.format.scheme != "block":
        return {"cutlass": Product(lambda x: scaled_mm(x.codes, codes, x.scales, scales, out_dtype, bias))}

    def multiply(x: Any) -> torch.Tensor:
        y = scaled_mm(x.codes, codes, x.scales, scales, out_dtype)
        return y if bias is None else y.add_(bias)

    ways = {"cutlass": Product(multiply, _block_room(case, w, case.m + -case.m % 4))}
    if unpadded_too and case.m % 4:
        ways["unpadded"] = Product(multiply, _block_room(case, w, case.m))
    return ways


def _block_room(case: Case, w: Quantized, rows: int) -> Quantized:
    """The scales are column-major, with no gaps."""
    scales = torch.ones(case.k // BLOCK, rows, device=w.device).T
    return Quantized(w.codes.new_zeros(rows, case.k), scales, case.recipe.x)

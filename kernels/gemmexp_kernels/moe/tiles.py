"""What the layer's Triton kernels share: stores that quantize in blocks of 128."""

from typing import Any

import torch
import triton
import triton.language as tl

from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers.arithmetic import larger, multiplier_for


def pointers(to: torch.Tensor | Quantized | None) -> tuple[Any, Any, Any]:
    """Values or codes, their scales, and the stride from one block of 128 to the next along K in those."""
    if not isinstance(to, Quantized):
        return to, None, None
    assert to.scales is not None
    return to.codes, to.scales, to.scales.stride(1 if to.codes.ndim == 2 else 0)


def rounding(to: torch.Tensor | Quantized | None, source: torch.dtype) -> tuple[float, float, bool]:
    """The largest code, the largest multiplier, and whether scales are powers of two."""
    if not isinstance(to, Quantized):
        return 0.0, 0.0, False
    return to.format.largest, torch.finfo(source).max, to.format.scale == "pow2"


@triton.jit
def block_multipliers(
    values: tl.tensor, AXIS: tl.constexpr, LARGEST: tl.constexpr, CEILING: tl.constexpr, POW2: tl.constexpr
) -> tl.tensor:
    return multiplier_for(tl.reduce(tl.abs(values), AXIS, larger), LARGEST, CEILING, POW2)


@triton.jit
def store_rowwise(
    values: tl.tensor,  # [rows, 128]
    codes: tl.tensor,  # at the tile's first column of row 0
    scales: tl.tensor,  # at the same place
    row: tl.tensor,
    row_stride: tl.tensor,
    real_row: tl.tensor,
    real_column: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
) -> None:
    values = values.to(tl.float32)
    multiplier = block_multipliers(values, 1, LARGEST, CEILING, POW2)
    tl.store(scales + row, tl.div_rn(1.0, multiplier), real_row)
    codes += row[:, None] * row_stride + tl.arange(0, 128)[None, :]
    tl.store(codes, (values * multiplier[:, None]).to(codes.dtype.element_ty), real_row[:, None] & real_column[None, :])


@triton.jit
def store_columnwise(
    values: tl.tensor,  # [128, columns], with zeros beyond the expert's rows
    codes: tl.tensor,  # at the block's first column
    scales: tl.tensor,
    column: tl.tensor,
    real_column: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
) -> None:
    values = values.to(tl.float32)
    multiplier = block_multipliers(values, 0, LARGEST, CEILING, POW2)
    tl.store(scales + column, tl.div_rn(1.0, multiplier), real_column)
    codes += column[None, :] * 128 + tl.arange(0, 128)[:, None]
    tl.store(codes, (values * multiplier[None, :]).to(codes.dtype.element_ty), real_column[None, :])

"""The kernel library's block quantizer, with its tiles and its arithmetic, writing to wherever a table says."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels import Format
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantizers.arithmetic import larger, multiplier_for


@triton.jit
def gemmexp_quantize_staged(
    x: tl.tensor,
    tiles: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codes_t: tl.tensor,
    scales_t: tl.tensor,
    columns: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
) -> None:
    """A row of `tiles` has the tile's first row in x, and its group's rows from there on. Then, for each orientation:
    its first code and the codes' row stride, both in units of 16, and its first scale and the scales' column stride.
    """
    tiles += tl.program_id(0) // tl.cdiv(columns, 128) * 10
    across, within = tl.program_id(0) % tl.cdiv(columns, 128), tl.arange(0, 128)
    left, column = tl.load(tiles + 1).to(tl.int32), across * 128 + within
    real_row, real_column = within < left, column < columns
    inside = real_row[:, None] & real_column[None, :]
    values = tl.load(x + (tl.load(tiles) + within)[:, None] * columns + column[None, :], inside, 0.0).to(tl.float32)
    by_row = multiplier_for(tl.reduce(tl.abs(values), 1, larger), LARGEST, CEILING, POW2)[:, None]
    scales += tl.load(tiles + 4) + across * tl.load(tiles + 5)
    tl.store(scales + within[:, None], tl.div_rn(1.0, by_row), real_row[:, None])
    codes += (tl.load(tiles + 2) + within[:, None] * tl.load(tiles + 3)) * 16 + column[None, :]
    tl.store(codes, (values * by_row).to(codes.dtype.element_ty), inside)
    if codes_t is not None:
        by_column = multiplier_for(tl.reduce(tl.abs(values), 0, larger), LARGEST, CEILING, POW2)[None, :]
        tl.store(scales_t + tl.load(tiles + 8) + column[None, :], tl.div_rn(1.0, by_column), real_column[None, :])
        codes_t += (tl.load(tiles + 6) + column[None, :] * tl.load(tiles + 7)) * 16 + within[:, None]
        # Writing the padding's zeros too keeps the stores 16 bytes wide.
        written = (within < tl.cdiv(left, 16) * 16)[:, None] & real_column[None, :]
        tl.store(codes_t, (values * by_column).to(codes_t.dtype.element_ty), written)


def launch(x: torch.Tensor, tiles: torch.Tensor, format: Format, *destinations: torch.Tensor | None) -> None:
    """x is contiguous. The destinations are the flat codes and scales, and then those of the transpose or None."""
    gemmexp_quantize_staged[(len(tiles) * triton.cdiv(x.shape[1], BLOCK),)](
        *(x, tiles, *destinations, x.shape[1]),
        LARGEST=format.largest,
        CEILING=torch.finfo(x.dtype).max,
        POW2=format.scale == "pow2",
        num_warps=8,
        maxnreg=128,
    )

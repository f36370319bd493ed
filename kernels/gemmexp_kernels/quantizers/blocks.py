"""The block quantizers in Triton. One read of x gives either orientation or both."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_tile, slots
from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, multiplier_for, span, store_tile, unshared

_ROWS = 16


@triton.jit
def gemmexp_quantize_runs(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Blocks of 1 x 128 alone. Its tiles are low, since a GEMM on few tokens waits for the slowest of them."""
    follow(PDL)
    blocks = tl.cdiv(columns, 128)
    down, across = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    values = load_tile(x, x_strides, span(down, ROWS), span(across, 128), rows, columns)
    multiplier = multiplier_for(tl.reduce(tl.abs(values), 1, larger), LARGEST, CEILING, POW2)[:, None]
    store_tile(codes, codes_strides, down, across, rows, columns, values * multiplier)
    store_tile(scales, scales_strides, down, across, rows, blocks, tl.div_rn(1.0, multiplier))


@triton.jit(do_not_specialize=["groups"])
def gemmexp_quantize_blocks(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codes_t: tl.tensor,
    scales_t: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,  # batch, row, column
    codes_strides: tl.tuple,  # batch, row
    scales_strides: tl.tuple,  # batch, row block, column block
    codes_t_strides: tl.tuple,  # batch, tile down x, column of x
    scales_t_strides: tl.tuple,  # batch, tile down x, column block of x
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    SQUARE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = 128
    tiles_across = tl.cdiv(columns, TILE)
    down, across, batch = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across, tl.program_id(1)
    if splits is None:
        first, left = down * TILE, rows - down * TILE
    else:
        _, first, left = find_tile(down, splits, groups, rows, TILE, SLOTS)
    if left <= 0:
        return
    down, across, batch, within = down.to(tl.int64), across.to(tl.int64), batch.to(tl.int64), tl.arange(0, TILE)
    row, column = first.to(tl.int64) + within, across * TILE + within
    real_row, real_column = within < left, column < columns
    inside = real_row[:, None] & real_column[None, :]
    x += batch * x_strides[0] + row[:, None] * x_strides[1] + column[None, :] * x_strides[2]
    values = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    if SQUARE:
        by_row = multiplier_for(tl.reduce(tl.reduce(tl.abs(values), 1, larger), 0, larger), LARGEST, CEILING, POW2)
        by_column = unshared(by_row, x)
    scales += batch * scales_strides[0] + across * scales_strides[2]
    if SQUARE:
        tl.store(scales + down * scales_strides[1], tl.div_rn(1.0, by_row))
    else:
        by_row = multiplier_for(tl.reduce(tl.abs(values), 1, larger), LARGEST, CEILING, POW2)[:, None]
        tl.store(scales + row[:, None] * scales_strides[1], tl.div_rn(1.0, by_row), mask=real_row[:, None])
    codes += batch * codes_strides[0] + row[:, None] * codes_strides[1] + column[None, :]
    tl.store(codes, (values * by_row).to(codes.dtype.element_ty), mask=inside)
    if codes_t is not None:
        scales_t += batch * scales_t_strides[0] + down * scales_t_strides[1]
        if SQUARE:
            tl.store(scales_t + across * scales_t_strides[2], tl.div_rn(1.0, by_column))
        else:
            by_column = multiplier_for(tl.reduce(tl.abs(values), 0, larger), LARGEST, CEILING, POW2)[None, :]
            at = scales_t + column[None, :] * scales_t_strides[2]
            tl.store(at, tl.div_rn(1.0, by_column), mask=real_column[None, :])
        codes_t += batch * codes_t_strides[0] + down * codes_t_strides[1]
        codes_t += column[None, :] * codes_t_strides[2] + within[:, None]
        # A group's last block is written whole, so that its padding is zeros.
        written = inside if splits is None else real_column[None, :]
        tl.store(codes_t, (values * by_column).to(codes_t.dtype.element_ty), mask=written)


def fill(x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None) -> None:
    """Quantizes x [rows, columns] or [batch, rows, columns] into `rowwise`, and its transpose into `transposed`."""
    if transposed is None and rowwise.format.block == (1, BLOCK) and x.stride(-1) == 1:
        return _fill_runs(x, rowwise)
    strides_t = None
    if transposed is not None and transposed.scales is not None:
        (codes_batch, column, _), (scales_batch, block, down) = (
            batch_strides(transposed.codes),
            batch_strides(transposed.scales),
        )
        strides_t = (codes_batch, BLOCK, column), (scales_batch, down, block)
    _launch(x, None, -(-x.shape[-2] // BLOCK), rowwise, transposed, strides_t)


def fill_grouped(x: torch.Tensor, splits: torch.Tensor, rowwise: Quantized, columnwise: Quantized) -> None:
    """Like `fill`, but each group's transpose goes into its own blocks of `columnwise`."""
    assert columnwise.scales is not None
    strides_t = (0, *columnwise.codes.stride()[:2]), (0, *columnwise.scales.stride()[:2])
    _launch(x, splits, columnwise.shape[0], rowwise, columnwise, strides_t)


def _fill_runs(x: torch.Tensor, to: Quantized) -> None:
    assert to.scales is not None
    (rows, columns), format, tensors = x.shape[-2:], to.format, (x, to.codes, to.scales)
    gemmexp_quantize_runs[(triton.cdiv(rows, _ROWS) * triton.cdiv(columns, BLOCK), len(x) if x.ndim == 3 else 1)](
        *(*tensors, rows, columns, *map(batch_strides, tensors)),
        *(format.largest, torch.finfo(x.dtype).max, format.scale == "pow2", _ROWS),
        **chained(x.device),
    )


def _launch(
    x: torch.Tensor,
    splits: torch.Tensor | None,
    tiles_down: int,
    rowwise: Quantized,
    transposed: Quantized | None,
    strides_t: tuple[tuple[int, ...], tuple[int, ...]] | None,
) -> None:
    format, groups, codes, scales = rowwise.format, 1 if splits is None else len(splits), rowwise.codes, rowwise.scales
    assert scales is not None
    grid = (tiles_down * triton.cdiv(x.shape[-1], BLOCK), len(x) if x.ndim == 3 else 1)
    gemmexp_quantize_blocks[grid](
        x,
        codes,
        scales,
        *((transposed.codes, transposed.scales) if transposed else (None, None)),
        splits,
        groups,
        *x.shape[-2:],
        batch_strides(x),
        batch_strides(codes)[:2],
        batch_strides(scales),
        *(strides_t or (None, None)),
        LARGEST=format.largest,
        CEILING=torch.finfo(x.dtype).max,
        POW2=format.scale == "pow2",
        SQUARE=format.block == (BLOCK, BLOCK),
        SLOTS=slots(groups),
        num_warps=8,
        maxnreg=128,  # two programs to an SM, so that one loads while the other computes
    )

"""The block quantizer in Triton: a program reads 128 x 128 tiles once and writes either orientation or both."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_tile, slots
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


@dataclass(frozen=True)
class Tiling:
    span: int = 1
    """Tiles side by side that a program takes in turn."""
    stages: int = 1
    warps: int = 8


TILING = Tiling()


@triton.jit
def _multiplier(amax_bits: tl.tensor, LARGEST: tl.constexpr, CEILING: tl.constexpr, POW2: tl.constexpr) -> tl.tensor:
    """Compared as integers, magnitudes keep their order, and NaN is the largest."""
    INFINITY: tl.constexpr = 0x7F800000
    multiplier = tl.div_rn(LARGEST, amax_bits.to(tl.float32, bitcast=True))
    multiplier = tl.where(multiplier.to(tl.int32, bitcast=True) == INFINITY, CEILING, multiplier)
    if POW2:
        multiplier = (multiplier.to(tl.int32, bitcast=True) & INFINITY).to(tl.float32, bitcast=True)
    return tl.where((amax_bits > 0) & (amax_bits < INFINITY), multiplier, 1.0)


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
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILE: tl.constexpr = 128
    across = tl.cdiv(columns, TILE * SPAN)
    down, batch = tl.program_id(0) // across, tl.program_id(1).to(tl.int64)
    if splits is None:
        first, left = down * TILE, rows - down * TILE
    else:
        _, first, left = find_tile(down, splits, groups, rows, TILE, SLOTS)
    if left <= 0:
        return
    within = tl.arange(0, TILE)
    row, real = first.to(tl.int64) + within, within < left
    down = down.to(tl.int64)
    start = tl.program_id(0) % across * SPAN
    for tile in tl.range(start, tl.minimum(start + SPAN, tl.cdiv(columns, TILE)), num_stages=STAGES):
        column = tile * TILE + within
        inside = real[:, None] & (column < columns)[None, :]
        column_64 = column.to(tl.int64)
        source = x + batch * x_strides[0] + row[:, None] * x_strides[1] + column_64[None, :] * x_strides[2]
        values = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        if SQUARE:
            shared = _multiplier(tl.max(magnitudes), LARGEST, CEILING, POW2)
        if codes is not None:
            at = scales + batch * scales_strides[0] + tl.cast(tile, tl.int64) * scales_strides[2]
            if SQUARE:
                scaled = values * shared
                tl.store(at + down * scales_strides[1], tl.div_rn(1.0, shared))
            else:
                by_row = _multiplier(tl.max(magnitudes, 1), LARGEST, CEILING, POW2)
                scaled = values * by_row[:, None]
                tl.store(at + row * scales_strides[1], tl.div_rn(1.0, by_row), mask=real)
            to = codes + batch * codes_strides[0] + row[:, None] * codes_strides[1] + column[None, :]
            tl.store(to, scaled.to(codes.dtype.element_ty), mask=inside)
        if codes_t is not None:
            at_t = scales_t + batch * scales_t_strides[0] + down * scales_t_strides[1]
            if SQUARE:
                scaled = values * shared
                tl.store(at_t + tl.cast(tile, tl.int64) * scales_t_strides[2], tl.div_rn(1.0, shared))
            else:
                by_column = _multiplier(tl.max(magnitudes, 0), LARGEST, CEILING, POW2)
                scaled = values * by_column[None, :]
                tl.store(at_t + column_64 * scales_t_strides[2], tl.div_rn(1.0, by_column), mask=column < columns)
            to_t = codes_t + batch * codes_t_strides[0] + down * codes_t_strides[1]
            to_t += column_64[None, :] * codes_t_strides[2] + within[:, None]
            # A group's last block is written whole, so that its padding is zeros.
            written = inside if splits is None else (column < columns)[None, :]
            tl.store(to_t, scaled.to(codes_t.dtype.element_ty), mask=written)


def fill(x: torch.Tensor, rowwise: Quantized | None, transposed: Quantized | None) -> None:
    """Quantizes x [rows, columns] or [batch, rows, columns] into `rowwise`, and its transpose into `transposed`."""
    strides_t = None
    if transposed is not None and transposed.scales is not None:
        (codes_batch, column, _), (scales_batch, block, down) = _strides(transposed.codes), _strides(transposed.scales)
        strides_t = (codes_batch, BLOCK, column), (scales_batch, down, block)
    _launch(x, None, -(-x.shape[-2] // BLOCK), rowwise, transposed, strides_t)


def fill_grouped(x: torch.Tensor, splits: Splits, rowwise: Quantized | None, columnwise: Quantized) -> None:
    """Like `fill`, but each group's transpose goes into its own blocks of `columnwise`."""
    assert columnwise.scales is not None
    strides_t = (0, *columnwise.codes.stride()[:2]), (0, *columnwise.scales.stride()[:2])
    _launch(x, split_rules.on_device(splits, x.device), columnwise.shape[0], rowwise, columnwise, strides_t)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride())


def _launch(
    x: torch.Tensor,
    splits: torch.Tensor | None,
    tiles_down: int,
    rowwise: Quantized | None,
    transposed: Quantized | None,
    strides_t: tuple[tuple[int, ...], tuple[int, ...]] | None,
) -> None:
    either = rowwise or transposed
    assert either is not None
    format, groups = either.format, 1 if splits is None else len(splits)
    codes, scales = (rowwise.codes, rowwise.scales) if rowwise else (None, None)
    grid = (tiles_down * triton.cdiv(x.shape[-1], BLOCK * TILING.span), len(x) if x.ndim == 3 else 1)
    gemmexp_quantize_blocks[grid](
        x,
        codes,
        scales,
        *((transposed.codes, transposed.scales) if transposed else (None, None)),
        splits,
        groups,
        *x.shape[-2:],
        _strides(x),
        None if codes is None else _strides(codes)[:2],
        None if scales is None else _strides(scales),
        *(strides_t or (None, None)),
        LARGEST=format.largest,
        CEILING=torch.finfo(x.dtype).max,
        POW2=format.scale == "pow2",
        SQUARE=format.block == (BLOCK, BLOCK),
        SLOTS=slots(groups),
        SPAN=TILING.span,
        STAGES=TILING.stages,
        num_warps=TILING.warps,
    )

"""The quantizers of grouped rows in Triton. A program takes up to 128 rows of one group, and writes both copies.

Formats with a scale for a whole group, or for each of its columns, first take a pass to find its amax.
"""

import torch
import triton
import triton.language as tl

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_group, find_tile, slots
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers import blocks, rows
from gemmexp_kernels.quantizers.arithmetic import multiplier_for, span, unshared
from gemmexp_kernels.quantizers.micro import mx_codes, nvfp4_codes, random_fractions, rotated
from gemmexp_kernels.quantizers.reference import HADAMARD_SIGNS, Rounding
from gemmexp_kernels.splits import Splits

_TILE_COLUMNS = 64


@triton.jit
def _load_rows(
    x: tl.tensor, strides: tl.tuple, first: tl.tensor, left: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    within = tl.arange(0, 128)
    x += (first.to(tl.int64) + within)[:, None] * strides[0] + column[None, :] * strides[1]
    return tl.load(x, (within < left)[:, None] & (column < columns)[None, :], other=0.0)


@triton.jit
def _load_columns(
    x: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    left: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The same tile transposed, read again from the cache so that each thread holds whole runs of RUN rows.

    With two columns to a thread, the lanes span the columns and the warps the runs. No run is then shuffled.
    """
    within = tl.arange(0, 128 // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, :, None]
    column = column[None, None, :]
    x = tl.max_contiguous(x + (first.to(tl.int64) + within) * strides[0] + column * strides[1], (1, 1, 2))
    runs = tl.load(x, (within < left) & (column < columns), other=0.0)
    return runs.permute(2, 0, 1).reshape(runs.shape[2], 128)


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order, and NaN is the largest."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _raise(amax: tl.tensor, magnitudes: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32), bitcast=True), magnitudes, mask, sem="relaxed")


@triton.jit
def _store(to: tl.tensor, stride: tl.tensor, tile: tl.tensor, height: tl.tensor, width: tl.tensor) -> None:
    """As much of the tile as fits into `height` and `width`."""
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(to + row.to(tl.int64) * stride + column, tile.to(to.dtype.element_ty), (row < height) & (column < width))


@triton.jit(do_not_specialize=["groups", "rows"])
def gemmexp_group_amax(
    x: tl.tensor,
    amax: tl.tensor,  # [groups], or [groups, columns]
    rotated_amax: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    BY_COLUMN: tl.constexpr,
    SIGNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // tl.cdiv(columns, WIDTH), tl.program_id(0) % tl.cdiv(columns, WIDTH)
    group, first, left = find_tile(down, splits, groups, rows, 128, SLOTS)
    if left <= 0:
        return
    column = span(across, WIDTH)
    values = _load_rows(x, x_strides, first, left, column, columns)
    if BY_COLUMN:
        _raise(amax + group.to(tl.int64) * columns + column, tl.max(_magnitudes(values), 0), column < columns)
    else:
        _raise(amax + group, tl.max(_magnitudes(values)), None)
    if rotated_amax is not None:
        values_t = rotated(_load_columns(x, x_strides, first, left, column, columns, 16), SIGNS)
        _raise(rotated_amax + group, tl.max(_magnitudes(values_t)), None)


@triton.jit
def _write(
    values: tl.tensor,
    codes: tl.tensor,  # at the tile's first element, as the scales are
    scales: tl.tensor,
    strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    outer: tl.tensor,  # the group's multiplier in FP8, or its amax in NVFP4
    random: tl.tensor,
    SCHEME: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    values = values.to(tl.float32)
    if SCHEME == "mx":
        tile, scale = mx_codes(values, LARGEST)
        _store(codes, strides[0], tile, height, width)
        _store(scales, strides[1], scale, height, tl.cdiv(width, 32))
    elif SCHEME == "nvfp4":
        tile, scale = nvfp4_codes(values, outer, random, 1)
        _store(codes, strides[0], tile, height, width // 2)
        _store(scales, strides[1], scale, height, tl.cdiv(width, 16))
    else:
        _store(codes, strides[0], values * outer, height, width)


@triton.jit(do_not_specialize=["groups", "rows"])
def gemmexp_quantize_groups(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,  # of the small blocks
    outer_scales: tl.tensor,  # of the group, repeated for each row
    codes_t: tl.tensor,
    scales_t: tl.tensor,
    outer_scales_t: tl.tensor,  # the same for each block, or for each of its columns
    amax: tl.tensor,  # read, unless there is a multiplier: then it is raised
    amax_t: tl.tensor,
    multiplier: tl.tensor,
    seed: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    strides: tl.tuple,  # from row to row of codes and of scales
    SCHEME: tl.constexpr,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    SIGNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    PER_BYTE: tl.constexpr = 2 if SCHEME == "nvfp4" else 1
    PER_SCALE: tl.constexpr = 16 if SCHEME == "nvfp4" else 32
    down, across = tl.program_id(0) // tl.cdiv(columns, WIDTH), tl.program_id(0) % tl.cdiv(columns, WIDTH)
    group, first, left = find_tile(down, splits, groups, rows, 128, SLOTS)
    if left <= 0:
        return
    within, column, width = tl.arange(0, 128), span(across, WIDTH), columns - across * WIDTH
    values = _load_rows(x, x_strides, first, left, column, columns)

    outer, outer_t, random, random_t = None, None, None, None
    if SCHEME == "nvfp4":
        outer, outer_t = tl.load(amax + group), tl.load(amax_t + group)
        scale, scale_t = tl.div_rn(outer, 2688.0), tl.div_rn(outer_t, 2688.0)
    elif SCHEME == "row":
        peaks = tl.load(amax + group.to(tl.int64) * columns + column, column < columns)
        outer_t = multiplier_for(peaks, LARGEST, CEILING, POW2)[:, None]
    elif SCHEME == "tensor":
        if multiplier is None:
            outer = multiplier_for(tl.load(amax + group), LARGEST, CEILING, False)
        else:
            outer = tl.load(multiplier + group)
            _raise(amax + group, tl.max(_magnitudes(values)), None)
        outer_t, scale, scale_t = unshared(outer, x), tl.div_rn(1.0, outer), tl.div_rn(1.0, outer)
    if seed is not None:
        start, _, _ = find_group(group, splits, groups, rows, 128, SLOTS)
        own, skipped_rows = tl.load(seed) + group, first - start

    if codes is not None:
        row, skipped = first.to(tl.int64), across * WIDTH
        codes += row * strides[0] + skipped // PER_BYTE
        if scales is not None:
            scales += row * strides[1] + skipped // PER_SCALE
        if seed is not None:
            random = random_fractions(own, skipped_rows + within, skipped, WIDTH)
        _write(values, codes, scales, strides, left, width, outer, random, SCHEME, LARGEST)
        if outer_scales is not None:
            tl.store(outer_scales + row + within, scale, (within < left) & (across == 0))
    if codes_t is not None:
        row = down.to(tl.int64) * columns + across * WIDTH
        codes_t += row * (128 // PER_BYTE)
        if scales_t is not None:
            scales_t += row * (128 // PER_SCALE)
        # A group's last block is written whole, so that its padding is zeros.
        values_t = values.T
        if scales_t is not None:
            values_t = _load_columns(x, x_strides, first, left, column, columns, PER_SCALE)
        if SIGNS:
            values_t = rotated(values_t, SIGNS)
        if seed is not None:
            random_t = random_fractions(~own, column, skipped_rows, 128)
        strides_t = (128 // PER_BYTE, 128 // PER_SCALE)
        _write(values_t, codes_t, scales_t, strides_t, width, 128, outer_t, random_t, SCHEME, LARGEST)
        if SCHEME == "row":
            _store(outer_scales_t + row, 1, tl.div_rn(1.0, outer_t), width, 1)
        elif outer_scales_t is not None:
            tl.store(outer_scales_t + down, scale_t, across == 0)


def fill_grouped(
    x: torch.Tensor, splits: Splits, rowwise: Quantized, columnwise: Quantized | None, rounding: Rounding
) -> None:
    """The destinations are as `allocate` makes them."""
    format, counts = rowwise.format, split_rules.on_device(splits, x.device)
    if format.scheme == "block" and columnwise is not None:
        blocks.fill_grouped(x, counts, rowwise, columnwise)
        return
    by_column, groups, (height, width) = format.scheme == "row", len(counts), x.shape
    grid = (split_rules.most_tiles(height, groups, BLOCK) * triton.cdiv(width, _TILE_COLUMNS),)
    place = (counts, groups, height, width, x.stride())
    signs = HADAMARD_SIGNS if rounding.hadamard and columnwise is not None else 0
    amax = amax_t = rounding.amax
    if amax is None and format.scheme != "mx":
        found = x.new_zeros(1 + bool(signs), groups * (width if by_column else 1), dtype=torch.float32)
        amax, amax_t = found[0], found[-1]
        gemmexp_group_amax[grid](
            x, amax, amax_t if signs else None, *place, by_column, signs, _TILE_COLUMNS, slots(groups)
        )
    if by_column:
        rows.fill(x, rowwise, None)
    assert rowwise.scales is not None
    gemmexp_quantize_groups[grid](
        *(x, *_tensors(None if by_column else rowwise), *_tensors(columnwise)),
        *(amax, amax_t, rounding.multiplier, rounding.seed, *place),
        (rowwise.codes.stride(0), rowwise.scales.stride(0)),
        *(format.scheme, format.largest, torch.finfo(x.dtype).max, format.scale == "pow2"),
        *(signs, _TILE_COLUMNS, slots(groups)),
        num_warps=8 if format.scheme == "nvfp4" else 4,
    )


def _tensors(to: Quantized | None) -> tuple[torch.Tensor | None, ...]:
    if to is None:
        return None, None, None
    return (to.codes, to.scales, to.tensor_scale) if isinstance(to.format.block, tuple) else (to.codes, None, to.scales)

"""The products in Triton, for any NVIDIA GPU that has the format, and for any strides."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import capability
from gemmexp_kernels.formats import BLOCK, FP8, Format
from gemmexp_kernels.locate import find_group, find_tile, slots
from gemmexp_kernels.products.options import Factors, Options
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    step: int
    warps: int
    stages: int


def tiling_for(format: Format, device: torch.device, rows: int = 128) -> Tiling:
    """For outputs of about `rows` rows. Cards outside the data centre have only 99 KiB of shared memory a program."""
    roomy, step = capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3)), 64 if format.bits == 16 else BLOCK
    if rows <= 64:
        return Tiling(16 if rows <= 16 else 64, 64, step, 4, 5)
    return Tiling(128, 128, step, 8, 4 if roomy else 3)


@triton.jit
def _in_bands(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of eight rows, so that those in flight share their operands in L2."""
    band = index // (8 * across) * 8
    height, within = tl.minimum(8, down - band), index - band * across
    return band + within % height, within // height


@triton.jit
def _load_step(
    rows: tl.tensor, real: tl.tensor, step: tl.tensor, length: tl.tensor, stride: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    at = step * STEP + tl.arange(0, STEP)
    return tl.load(rows + at.to(tl.int64)[None, :] * stride, real[:, None] & (at < length)[None, :], other=0.0)


@triton.jit(do_not_specialize=["groups", "m", "tiles_down"])
def gemmexp_gemm(
    x: tl.tensor,
    w: tl.tensor,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tiles_down: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    x_scales_strides: tl.tuple,
    w_scales_strides: tl.tuple,
    IN_BLOCKS: tl.constexpr,  # otherwise any scales are one for each row
    PROMOTE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    down, across = _in_bands(tl.program_id(0), tiles_down, tl.cdiv(n, TILE_N))
    if splits is None:
        group, first, left = 0, down * TILE_M, m - down * TILE_M
    else:
        group, first, left = find_tile(down, splits, groups, m, TILE_M, SLOTS)
    if left <= 0:
        return
    group = tl.cast(group, tl.int64)
    row, real_row = first.to(tl.int64) + tl.arange(0, TILE_M), tl.arange(0, TILE_M) < left
    column = across.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    x += row[:, None] * x_strides[0]
    w += group * w_strides[0] + column[:, None] * w_strides[1]
    total = tl.zeros((TILE_M, TILE_N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for step in range(tl.cdiv(k, STEP)):
        a = _load_step(x, real_row, step, k, x_strides[1], STEP)
        if w.dtype.element_ty == tl.uint8:
            pairs = _load_step(w, column < n, step, k // 2, w_strides[2], STEP // 2).to(tl.int8, bitcast=True)
            b = tl.interleave(pairs << 4 >> 4, pairs >> 4).T
        else:
            b = _load_step(w, column < n, step, k, w_strides[2], STEP).T
        if IN_BLOCKS:
            block = tl.cast(step, tl.int64)
            a_scale = tl.load(x_scales + row * x_scales_strides[0] + block * x_scales_strides[1], real_row, other=0.0)
            b_at = group * w_scales_strides[0] + across * TILE_N // STEP * w_scales_strides[1]
            total += tl.dot(a, b) * (a_scale * tl.load(w_scales + b_at + block * w_scales_strides[2]))[:, None]
        elif PROMOTE:
            total = tl.dot(a, b, total, max_num_imprecise_acc=STEP)
        else:
            total = tl.dot(a, b, total, out_dtype=total.dtype)
    values = total.to(tl.float32)
    if x_scales is not None and not IN_BLOCKS:
        values *= tl.load(x_scales + row * x_scales_strides[0], real_row)[:, None]
        values *= tl.load(w_scales + group * w_scales_strides[0] + column * w_scales_strides[1], column < n)[None, :]
    if bias is not None:
        values += tl.load(bias + group * n + column, column < n).to(tl.float32)[None, :]
    inside = real_row[:, None] & (column < n)[None, :]
    tl.store(out + row[:, None] * n + column[None, :], values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["groups", "m"])
def gemmexp_grouped_wgrad(
    dy: tl.tensor,
    x: tl.tensor,
    dy_scales: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    dy_scales_strides: tl.tuple,
    x_scales_strides: tl.tuple,
    out_strides: tl.tuple,
    IN_BLOCKS: tl.constexpr,  # otherwise any scales are one for each group and row
    ACCUMULATE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    tiles_down, tiles_across = tl.cdiv(n, TILE_M), tl.cdiv(k, TILE_N)
    group = tl.program_id(0) // (tiles_down * tiles_across)
    down, across = _in_bands(tl.program_id(0) % (tiles_down * tiles_across), tiles_down, tiles_across)
    first, size, first_block = find_group(group, splits, groups, m, STEP, SLOTS)
    if ACCUMULATE and size == 0:
        return
    row, column = down * TILE_M + tl.arange(0, TILE_M), across * TILE_N + tl.arange(0, TILE_N)
    real_row, real_column, along = row < n, column < k, tl.arange(0, STEP)
    row, column = row.to(tl.int64), column.to(tl.int64)
    dy += row[:, None] * dy_strides[1]
    x += column[None, :] * x_strides[1]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    if x.dtype.element_ty.primitive_bitwidth == 16:
        for step in range(tl.cdiv(size, STEP)):
            at, real = first.to(tl.int64) + step * STEP + along, step * STEP + along < size
            a = tl.load(dy + at[None, :] * dy_strides[0], real_row[:, None] & real[None, :], other=0.0)
            b = tl.load(x + at[:, None] * x_strides[0], real_column[None, :] & real[:, None], other=0.0)
            total = tl.dot(a, b, total)
    else:
        # Here m is the rows that the blocks can hold, padding included.
        for step in range(tl.minimum(tl.cdiv(size, STEP), m // STEP - first_block)):
            block = first_block.to(tl.int64) + step
            a = tl.load(dy + block * dy_strides[0] + along[None, :] * dy_strides[2], real_row[:, None], other=0.0)
            b = tl.load(x + block * x_strides[0] + along[:, None] * x_strides[2], real_column[None, :], other=0.0)
            if IN_BLOCKS:
                a_scale = tl.load(dy_scales + block * dy_scales_strides[0] + row * dy_scales_strides[1], real_row)
                b_scale = tl.load(x_scales + block * x_scales_strides[0] + column * x_scales_strides[1], real_column)
                total += tl.dot(a, b) * b_scale[None, :] * a_scale[:, None]
            else:
                total = tl.dot(a, b, total, max_num_imprecise_acc=STEP)
    group = group.to(tl.int64)
    if dy_scales is not None and not IN_BLOCKS:
        total *= tl.load(dy_scales + group * dy_scales_strides[0] + row * dy_scales_strides[1], real_row)[:, None]
        total *= tl.load(x_scales + group * x_scales_strides[0] + column * x_scales_strides[1], real_column)[None, :]
    out += group * out_strides[0] + row[:, None] * out_strides[1] + column[None, :] * out_strides[2]
    inside = real_row[:, None] & real_column[None, :]
    if ACCUMULATE:
        total += tl.load(out, inside).to(tl.float32)
    tl.store(out, total.to(out.dtype.element_ty), inside)


def gemm(x: Quantized, w: Quantized, splits: Splits | None, options: Options, out: torch.Tensor) -> None:
    (m, k), n, groups = x.shape, w.shape[-2], 1 if splits is None else len(splits)
    tiling = tiling_for(x.format, x.device, m // groups)
    tiles_down = split_rules.most_tiles(m, groups, tiling.tile_m)
    x_scales, w_scales = options.factors or (x.scales, w.scales)
    no_group = (0,) if splits is None else ()
    gemmexp_gemm[(tiles_down * triton.cdiv(n, tiling.tile_n),)](
        *(x.codes, w.codes, x_scales, w_scales, options.bias, out),
        *(None if splits is None else split_rules.on_device(splits, x.device), groups, m, n, k, tiles_down),
        x.codes.stride(),
        (*no_group, *w.codes.stride()),
        None if x_scales is None else x_scales.stride(),
        None if w_scales is None else (*no_group, *w_scales.stride()),
        IN_BLOCKS=x.format.scheme == "block",
        PROMOTE=x.format.element in FP8 and not options.fast,
        **_options(tiling, groups),
    )


def wgrad(
    dy: Quantized, x: Quantized, counts: torch.Tensor, factors: Factors, out: torch.Tensor, accumulate: bool
) -> None:
    (groups, n, k), tiling = out.shape, tiling_for(x.format, x.device)
    m = x.shape[0] * (1 if x.scales is None else BLOCK)
    tensors = (dy.codes, x.codes, *(factors or (dy.scales, x.scales)), out)
    gemmexp_grouped_wgrad[(groups * triton.cdiv(n, tiling.tile_m) * triton.cdiv(k, tiling.tile_n),)](
        *tensors,
        *(counts, groups, m, n, k),
        *(None if tensor is None else tensor.stride() for tensor in tensors),
        IN_BLOCKS=x.format.scheme == "block",
        ACCUMULATE=accumulate,
        **_options(tiling, groups),
    )


def _options(tiling: Tiling, groups: int) -> dict[str, int]:
    sizes = {"TILE_M": tiling.tile_m, "TILE_N": tiling.tile_n, "STEP": tiling.step, "SLOTS": slots(groups)}
    return sizes | {"num_warps": tiling.warps, "num_stages": tiling.stages}

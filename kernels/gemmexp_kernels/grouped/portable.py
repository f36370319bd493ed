"""The grouped products in Triton, for any NVIDIA GPU that has the format, and for any strides."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import capability
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.locate import find_group, find_tile, slots
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    step: int
    warps: int
    stages: int


@functools.cache
def tiling_for(format: Format, device: torch.device) -> Tiling:
    """FP8 steps by its scales' blocks. Cards outside the data centre have only 99 KiB of shared memory for a program."""
    roomy = capability(device) in ((8, 0), (9, 0), (10, 0), (10, 3))
    if format.bits == 16:
        return Tiling(128, 256, 64, 8, 3) if roomy else Tiling(128, 128, 64, 8, 3)
    return Tiling(128, 128, BLOCK, 8, 4 if roomy else 3)


@triton.jit
def _in_bands(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of eight rows, so that those in flight share their operands in L2."""
    band = index // (8 * across) * 8
    height, within = tl.minimum(8, down - band), index - band * across
    return band + within % height, within // height


@triton.jit(do_not_specialize=["groups", "m", "tiles_down"])
def gemmexp_grouped_gemm(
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
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    down, across = _in_bands(tl.program_id(0), tiles_down, tl.cdiv(n, TILE_N))
    group, first, left = find_tile(down, splits, groups, m, TILE_M, SLOTS)
    if left <= 0:
        return
    group = group.to(tl.int64)
    real_row, column = tl.arange(0, TILE_M) < left, across * TILE_N + tl.arange(0, TILE_N)
    row, real_column, along = first.to(tl.int64) + tl.arange(0, TILE_M), column < n, tl.arange(0, STEP)
    x += row[:, None] * x_strides[0]
    w += group * w_strides[0] + column.to(tl.int64)[None, :] * w_strides[1]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(k, STEP)):
        at = step * STEP + along
        a = tl.load(x + at.to(tl.int64)[None, :] * x_strides[1], real_row[:, None] & (at < k)[None, :], other=0.0)
        b = tl.load(w + at.to(tl.int64)[:, None] * w_strides[2], real_column[None, :] & (at < k)[:, None], other=0.0)
        if x_scales is None:
            total = tl.dot(a, b, total)
        else:
            block = tl.cast(step, tl.int64)
            a_scale = tl.load(x_scales + row * x_scales_strides[0] + block * x_scales_strides[1], real_row, other=0.0)
            b_at = group * w_scales_strides[0] + across * w_scales_strides[1] + block * w_scales_strides[2]
            total += tl.dot(a, b) * (a_scale * tl.load(w_scales + b_at))[:, None]
    if bias is not None:
        total += tl.load(bias + group * n + column, real_column).to(tl.float32)[None, :]
    inside = real_row[:, None] & real_column[None, :]
    tl.store(out + row[:, None] * n + column[None, :], total.to(out.dtype.element_ty), inside)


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
    if dy_scales is None:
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
            a_scale = tl.load(dy_scales + block * dy_scales_strides[0] + row * dy_scales_strides[1], real_row)
            b_scale = tl.load(x_scales + block * x_scales_strides[0] + column * x_scales_strides[1], real_column)
            total += tl.dot(a, b) * b_scale[None, :] * a_scale[:, None]
    out += group.to(tl.int64) * out_strides[0] + row[:, None] * out_strides[1] + column[None, :] * out_strides[2]
    inside = real_row[:, None] & real_column[None, :]
    if ACCUMULATE:
        total += tl.load(out, inside).to(tl.float32)
    tl.store(out, total.to(out.dtype.element_ty), inside)


def gemm(x: Quantized, w: Quantized, splits: Splits, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    (m, k), (groups, n, _), tiling = x.shape, w.shape, tiling_for(x.format, x.device)
    tiles_down = split_rules.most_tiles(m, groups, tiling.tile_m)
    tensors = (x.codes, w.codes, x.scales, w.scales)
    gemmexp_grouped_gemm[(tiles_down * triton.cdiv(n, tiling.tile_n),)](
        *tensors,
        *(bias, out, split_rules.on_device(splits, x.device), groups, m, n, k, tiles_down),
        *(None if tensor is None else tensor.stride() for tensor in tensors),
        **_options(tiling, groups),
    )


def wgrad(dy: Quantized, x: Quantized, splits: Splits, out: torch.Tensor, accumulate: bool) -> None:
    (groups, n, k), tiling = out.shape, tiling_for(x.format, x.device)
    m = x.shape[0] * (1 if x.scales is None else BLOCK)
    tensors = (dy.codes, x.codes, dy.scales, x.scales, out)
    gemmexp_grouped_wgrad[(groups * triton.cdiv(n, tiling.tile_m) * triton.cdiv(k, tiling.tile_n),)](
        *tensors,
        *(split_rules.on_device(splits, x.device), groups, m, n, k),
        *(None if tensor is None else tensor.stride() for tensor in tensors),
        ACCUMULATE=accumulate,
        **_options(tiling, groups),
    )


def _options(tiling: Tiling, groups: int) -> dict[str, int]:
    sizes = {"TILE_M": tiling.tile_m, "TILE_N": tiling.tile_n, "STEP": tiling.step, "SLOTS": slots(groups)}
    return sizes | {"num_warps": tiling.warps, "num_stages": tiling.stages}

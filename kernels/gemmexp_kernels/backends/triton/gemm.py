"""The dense and grouped GEMMs in Triton, for any NVIDIA GPU that has the format, and for any strides."""

from typing import Any

import triton
import triton.language as tl

from gemmexp_kernels.backends.interface import Operands
from gemmexp_kernels.backends.triton.dequantize import load_dequantized
from gemmexp_kernels.backends.triton.tiling import Tiling
from gemmexp_kernels.formats import ROW_SCALED
from gemmexp_kernels.locate import find_group, find_tile, slots
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.spec import Accumulate, GemmSpec, Problem
from gemmexp_kernels.splits import most_tiles

_LONGEST_ROW = 2**31 - 1


def _named(specialization: Any) -> str:
    return specialization.constants["NAME"]


@triton.jit
def _swizzled(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down swizzle groups of eight rows, so that those in flight share their operands in L2."""
    first = index // (8 * across) * 8
    height, within = tl.minimum(8, down - first), index - first * across
    return first + within % height, within // height


@triton.jit
def _load_k_block(
    rows: tl.tensor, real: tl.tensor, k_block: tl.tensor, length: tl.tensor, stride: tl.tensor, TILE_K: tl.constexpr
) -> tl.tensor:
    at = k_block * TILE_K + tl.arange(0, TILE_K)
    return tl.load(rows + at.to(tl.int64)[None, :] * stride, real[:, None] & (at < length)[None, :], other=0.0)


@triton.jit(do_not_specialize=["groups", "m", "tiles_down"], repr=_named)
def gemmexp_gemm(
    x: tl.tensor,
    w: tl.tensor,
    x_scales: tl.tensor,
    w_scales: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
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
    group_scales_strides: tl.tuple,
    zeros_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK_SCALED: tl.constexpr,  # otherwise any scales are one for each row
    PROMOTE: tl.constexpr,
    DEQUANTIZED: tl.constexpr,  # the weights' element, if they are
    GROUP_HEIGHT: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SLOTS: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    down, across = _swizzled(tl.program_id(0), tiles_down, tl.cdiv(n, TILE_N))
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
    acc = tl.zeros((TILE_M, TILE_N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for k_block in range(tl.cdiv(k, TILE_K)):
        a = _load_k_block(x, real_row, k_block, k, x_strides[1], TILE_K)
        if DEQUANTIZED is not None:
            b = load_dequantized(
                w,
                w_strides[2],
                group_scales,
                zeros,
                group_scales_strides,
                zeros_strides,
                group,
                column,
                n,
                k_block * TILE_K,
                k,
                DEQUANTIZED,
                GROUP_HEIGHT,
                GROUP_WIDTH,
                TILE_K,
            )
            b = b.to(a.dtype).T
        elif w.dtype.element_ty == tl.uint8:
            pairs = _load_k_block(w, column < n, k_block, k // 2, w_strides[2], TILE_K // 2).to(tl.int8, bitcast=True)
            b = tl.interleave(pairs << 4 >> 4, pairs >> 4).T
        else:
            b = _load_k_block(w, column < n, k_block, k, w_strides[2], TILE_K).T
        if BLOCK_SCALED:
            block = tl.cast(k_block, tl.int64)
            a_scale = tl.load(x_scales + row * x_scales_strides[0] + block * x_scales_strides[1], real_row, other=0.0)
            b_at = group * w_scales_strides[0] + across * TILE_N // TILE_K * w_scales_strides[1]
            acc += tl.dot(a, b) * (a_scale * tl.load(w_scales + b_at + block * w_scales_strides[2]))[:, None]
        elif PROMOTE:
            acc = tl.dot(a, b, acc, max_num_imprecise_acc=TILE_K)
        else:
            acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    values = acc.to(tl.float32)
    if x_scales is not None and not BLOCK_SCALED:
        values *= tl.load(x_scales + row * x_scales_strides[0], real_row)[:, None]
    if w_scales is not None and not BLOCK_SCALED:
        values *= tl.load(w_scales + group * w_scales_strides[0] + column * w_scales_strides[1], column < n)[None, :]
    if bias is not None:
        values += tl.load(bias + group * n + column, column < n).to(tl.float32)[None, :]
    inside = real_row[:, None] & (column < n)[None, :]
    out += row[:, None] * out_strides[0] + column[None, :] * out_strides[1]
    tl.store(out, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["groups", "m"], repr=_named)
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
    BLOCK_SCALED: tl.constexpr,  # otherwise any scales are one for each group and row
    ACCUMULATE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SLOTS: tl.constexpr,
    NAME: tl.constexpr,
) -> None:
    tiles_down, tiles_across = tl.cdiv(n, TILE_M), tl.cdiv(k, TILE_N)
    group = tl.program_id(0) // (tiles_down * tiles_across)
    down, across = _swizzled(tl.program_id(0) % (tiles_down * tiles_across), tiles_down, tiles_across)
    first, size, first_block = find_group(group, splits, groups, m, TILE_K, SLOTS)
    if ACCUMULATE and size == 0:
        return
    row, column = down * TILE_M + tl.arange(0, TILE_M), across * TILE_N + tl.arange(0, TILE_N)
    real_row, real_column, along = row < n, column < k, tl.arange(0, TILE_K)
    row, column = row.to(tl.int64), column.to(tl.int64)
    dy += row[:, None] * dy_strides[1]
    x += column[None, :] * x_strides[1]
    acc = tl.zeros((TILE_M, TILE_N), tl.float32)
    if x.dtype.element_ty.primitive_bitwidth == 16:
        for k_block in range(tl.cdiv(size, TILE_K)):
            at, real = first.to(tl.int64) + k_block * TILE_K + along, k_block * TILE_K + along < size
            a = tl.load(dy + at[None, :] * dy_strides[0], real_row[:, None] & real[None, :], other=0.0)
            b = tl.load(x + at[:, None] * x_strides[0], real_column[None, :] & real[:, None], other=0.0)
            acc = tl.dot(a, b, acc)
    else:
        # Here m is the rows that the blocks can hold, padding included.
        for k_block in range(tl.minimum(tl.cdiv(size, TILE_K), m // TILE_K - first_block)):
            block = first_block.to(tl.int64) + k_block
            a = tl.load(dy + block * dy_strides[0] + along[None, :] * dy_strides[2], real_row[:, None], other=0.0)
            b = tl.load(x + block * x_strides[0] + along[:, None] * x_strides[2], real_column[None, :], other=0.0)
            if BLOCK_SCALED:
                a_scale = tl.load(dy_scales + block * dy_scales_strides[0] + row * dy_scales_strides[1], real_row)
                b_scale = tl.load(x_scales + block * x_scales_strides[0] + column * x_scales_strides[1], real_column)
                acc += tl.dot(a, b) * b_scale[None, :] * a_scale[:, None]
            else:
                acc = tl.dot(a, b, acc, max_num_imprecise_acc=TILE_K)
    group = group.to(tl.int64)
    if dy_scales is not None and not BLOCK_SCALED:
        acc *= tl.load(dy_scales + group * dy_scales_strides[0] + row * dy_scales_strides[1], real_row)[:, None]
        acc *= tl.load(x_scales + group * x_scales_strides[0] + column * x_scales_strides[1], real_column)[None, :]
    out += group * out_strides[0] + row[:, None] * out_strides[1] + column[None, :] * out_strides[2]
    inside = real_row[:, None] & real_column[None, :]
    if ACCUMULATE:
        acc += tl.load(out, inside).to(tl.float32)
    tl.store(out, acc.to(out.dtype.element_ty), inside)


def m_grouped(spec: GemmSpec, tiling: Tiling, problem: Problem, operands: Operands) -> None:
    (x, w, out, splits, bias, _), (m, n, k, groups, *_) = operands, problem
    tiles_down = most_tiles(m, groups, tiling.tile_m)
    w = w.unpack() if isinstance(w, Packed) else w
    x_scales, w_scales = (x.scales, w.scales) if spec.block_scaled else operands.row_scales()
    group_scales = w.scales if spec.dequantizes and w.format.scheme not in ROW_SCALED else None
    height, width = w.format.block_shape(1, _LONGEST_ROW)
    no_group = (0,) if splits is None else ()
    gemmexp_gemm[(tiles_down * triton.cdiv(n, tiling.tile_n),)](
        *(x.codes, w.codes, x_scales, w_scales, group_scales, w.zeros, bias, out, splits, groups, m, n, k, tiles_down),
        x.codes.stride(),
        (*no_group, *w.codes.stride()),
        None if x_scales is None else x_scales.stride(),
        *(None if each is None else (*no_group, *each.stride()) for each in (w_scales, group_scales, w.zeros)),
        out.stride(),
        PROMOTE=spec.promotes,
        DEQUANTIZED=w.format.element if spec.dequantizes else None,
        GROUP_HEIGHT=height,
        GROUP_WIDTH=width,
        **_constants("gemm", spec, tiling, groups),
    )


def k_grouped(spec: GemmSpec, tiling: Tiling, problem: Problem, operands: Operands) -> None:
    (dy, x, out, splits, *_), (n, k, m, groups, *_) = operands, problem
    tensors = (dy.codes, x.codes, *(operands.row_scales() if spec.row_scaled else (dy.scales, x.scales)), out)
    gemmexp_grouped_wgrad[(groups * triton.cdiv(n, tiling.tile_m) * triton.cdiv(k, tiling.tile_n),)](
        *(*tensors, splits, groups, m, n, k),
        *(None if tensor is None else tensor.stride() for tensor in tensors),
        ACCUMULATE=isinstance(spec.epilogue, Accumulate),
        **_constants("grouped_wgrad", spec, tiling, groups),
    )


def _constants(kernel: str, spec: GemmSpec, tiling: Tiling, groups: int) -> dict[str, Any]:
    flags = {"grouped": spec.schedule == "m_grouped", "fast": spec.fast_accumulation, "tb": spec.b_transposed}
    b = spec.b.name.replace("/", "_") if spec.dequantizes else spec.b.element
    words = (kernel, spec.a.element, b, spec.a.scheme, *(word for word, holds in flags.items() if holds))
    return {
        "NAME": "_".join(("gemmexp", *words, spec.out, spec.epilogue.name, tiling.name)),
        "BLOCK_SCALED": spec.block_scaled,
        "TILE_M": tiling.tile_m,
        "TILE_N": tiling.tile_n,
        "TILE_K": tiling.tile_k,
        "SLOTS": slots(groups),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }

"""The quantizers of the formats that only weights have, in Triton: integers with 16-bit scales, and MXFP4."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, pack_nibbles, span, store_tile

_TILE_ELEMENTS, _WIDEST_TILE = 2048, 256


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _nearest_code(values: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    # Adding 1.5 x 2^23 leaves no bits for a fraction, and so rounds to even.
    clamped = tl.where(values == values, tl.minimum(tl.maximum(values, -LARGEST - 1), LARGEST), 0.0)
    return (clamped + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def gemmexp_quantize_weights(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    code_columns: tl.tensor,
    groups: tl.tensor,
    tiles: tl.tensor,  # in each group
    x_strides: tl.tuple,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    zeros_strides: tl.tuple,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    MX: tl.constexpr = scales.dtype.element_ty == tl.uint8
    down, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    row = span(down, TILE_ROWS)
    above, below = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32), tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for tile in range(tiles):
        values = load_tile(x, x_strides, row, span(group * tiles + tile, TILE_COLUMNS), rows, columns)
        above, below = larger(above, values), larger(below, -values)
    high, low = tl.reduce(above, 1, larger)[:, None], tl.reduce(below, 1, larger)[:, None]
    if MX:
        bits = larger(high, low).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        exponent = tl.where(bits >= 0x7F800000, 255, tl.maximum((bits + 0x200000 >> 23) - 2, 0))
        multiplier = (tl.maximum(254 - exponent, 1) << 23).to(tl.float32, bitcast=True)
        store_tile(scales, scales_strides, down, group, rows, groups, exponent)
    else:
        if zeros is None:
            scale = _rounded(tl.div_rn(larger(high, low), LARGEST + 0.5), x)
        else:
            scale = _rounded(tl.div_rn(_rounded(high + low, x), 2 * LARGEST + 1.0), x)
            zero = _nearest_code(_rounded(_rounded(tl.div_rn(low, scale), x) - (LARGEST + 1), x), LARGEST)
            store_tile(zeros, zeros_strides, down, group, rows, groups, zero)
        scale = _rounded(scale, scales)
        scale = tl.where(scale == 0, EPSILON, scale)
        store_tile(scales, scales_strides, down, group, rows, groups, scale)
    for tile in range(tiles):
        values = load_tile(x, x_strides, row, span(group * tiles + tile, TILE_COLUMNS), rows, columns)
        if MX:
            size = tl.abs(values * multiplier)
            whole = values.to(tl.int32, bitcast=True) >> 28 & 8
            whole += (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
            whole += (size >= 1.75).to(tl.int32) + (size > 2.5).to(tl.int32) + (size >= 3.5).to(tl.int32)
            whole += (size > 5).to(tl.int32)
        else:
            values = _rounded(tl.div_rn(values, tl.broadcast_to(scale, values.shape)), x)
            if zeros is not None:
                values = _rounded(values + zero.to(tl.float32), x)
            whole = _nearest_code(values, LARGEST)
        if LARGEST < 8:
            whole = pack_nibbles(whole & 15)
        store_tile(codes, codes_strides, down, group * tiles + tile, rows, code_columns, whole)


def fill(x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None) -> None:
    for source, to in ((x, rowwise), (x.mT, transposed)):
        if to is None or to.scales is None:
            continue
        (rows, columns), format, groups = source.shape[-2:], to.format, to.scales.shape[-1]
        group = format.block_shape(rows, columns)[1]
        width = _WIDEST_TILE if format.block == "row" else group
        height, tensors = _TILE_ELEMENTS // width, (source, to.codes, to.scales, to.zeros)
        epsilon = torch.finfo(to.scales.dtype).eps if format.scheme == "group" else 0
        gemmexp_quantize_weights[(triton.cdiv(rows, height) * groups, len(x) if x.ndim == 3 else 1)](
            *(*tensors, rows, columns, to.codes.shape[-1], groups, triton.cdiv(group, width)),
            *(None if each is None else batch_strides(each) for each in tensors),
            *(format.largest, epsilon, height, width),
        )

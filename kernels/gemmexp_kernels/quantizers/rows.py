"""The quantizers with one scale for each row, in Triton: FP8, int8 and int4. A second pass finds the row in cache."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, multiplier_for, pack_nibbles, span, store_tile

_TILE_ELEMENTS = 4096


@triton.jit
def gemmexp_quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    code_columns: tl.tensor,
    x_strides: tl.tuple,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    INTEGER: tl.constexpr = codes.dtype.element_ty.is_int()
    down, tiles = tl.program_id(0), tl.cdiv(columns, TILE_COLUMNS)
    row, peaks = span(down, TILE_ROWS), tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for across in range(tiles):
        peaks = larger(peaks, tl.abs(load_tile(x, x_strides, row, span(across, TILE_COLUMNS), rows, columns)))
    amax = tl.reduce(peaks, 1, larger)[:, None]
    if INTEGER:
        scale = larger(tl.div_rn(amax, LARGEST + 0.5).to(x.dtype.element_ty).to(tl.float32), 2.0**-23)
        multiplier = tl.div_rn(1.0, scale)
    else:
        multiplier = multiplier_for(amax, LARGEST, CEILING, POW2)
        scale = tl.div_rn(1.0, multiplier)
    store_tile(scales, scales_strides, down, 0, rows, 1, scale)
    for across in range(tiles):
        values = load_tile(x, x_strides, row, span(across, TILE_COLUMNS), rows, columns) * multiplier
        if INTEGER:
            # Adding 1.5 x 2^23 leaves no bits for a fraction, and so rounds to even.
            clamped = tl.where(values == values, tl.minimum(tl.maximum(values, -LARGEST - 1), LARGEST), 0.0)
            whole = (clamped + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
            tile = pack_nibbles(whole & 15) if LARGEST == 7 else whole
        else:
            tile = values
        store_tile(codes, codes_strides, down, across, rows, code_columns, tile)


def fill(x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None) -> None:
    for source, to in ((x, rowwise), (x.mT, transposed)):
        if to is None or to.scales is None:
            continue
        rows, columns = source.shape[-2:]
        # Rows that are not contiguous are read many at a time, along the axis that is.
        width = min(max(triton.next_power_of_2(columns), 128), _TILE_ELEMENTS) if source.stride(-1) == 1 else 128
        height = _TILE_ELEMENTS // width
        gemmexp_quantize_rows[(triton.cdiv(rows, height), len(x) if x.ndim == 3 else 1)](
            *(source, to.codes, to.scales, rows, columns, to.codes.shape[-1]),
            *map(batch_strides, (source, to.codes, to.scales)),
            *(to.format.largest, torch.finfo(x.dtype).max, to.format.scale == "pow2", height, width),
            num_warps=8,
            **chained(x.device),
        )

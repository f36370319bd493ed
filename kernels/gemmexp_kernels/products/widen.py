"""Turns MXFP8 and NVFP4 into bf16 and int4 into int8, exactly, for GPUs that cannot multiply them as they are."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import DTYPES, Quantized, batch_strides

_BF16, _INT8 = Format("bf16"), Format("int8", "row")
_TILE_ROWS, _TILE_COLUMNS = 16, 256


@triton.jit(do_not_specialize=["rows"])
def gemmexp_widen(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    PER_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    tiles_across, batch = tl.cdiv(columns, TILE_COLUMNS), tl.program_id(1).to(tl.int64)
    row = ((tl.program_id(0) // tiles_across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    across = (tl.program_id(0) % tiles_across).to(tl.int64)
    byte = (across * (TILE_COLUMNS // PER_BYTE) + tl.arange(0, TILE_COLUMNS // PER_BYTE))[None, :]
    codes += batch * codes_strides[0] + row * codes_strides[1] + byte * codes_strides[2]
    values = tl.load(codes, (row < rows) & (byte < columns // PER_BYTE))
    if scales is None:
        pairs = values.to(tl.int8, bitcast=True)
        values = tl.interleave(pairs << 4 >> 4, pairs >> 4)
    else:
        block = (across * (TILE_COLUMNS // WIDTH) + tl.arange(0, TILE_COLUMNS // WIDTH))[None, :]
        scales += batch * scales_strides[0] + row // HEIGHT * scales_strides[1] + block * scales_strides[2]
        scale = tl.load(scales, (row < rows) & (block * WIDTH < columns))
        if PER_BYTE == 2:
            nibbles = tl.interleave(values & 15, values >> 4)
            # An E2M1 code's bits, moved into an E4M3 one, give a 64th of its value.
            values = ((nibbles & 7) << 2 | (nibbles & 8) << 4).to(tl.float8e4nv, bitcast=True)
            scale = scale.to(tl.float32) * 64
        else:
            bits = tl.where(scale == 0, 0x00400000, tl.where(scale == 255, 0x7FC00000, scale.to(tl.int32) << 23))
            scale = bits.to(tl.float32, bitcast=True)
        blocks = values.to(tl.float32).reshape(TILE_ROWS, TILE_COLUMNS // WIDTH, WIDTH) * scale[:, :, None]
        values = blocks.reshape(TILE_ROWS, TILE_COLUMNS).to(tl.bfloat16)
    column = (across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    tl.store(out + (batch * rows + row) * columns + column, values, (row < rows) & (column < columns))


def widen(narrow: Quantized) -> Quantized:
    """Leaves out NVFP4's `tensor_scale`."""
    (rows, columns), integer = narrow.shape[-2:], narrow.format.scheme == "integer"
    format, scales = (_INT8, None) if integer else (_BF16, narrow.scales)
    out = torch.empty(narrow.shape, dtype=DTYPES[format.element], device=narrow.device)
    grid = (triton.cdiv(rows, _TILE_ROWS) * triton.cdiv(columns, _TILE_COLUMNS), len(out) if out.ndim == 3 else 1)
    gemmexp_widen[grid](
        *(narrow.codes, scales, out, rows, columns, batch_strides(narrow.codes)),
        None if scales is None else batch_strides(scales),
        *((1, 1) if integer else narrow.format.block_shape(rows, columns)),
        _TILE_ROWS,
        _TILE_COLUMNS,
    )
    return Quantized(out, narrow.scales if integer else None, format)

"""Upconverts FP8 and NVFP4 to bf16 and int4 to int8, exactly, for GPUs that cannot multiply them as they are."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.formats import ROW_SCALED, Format
from gemmexp_kernels.quantized import DTYPES, Quantized, batch_strides

_BF16, _INT8 = Format("bf16"), Format("int8", "row")
_TILE, _TRANSPOSING_TILE = (16, 256), (64, 128)
_MOST_CHAINED = 1 << 25
"""Values. Chaining larger conversions slows a training step by 1%."""


@triton.jit
def gemmexp_upconvert(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    out_strides: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    PER_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    tiles_down, tiles_across = tl.cdiv(rows, TILE_ROWS), tl.cdiv(columns, TILE_COLUMNS)
    down, across = tl.program_id(0) // tiles_across, (tl.program_id(0) % tiles_across).to(tl.int64)
    batch = (down // tiles_down).to(tl.int64)
    row = ((down % tiles_down).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    byte = (across * (TILE_COLUMNS // PER_BYTE) + tl.arange(0, TILE_COLUMNS // PER_BYTE))[None, :]
    codes += batch * codes_strides[0] + row * codes_strides[1] + byte * codes_strides[2]
    values = tl.load(codes, (row < rows) & (byte < columns // PER_BYTE))
    if scales is None and PER_BYTE == 1:
        values = values.to(tl.float32).to(tl.bfloat16)
    elif scales is None:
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
    out += batch * out_strides[0] + row * out_strides[1] + column * out_strides[2]
    tl.store(out, values, (row < rows) & (column < columns))


def upconvert(narrow: Quantized) -> Quantized:
    """FP8 and NVFP4 leave out their `row_scales`."""
    format, scales = (_INT8, narrow.scales) if narrow.format.scheme == "integer" else (_BF16, None)
    out = _aligned(narrow.shape, DTYPES[format.element], narrow.device)
    _launch(narrow, out, _TILE)
    return Quantized(out, scales, format)


def upconvert_columnwise(narrow: Quantized) -> Quantized:
    """The 16-bit columnwise copy of the same rows, with each group still padded to whole blocks."""
    blocks, columns, rows = narrow.shape
    out = _aligned((blocks, rows, columns), torch.bfloat16, narrow.device)
    _launch(narrow, out.mT, _TRANSPOSING_TILE)
    return Quantized(out.flatten(0, 1), None, _BF16)


def _aligned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each row starts at a multiple of 16 bytes, as TMA needs."""
    *outer, columns = shape
    return torch.empty((*outer, columns + -columns % (16 // dtype.itemsize)), dtype=dtype, device=device)[..., :columns]


def _launch(narrow: Quantized, out: torch.Tensor, tile: tuple[int, int]) -> None:
    (rows, columns), by_row = narrow.shape[-2:], narrow.format.scheme in ROW_SCALED
    scales, matrices = None if by_row else narrow.scales, len(out) if out.ndim == 3 else 1
    gemmexp_upconvert[(matrices * triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]),)](
        *(narrow.codes, scales, out, rows, columns),
        *(None if each is None else batch_strides(each) for each in (narrow.codes, scales, out)),
        *((1, 1) if by_row else narrow.format.block_shape(rows, columns)),
        *tile,
        **(chained(out.device) if out.numel() <= _MOST_CHAINED else {"PDL": False}),
    )

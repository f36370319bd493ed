"""The quantizers with small blocks in Triton, MXFP8 and NVFP4, and the Hadamard transform that goes with NVFP4."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, pack_nibbles, span, store_tile
from gemmexp_kernels.quantizers.reference import FP32_MAX, HADAMARD_SIGNS
from gemmexp_kernels.quantizers.tensors import largest_magnitudes

_TILE = (32, 128)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return bits ^ bits >> 16


@triton.jit
def _e2m1(values: tl.tensor, random: tl.tensor) -> tl.tensor:
    """The nearest code or, with `random` in [0, 1), one of the two nearest."""
    size = tl.where(values == values, tl.abs(values), 0.0)
    if random is None:
        low = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
        code = low + (size > 2.5) + (size >= 3.5) + (size > 5)
    else:
        size += random * tl.where(size < 2, 0.5, tl.where(size < 4, 1.0, 2.0))
        low = (size >= 0.5).to(tl.int32) + (size >= 1) + (size >= 1.5) + (size >= 2)
        code = low + (size >= 3) + (size >= 4) + (size >= 6)
    return code | tl.where(values.to(tl.int32, bitcast=True) < 0, 8, 0)


@triton.jit
def gemmexp_quantize_micro(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tensor_amax: tl.tensor,  # None for MXFP8
    tensor_scale: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    code_columns: tl.tensor,
    x_strides: tl.tuple,
    codes_strides: tl.tuple,
    scales_strides: tl.tuple,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // tl.cdiv(columns, TILE_COLUMNS), tl.program_id(0) % tl.cdiv(columns, TILE_COLUMNS)
    row, column = span(down, TILE_ROWS), span(across, TILE_COLUMNS)
    values = load_tile(x, x_strides, row, column, rows, columns)
    blocks = values.reshape(TILE_ROWS // HEIGHT, HEIGHT, TILE_COLUMNS // WIDTH, WIDTH)
    amax = tl.reduce(tl.reduce(tl.abs(blocks), 3, larger), 1, larger)
    if tensor_amax is None:
        bits = (amax * (1 / LARGEST)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        scale = tl.where(bits <= 0x400000, 0, tl.minimum((tl.minimum(bits, 0x7F800000) + 0x7FFFFF) >> 23, 254))
        multiplier = tl.where(scale == 254, 0x400000, (254 - scale) << 23).to(tl.float32, bitcast=True)
        scale = tl.where(amax == amax, scale, 255)
    else:
        overall = tl.load(tensor_amax + tl.program_id(1))
        outer = tl.minimum(tl.div_rn(2688.0, overall), CEILING)
        outer = tl.where((overall > 0) & (outer > 0), outer, 1.0)
        scale = (amax * (outer * (1 / 6))).to(tl.float8e4nv)
        multiplier = tl.minimum(tl.div_rn(1.0, scale.to(tl.float32) * tl.div_rn(1.0, outer)), CEILING)
        tl.store(tensor_scale + tl.program_id(1), tl.div_rn(overall, 2688.0), tl.program_id(0) == 0)
    store_tile(scales, scales_strides, down, across, tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH), scale)
    tile = (blocks * multiplier[:, None, :, None]).reshape(TILE_ROWS, TILE_COLUMNS)
    if tensor_amax is not None:
        random = None
        if seed is not None:
            by_row = _mix(_mix(tl.load(seed) & 0xFFFFFFFF) + tl.program_id(1).to(tl.int64) * rows + row & 0xFFFFFFFF)
            random = (_mix(by_row[:, None] + column[None, :] & 0xFFFFFFFF) & 255).to(tl.float32) * (1 / 256)
        tile = pack_nibbles(_e2m1(tile, random))
    store_tile(codes, codes_strides, down, across, rows, code_columns, tile)


@triton.jit
def gemmexp_hadamard(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    SIGNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = TILE_ROWS * TILE_COLUMNS // 16
    down, across = tl.program_id(0) // tl.cdiv(columns, TILE_COLUMNS), tl.program_id(0) % tl.cdiv(columns, TILE_COLUMNS)
    runs = load_tile(x, x_strides, span(down, TILE_ROWS), span(across, TILE_COLUMNS), rows, columns).reshape(RUNS, 16)
    runs *= tl.where((tl.full((16,), SIGNS, tl.int32) >> tl.arange(0, 16) & 1) == 1, -0.25, 0.25)[None, :]
    for _ in tl.static_range(4):
        first, second = tl.split(runs.reshape(RUNS, 8, 2))
        runs = tl.join(first + second, first - second).permute(0, 2, 1).reshape(RUNS, 16)
    store_tile(out, out_strides, down, across, rows, columns, runs.reshape(TILE_ROWS, TILE_COLUMNS))


def _grid(x: torch.Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[-2], _TILE[0]) * triton.cdiv(x.shape[-1], _TILE[1]), len(x) if x.ndim == 3 else 1


def hadamard(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    gemmexp_hadamard[_grid(x)](x, out, *x.shape[-2:], batch_strides(x), batch_strides(out), HADAMARD_SIGNS, *_TILE)
    return out


def fill(
    x: torch.Tensor, rowwise: Quantized | None, transposed: Quantized | None, seed: torch.Tensor | None = None
) -> None:
    amax = None
    for source, to in ((x, rowwise), (x.mT, transposed)):
        if to is None or to.scales is None:
            continue
        if amax is None and to.tensor_scale is not None:
            amax = largest_magnitudes(x)
        gemmexp_quantize_micro[_grid(source)](
            *(source, to.codes, to.scales, amax, to.tensor_scale, seed, *source.shape[-2:], to.codes.shape[-1]),
            *map(batch_strides, (source, to.codes, to.scales)),
            *(to.format.largest, FP32_MAX, *to.format.block_shape(*source.shape[-2:]), *_TILE),
            num_warps=8,
        )

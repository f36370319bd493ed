"""The quantizers with small blocks in Triton, MXFP8 and NVFP4, and the Hadamard transform that goes with NVFP4."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, pack_nibbles, span, store_tile
from gemmexp_kernels.quantizers.reference import HADAMARD_SIGNS
from gemmexp_kernels.quantizers.tensors import largest_magnitudes

_TILE = (32, 128)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B
    return bits ^ bits >> 16


@triton.jit
def random_fractions(seed: tl.tensor, row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Multiples of 1 / 256 in [0, 1), for WIDTH columns from `first` on. Four columns share a hash."""
    by_row, column = _mix(_mix(seed.to(tl.uint32)) + row.to(tl.uint32)), tl.arange(0, WIDTH).to(tl.uint32)[None, :]
    bits = _mix(by_row[:, None] + (first // 4).to(tl.uint32) + column // 4) >> column % 4 * 8 & 255
    # The last bit of 2^15 is worth 1 / 256. This spares the slow conversion from an integer.
    return (bits | 0x47000000).to(tl.float32, bitcast=True) - 32768.0


@triton.jit
def _e2m1(values: tl.tensor, random: tl.tensor) -> tl.tensor:
    """The nearest code or, with `random` in [0, 1), one of the two nearest."""
    size = tl.where(values == values, tl.abs(values), 0.0)
    if random is not None:
        size += random * tl.where(size < 2, 0.5, tl.where(size < 4, 1.0, 2.0))
        # Rounding down keeps two significant bits, or under 1, a half.
        size = tl.where(size < 0.5, 0, size.to(tl.int32, bitcast=True) & 0x7FC00000).to(tl.float32, bitcast=True)
        size = tl.where(size == 0.75, 0.5, size)
    # The codes lie on three lines, and adding 2^23 rounds to a whole number, the even one at a tie.
    ONE: tl.constexpr = 8388608.0
    code = tl.minimum(tl.minimum(size * 2 + ONE, size + (ONE + 2)), tl.minimum(size * 0.5 + (ONE + 4), ONE + 7))
    return code.to(tl.int32, bitcast=True) & 7 | values.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit
def _in_blocks(values: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[down, HEIGHT, across, WIDTH], and each block's amax."""
    blocks = values.reshape(values.shape[0] // HEIGHT, HEIGHT, values.shape[1] // WIDTH, WIDTH)
    return blocks, tl.reduce(tl.reduce(tl.abs(blocks), 3, larger), 1, larger)


@triton.jit
def mx_codes(values: tl.tensor, LARGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's codes, still in fp32, and its scales."""
    blocks, amax = _in_blocks(values, 1, 32)
    bits = (amax * (1 / LARGEST)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scale = tl.where(bits <= 0x400000, 0, tl.minimum((tl.minimum(bits, 0x7F800000) + 0x7FFFFF) >> 23, 254))
    multiplier = tl.where(scale == 254, 0x400000, (254 - scale) << 23).to(tl.float32, bitcast=True)
    return (blocks * multiplier[:, None, :, None]).reshape(values.shape), tl.where(amax == amax, scale, 255)


@triton.jit
def nvfp4_codes(
    values: tl.tensor, overall: tl.tensor, random: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's packed codes and its scales. `overall` is the whole tensor's amax."""
    FP32_MAX: tl.constexpr = (2 - 2**-23) * 2**127
    blocks, amax = _in_blocks(values, HEIGHT, 16)
    outer = tl.minimum(tl.div_rn(2688.0, overall), FP32_MAX)
    outer = tl.where((overall > 0) & (outer > 0), outer, 1.0)
    scale = (amax * (outer * (1 / 6))).to(tl.float8e4nv)
    multiplier = tl.minimum(tl.div_rn(1.0, scale.to(tl.float32) * tl.div_rn(1.0, outer)), FP32_MAX)
    return pack_nibbles(_e2m1((blocks * multiplier[:, None, :, None]).reshape(values.shape), random)), scale


@triton.jit
def rotated(values: tl.tensor, SIGNS: tl.constexpr) -> tl.tensor:
    """The Hadamard transform of each run of 16 along a row, in the tile's own type."""
    RUNS: tl.constexpr = values.shape[0] * values.shape[1] // 16
    runs = values.reshape(RUNS, 16).to(tl.float32)
    runs *= tl.where((tl.full((16,), SIGNS, tl.int32) >> tl.arange(0, 16) & 1) == 1, -0.25, 0.25)[None, :]
    # Unlike split and join, a flip leaves the values in the registers that they are in.
    for stage in tl.static_range(4):
        runs = runs.reshape(RUNS * 8 >> stage, 2, 1 << stage)
        runs = tl.flip(runs, 1) + runs * tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    return runs.reshape(values.shape).to(values.dtype)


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
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // tl.cdiv(columns, TILE_COLUMNS), tl.program_id(0) % tl.cdiv(columns, TILE_COLUMNS)
    row, column = span(down, TILE_ROWS), span(across, TILE_COLUMNS)
    values = load_tile(x, x_strides, row, column, rows, columns)
    if tensor_amax is None:
        tile, scale = mx_codes(values, LARGEST)
    else:
        overall, random = tl.load(tensor_amax + tl.program_id(1)), None
        if seed is not None:
            random = random_fractions(tl.load(seed), tl.program_id(1) * rows + row, across * TILE_COLUMNS, TILE_COLUMNS)
        tile, scale = nvfp4_codes(values, overall, random, HEIGHT)
        tl.store(tensor_scale + tl.program_id(1), tl.div_rn(overall, 2688.0), tl.program_id(0) == 0)
    store_tile(scales, scales_strides, down, across, tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH), scale)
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
    down, across = tl.program_id(0) // tl.cdiv(columns, TILE_COLUMNS), tl.program_id(0) % tl.cdiv(columns, TILE_COLUMNS)
    values = load_tile(x, x_strides, span(down, TILE_ROWS), span(across, TILE_COLUMNS), rows, columns)
    store_tile(out, out_strides, down, across, rows, columns, rotated(values, SIGNS))


def _grid(x: torch.Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[-2], _TILE[0]) * triton.cdiv(x.shape[-1], _TILE[1]), len(x) if x.ndim == 3 else 1


def hadamard(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    gemmexp_hadamard[_grid(x)](x, out, *x.shape[-2:], batch_strides(x), batch_strides(out), HADAMARD_SIGNS, *_TILE)
    return out


def fill(x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None, seed: torch.Tensor | None = None) -> None:
    amax = None
    for source, to in ((x, rowwise), (x.mT, transposed)):
        if to is None or to.scales is None:
            continue
        if amax is None and to.tensor_scale is not None:
            amax = largest_magnitudes(x)
        gemmexp_quantize_micro[_grid(source)](
            *(source, to.codes, to.scales, amax, to.tensor_scale, seed, *source.shape[-2:], to.codes.shape[-1]),
            *map(batch_strides, (source, to.codes, to.scales)),
            *(to.format.largest, *to.format.block_shape(*source.shape[-2:]), *_TILE),
            num_warps=8,
        )

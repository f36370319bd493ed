"""Triton functions that the quantizers share. Each does the same fp32 operations as its twin in reference.py."""

import triton
import triton.language as tl

_TRANSPOSES_16_BIT_SOURCES = tl.constexpr(triton.__version__.startswith("3.6."))
"""Before converting them, so that each orientation has its own conversion anyway."""


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiplier_for(amax: tl.tensor, LARGEST: tl.constexpr, CEILING: tl.constexpr, POW2: tl.constexpr) -> tl.tensor:
    multiplier = tl.div_rn(LARGEST, amax)
    multiplier = tl.where(multiplier == float("inf"), CEILING, multiplier)
    if POW2:
        multiplier = (multiplier.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where((amax > 0) & (amax < float("inf")), multiplier, 1.0)


@triton.jit
def unshared(multiplier: tl.tensor, source: tl.tensor) -> tl.tensor:
    """The same multiplier for a second orientation, in a form that keeps the two from sharing their FP8 codes.

    Triton would convert once, and both pack the codes into words and take them apart into bytes. ptxas 12.8 then reads
    every fourth byte before it has written it. Neither can know that the grid's depth is 1.
    """
    if source.dtype.element_ty == tl.float32 or not _TRANSPOSES_16_BIT_SOURCES:
        multiplier *= tl.num_programs(2).to(tl.float32)
    return multiplier


@triton.jit
def pack_nibbles(nibbles: tl.tensor) -> tl.tensor:
    first, second = tl.split(nibbles.reshape(nibbles.shape[0], nibbles.shape[1] // 2, 2))
    return (first | second << 4).to(tl.uint8)


@triton.jit
def load_tile(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """In fp32, with zeros outside the matrix, which is number `program_id(1)` of the batch x."""
    x += tl.program_id(1).to(tl.int64) * strides[0] + row[:, None] * strides[1] + column[None, :] * strides[2]
    return tl.load(x, (row < rows)[:, None] & (column < columns)[None, :], other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    to: tl.tensor,
    strides: tl.tuple,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    """`down` and `across` count tiles of this one's shape."""
    row, column = span(down, tile.shape[0]), span(across, tile.shape[1])
    to += tl.program_id(1).to(tl.int64) * strides[0] + row[:, None] * strides[1] + column[None, :] * strides[2]
    tl.store(to, tile.to(to.dtype.element_ty), (row < rows)[:, None] & (column < columns)[None, :])


@triton.jit
def span(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)

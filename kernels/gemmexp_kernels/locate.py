"""Triton functions that find a program's rows among the splits, on the device. SLOTS is a power of two >= groups."""

import triton
import triton.language as tl


def slots(groups: int) -> int:
    """Never under a warp's width, so that up to 32 groups share one compiled kernel."""
    return max(32, 1 << (groups - 1).bit_length())


@triton.jit
def _bounds(
    splits: tl.tensor, groups: tl.tensor, rows: tl.tensor, TILE: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's first row, size and first tile. Wrong splits are clamped to the rows that exist."""
    group = tl.arange(0, SLOTS)
    asked = tl.maximum(tl.load(splits + group, mask=group < groups, other=0), 0).to(tl.int64)
    ends = tl.cumsum(asked, 0)
    starts = tl.minimum(ends - asked, rows).to(tl.int32)
    sizes = tl.minimum(ends, rows).to(tl.int32) - starts
    tiles = tl.cdiv(sizes, TILE)
    return starts, sizes, tl.cumsum(tiles, 0) - tiles


@triton.jit
def find_tile(
    tile: tl.tensor, splits: tl.tensor, groups: tl.tensor, rows: tl.tensor, TILE: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's group, its first row, and the group's rows from there on: none for a tile past the last."""
    starts, sizes, first_tiles = _bounds(splits, groups, rows, TILE, SLOTS)
    before = (tile - first_tiles) * TILE
    mine = (before >= 0) & (before < sizes)
    group = tl.sum(tl.where(mine, tl.arange(0, SLOTS), 0))
    return group, tl.sum(tl.where(mine, starts + before, 0)), tl.sum(tl.where(mine, sizes - before, 0))


@triton.jit
def find_group(
    group: tl.tensor, splits: tl.tensor, groups: tl.tensor, rows: tl.tensor, TILE: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A group's first row, size and first tile."""
    starts, sizes, first_tiles = _bounds(splits, groups, rows, TILE, SLOTS)
    mine = tl.arange(0, SLOTS) == group
    return tl.sum(tl.where(mine, starts, 0)), tl.sum(tl.where(mine, sizes, 0)), tl.sum(tl.where(mine, first_tiles, 0))

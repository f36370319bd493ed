"""The bias gradient in Triton: each group's column sums, in two passes so that the order of additions is fixed."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.locate import find_group, find_tile, slots
from gemmexp_kernels.splits import Splits

_TILE_ROWS, _TILE_COLUMNS = 256, 128


@triton.jit
def _sum_rows(x: tl.tensor, row_stride: tl.tensor, first: tl.tensor, count: tl.tensor, real: tl.tensor) -> tl.tensor:
    """`x` points at a tile's columns in row 0."""
    total = tl.zeros((32, x.shape[0]), tl.float32)
    for start in range(0, count, 32):
        row = start + tl.arange(0, 32)
        at = x[None, :] + (first.to(tl.int64) + row)[:, None] * row_stride
        total += tl.load(at, (row < count)[:, None] & real[None, :], other=0.0).to(tl.float32)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["groups", "rows"])
def gemmexp_column_sums(
    x: tl.tensor,
    sums: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    OF_TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Sums each tile's rows or, given those sums, each group's tiles."""
    index, column = tl.program_id(0), tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if OF_TILES:
        _, size, first = find_group(index, splits, groups, rows, TILE_ROWS, SLOTS)
        count = tl.cdiv(size, TILE_ROWS)
    else:
        _, first, left = find_tile(index, splits, groups, rows, TILE_ROWS, SLOTS)
        count = tl.minimum(left, TILE_ROWS)
    total = _sum_rows(x + column.to(tl.int64) * x_strides[1], x_strides[0], first, count, column < columns)
    tl.store(sums + index.to(tl.int64) * columns + column, total, column < columns)


def column_sums(x: torch.Tensor, splits: Splits) -> torch.Tensor:
    """[groups, columns] in fp32."""
    (rows, columns), groups, counts = x.shape, len(splits), split_rules.on_device(splits, x.device)
    for of_tiles, height in ((False, split_rules.most_tiles(rows, groups, _TILE_ROWS)), (True, groups)):
        sums = x.new_empty(height, columns, dtype=torch.float32)
        gemmexp_column_sums[(height, triton.cdiv(columns, _TILE_COLUMNS))](
            x, sums, counts, groups, rows, columns, x.stride(), of_tiles, _TILE_ROWS, _TILE_COLUMNS, slots(groups)
        )
        x = sums
    return x

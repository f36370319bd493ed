"""Adds each expert's bias to its rows in one launch, for a grouped GEMM that takes none."""

import torch
import triton
import triton.language as tl

_ROWS, _COLUMNS = 16, 256


@triton.jit
def gemmexp_add_bias(
    y: tl.tensor, bias: tl.tensor, tiles: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    tiles += tl.program_id(0) * 3
    row, column = tl.load(tiles + 1) + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(bias + tl.load(tiles) * columns + column, column < columns).to(tl.float32)[None, :]
    at, inside = y + row * columns + column[None, :], (row < tl.load(tiles + 2)) & (column < columns)[None, :]
    tl.store(at, (tl.load(at, inside).to(tl.float32) + own).to(y.dtype.element_ty), inside)


def tiles_of(ranges: list[slice], device: torch.device) -> torch.Tensor:
    """For each tile: its group, its first row, and the end of the group's rows."""
    tiles = [(g, first, rows.stop) for g, rows in enumerate(ranges) for first in range(rows.start, rows.stop, _ROWS)]
    return torch.tensor(tiles, dtype=torch.int64, device=device)


def launch(y: torch.Tensor, bias: torch.Tensor, tiles: torch.Tensor) -> None:
    """y [rows, n] and bias [groups, n] are contiguous."""
    gemmexp_add_bias[(len(tiles), triton.cdiv(y.shape[1], _COLUMNS))](y, bias, tiles, y.shape[1], _ROWS, _COLUMNS)

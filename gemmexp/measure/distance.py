"""How far a result is from the exact one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

TILE = (16, 64)
_CHUNK_ELEMENTS = 1 << 25
# A tile whose exact values happen to cancel is judged as if it had this share of its matrix's typical size.
_TILE_FLOOR = 4e-3
_FEW_COLUMNS = 16
_SUBNORMAL_STEPS = 32


@dataclass(frozen=True)
class Distance:
    """Zero for equal tensors, even of zeros, and infinite where the result is not finite."""

    max_abs: float
    rel_l2: float
    worst_tile: float
    """The largest relative L2 error of any 16 x 64 tile."""
    worst_at: tuple[int, ...]
    """That tile's first element."""
    worst_element: float
    """The largest error of any element, over its `Magnitudes`."""
    element_at: tuple[int, ...]
    worst_row: float
    """The largest root mean square of those along any row."""
    row_at: tuple[int, ...]


class Magnitudes:
    """What each element's rounding error is in proportion to: half its own size, plus that of the terms in its sum.

    An element can cancel to nothing and keep its terms' error, so their size is taken from its row and its column,
    or from its tile if that is larger.
    """

    def __init__(self, exact: torch.Tensor, dtype: torch.dtype) -> None:
        self._exact, (height, width), limits = exact, exact.shape[-2:], torch.finfo(dtype)
        rows = torch.linalg.vector_norm(exact, dim=-1, keepdim=True) / math.sqrt(width)
        columns = torch.linalg.vector_norm(exact, dim=-2, keepdim=True) / math.sqrt(height)
        overall = torch.linalg.vector_norm(rows, dim=-2, keepdim=True) / math.sqrt(height)
        # A few values say little of their size, so a short row borrows from the matrix, and a column from others.
        runs = F.pad(columns, (0, -width % TILE[1])).unflatten(-1, (-1, TILE[1]))
        near = (torch.linalg.vector_norm(runs, dim=-1) / math.sqrt(TILE[1])).repeat_interleave(TILE[1], -1)
        least = max(_SUBNORMAL_STEPS * limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
        self._rows = torch.maximum(rows, overall * min(1, _FEW_COLUMNS / width)).clamp_(min=least)
        self._columns = (torch.maximum(columns, near[..., :width]) / overall).nan_to_num_(1, 1).clamp_(min=1)
        matrices = exact.reshape(-1, height, width)
        self.tile_squares = _joined([_tile_squares(matrices[:, some]) for some in _chunks(matrices)])
        tiles = (self.tile_squares / math.prod(TILE)).sqrt().float()
        self._tiles = tiles.view(*exact.shape[:-2], *tiles.shape[1:])
        self._tile_of_row = torch.arange(height, device=exact.device) // TILE[0]
        self._kept: dict[range, torch.Tensor] = {}

    def of(self, rows: slice) -> torch.Tensor:
        """Not to be written to: the last one is kept, and for most results that is all the rows."""
        if (key := range(self._exact.shape[-2])[rows]) not in self._kept:
            self._kept.clear()
            terms = self._rows[..., rows, :] * self._columns
            tiles = self._tiles.index_select(-2, self._tile_of_row[rows]).repeat_interleave(TILE[1], -1)
            torch.maximum(terms, tiles[..., : terms.shape[-1]], out=terms)
            self._kept[key] = terms.add_(self._exact[..., rows, :].abs(), alpha=0.5)
        return self._kept[key]


def distance(actual: torch.Tensor, exact: torch.Tensor, magnitudes: Magnitudes | None = None) -> Distance:
    """Of two tensors [..., rows, columns]. The magnitudes are those of `exact`, by default for a result in fp32."""
    *batch, rows, columns = exact.shape
    magnitudes = magnitudes or Magnitudes(exact, torch.float32)
    actual, exact = actual.reshape(-1, rows, columns), exact.reshape(-1, rows, columns)
    errors, largest, by_row = [], [], []
    for some in _chunks(exact):
        difference = (actual[:, some].float() - exact[:, some]).nan_to_num_(math.inf, math.inf, math.inf).abs_()
        largest.append(difference.max())
        errors.append(_tile_squares(difference))
        difference.div_(magnitudes.of(some).reshape(difference.shape))
        by_row.append((*difference.max(-1), torch.linalg.vector_norm(difference, dim=-1)))
    error, size = _joined(errors), magnitudes.tile_squares
    floor = size.sum((1, 2), keepdim=True) * (_TILE_FLOOR**2 * math.prod(TILE) / (rows * columns))
    ratios = _ratio(error, torch.maximum(size, floor))
    elements, places, norms = map(_joined, zip(*by_row, strict=True))
    tile, element, row = (each.flatten().max(0) for each in (ratios, elements, norms))
    overall = torch.stack(largest).max(), _ratio(error.sum(), size.sum())
    max_abs, rel_l2, worst_tile, worst_element, worst_row = _read(*overall, tile.values, element.values, row.values)
    tile_at, element_at, column, row_at = _read(
        tile.indices, element.indices, places.take(element.indices), row.indices
    )
    matrix, down, across = _unravel(tile_at, ratios.shape)
    return Distance(
        max_abs=max_abs,
        rel_l2=rel_l2,
        worst_tile=worst_tile,
        worst_at=(matrix, down * TILE[0], across * TILE[1])[not batch :],
        worst_element=worst_element,
        element_at=(*_unravel(element_at, elements.shape), column)[not batch :],
        worst_row=worst_row / math.sqrt(columns),
        row_at=_unravel(row_at, norms.shape)[not batch :],
    )


def _chunks(x: torch.Tensor) -> list[slice]:
    """Runs of whole tiles down [matrices, rows, columns], which keep the temporaries small."""
    height = TILE[0] * max(1, _CHUNK_ELEMENTS // (TILE[0] * x.shape[2] * len(x)))
    return [slice(first, first + height) for first in range(0, x.shape[1], height)]


def _joined(chunks: Sequence[torch.Tensor]) -> torch.Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), 1)


def _read(*scalars: torch.Tensor) -> list[Any]:
    """With one wait for the device."""
    return torch.stack(scalars).tolist()


def _unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape))


def _tile_squares(x: torch.Tensor) -> torch.Tensor:
    matrices, rows, columns = x.shape
    if rows % TILE[0] or columns % TILE[1]:
        x = F.pad(x, (0, -columns % TILE[1], 0, -rows % TILE[0]))
    tiles = x.reshape(matrices, x.shape[1] // TILE[0], TILE[0], -1, TILE[1])
    return torch.linalg.vector_norm(tiles, dim=-1).double().square().sum(2)


def _ratio(error_squared: torch.Tensor, size_squared: torch.Tensor) -> torch.Tensor:
    return torch.where(error_squared == 0, 0.0, error_squared / size_squared).nan_to_num(math.inf, math.inf).sqrt()

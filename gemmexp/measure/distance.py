"""How far a result is from the exact one."""

import math
from dataclasses import dataclass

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
        self.tile_squares = torch.cat([_tile_squares(matrices[:, some]) for some in _chunks(matrices)], 1)
        tiles = (self.tile_squares / math.prod(TILE)).sqrt().float()
        self._tiles = tiles.view(*exact.shape[:-2], *tiles.shape[1:])
        self._tile_of_row = torch.arange(height, device=exact.device) // TILE[0]

    def of(self, rows: slice) -> torch.Tensor:
        terms = self._rows[..., rows, :] * self._columns
        tiles = self._tiles.index_select(-2, self._tile_of_row[rows]).repeat_interleave(TILE[1], -1)
        torch.maximum(terms, tiles[..., : terms.shape[-1]], out=terms)
        return terms.add_(self._exact[..., rows, :].abs(), alpha=0.5)


def distance(actual: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype = torch.float32) -> Distance:
    """Of two tensors [..., rows, columns], the first of which was rounded to `dtype`."""
    *batch, rows, columns = exact.shape
    actual, exact = actual.reshape(-1, rows, columns), exact.reshape(-1, rows, columns)
    magnitudes = Magnitudes(exact, dtype)
    errors, largest, by_row = [], [], []
    for some in _chunks(exact):
        difference = (actual[:, some].float() - exact[:, some]).nan_to_num_(math.inf, math.inf, math.inf).abs_()
        largest.append(difference.max())
        errors.append(_tile_squares(difference))
        difference.div_(magnitudes.of(some))
        by_row.append((*difference.max(-1), torch.linalg.vector_norm(difference, dim=-1)))
    error, size = torch.cat(errors, 1), magnitudes.tile_squares
    floor = size.sum((1, 2), keepdim=True) * (_TILE_FLOOR**2 * math.prod(TILE) / (rows * columns))
    ratios = _ratio(error, torch.maximum(size, floor))
    elements, places, norms = (torch.cat(parts, 1) for parts in zip(*by_row, strict=True))
    (matrix, down, across), element, row = _argmax(ratios), _argmax(elements), _argmax(norms)
    return Distance(
        max_abs=float(torch.stack(largest).max()),
        rel_l2=float(_ratio(error.sum(), size.sum())),
        worst_tile=float(ratios.max()),
        worst_at=(matrix, down * TILE[0], across * TILE[1])[not batch :],
        worst_element=float(elements[element]),
        element_at=(*element, int(places[element]))[not batch :],
        worst_row=float(norms[row]) / math.sqrt(columns),
        row_at=row[not batch :],
    )


def _chunks(x: torch.Tensor) -> list[slice]:
    """Runs of whole tiles down [matrices, rows, columns], which keep the temporaries small."""
    height = TILE[0] * max(1, _CHUNK_ELEMENTS // (TILE[0] * x.shape[2] * len(x)))
    return [slice(first, first + height) for first in range(0, x.shape[1], height)]


def _argmax(x: torch.Tensor) -> tuple[int, ...]:
    flat = int(x.argmax())
    return tuple(flat // math.prod(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape))


def _tile_squares(x: torch.Tensor) -> torch.Tensor:
    matrices, rows, columns = x.shape
    if rows % TILE[0] or columns % TILE[1]:
        x = F.pad(x, (0, -columns % TILE[1], 0, -rows % TILE[0]))
    tiles = x.reshape(matrices, x.shape[1] // TILE[0], TILE[0], -1, TILE[1])
    return torch.linalg.vector_norm(tiles, dim=-1).double().square().sum(2)


def _ratio(error_squared: torch.Tensor, size_squared: torch.Tensor) -> torch.Tensor:
    return torch.where(error_squared == 0, 0.0, error_squared / size_squared).nan_to_num(math.inf, math.inf).sqrt()

"""How far a result is from the exact one."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

TILE = (16, 64)
_CHUNK_ELEMENTS = 1 << 25
# A tile whose exact values happen to cancel is judged as if it had this share of its matrix's typical size.
_TILE_FLOOR = 4e-3


@dataclass(frozen=True)
class Distance:
    """Zero for equal tensors, even of zeros, and infinite where the result is not finite."""

    max_abs: float
    rel_l2: float
    worst_tile: float
    """The largest relative L2 error of any 16 x 64 tile."""
    worst_at: tuple[int, ...]
    """That tile's first element."""


def distance(actual: torch.Tensor, exact: torch.Tensor) -> Distance:
    """Of two tensors [..., rows, columns]."""
    *batch, rows, columns = exact.shape
    actual, exact = actual.reshape(-1, rows, columns), exact.reshape(-1, rows, columns)
    height = TILE[0] * max(1, _CHUNK_ELEMENTS // (TILE[0] * columns * len(exact)))
    errors, sizes, largest = [], [], []
    for some, wanted in zip(actual.split(height, 1), exact.split(height, 1), strict=True):
        difference = (some.float() - wanted).nan_to_num_(math.inf, math.inf, math.inf).abs_()
        largest.append(difference.max())
        errors.append(_tile_squares(difference))
        sizes.append(_tile_squares(wanted))
    error, size = torch.cat(errors, 1), torch.cat(sizes, 1)
    floor = size.sum((1, 2), keepdim=True) * (_TILE_FLOOR**2 * math.prod(TILE) / (rows * columns))
    ratios = _ratio(error, torch.maximum(size, floor))
    matrix, down, across = map(int, torch.unravel_index(ratios.argmax().cpu(), ratios.shape))
    at = (*([matrix] if batch else []), down * TILE[0], across * TILE[1])
    return Distance(float(torch.stack(largest).max()), float(_ratio(error.sum(), size.sum())), float(ratios.max()), at)


def _tile_squares(x: torch.Tensor) -> torch.Tensor:
    matrices, rows, columns = x.shape
    if rows % TILE[0] or columns % TILE[1]:
        x = F.pad(x, (0, -columns % TILE[1], 0, -rows % TILE[0]))
    tiles = x.reshape(matrices, x.shape[1] // TILE[0], TILE[0], -1, TILE[1])
    return torch.linalg.vector_norm(tiles, dim=-1).double().square().sum(2)


def _ratio(error_squared: torch.Tensor, size_squared: torch.Tensor) -> torch.Tensor:
    return torch.where(error_squared == 0, 0.0, error_squared / size_squared).nan_to_num(math.inf, math.inf).sqrt()

"""What a product does besides multiplying, in the form that every backend takes."""

from typing import NamedTuple

import torch

Factors = tuple[torch.Tensor, torch.Tensor] | None
"""Scales that hold for the whole sum, one for each row of each operand: [rows] or [groups, rows], perhaps expanded."""


class Options(NamedTuple):
    bias: torch.Tensor | None = None
    """Contiguous [n] or [groups, n]."""
    factors: Factors = None
    fast: bool = False


def pair(a: torch.Tensor | None, b: torch.Tensor | None) -> Factors:
    return None if a is None or b is None else (a, b)

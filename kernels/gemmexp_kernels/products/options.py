"""What a product does besides multiplying, in the form that every backend takes."""

from typing import NamedTuple

import torch


class Options(NamedTuple):
    bias: torch.Tensor | None = None
    """Contiguous [n] or [groups, n]."""
    factors: tuple[torch.Tensor, torch.Tensor] | None = None
    """Scales that hold for the whole sum: x's [m], and w's [n] or [groups, n]. A tensor's one scale is expanded."""
    fast: bool = False

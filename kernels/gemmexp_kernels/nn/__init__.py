"""Modules that multiply in a recipe."""

from gemmexp_kernels.nn.experts import Experts
from gemmexp_kernels.nn.grouped_linear import GroupedLinear

__all__ = ["Experts", "GroupedLinear"]

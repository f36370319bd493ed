"""Modules that multiply in a recipe."""

from gemmexp_kernels.nn.experts import Experts
from gemmexp_kernels.nn.grouped_linear import GroupedLinear
from gemmexp_kernels.nn.linear import Linear

__all__ = ["Experts", "GroupedLinear", "Linear"]

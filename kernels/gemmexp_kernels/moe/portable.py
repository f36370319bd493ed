"""The steps between the GEMMs in Triton, under the names that they have in reference.py."""

from gemmexp_kernels.moe.activation_kernels import activate, activation_gradient
from gemmexp_kernels.moe.permute_kernels import combine, gather, gather_columnwise
from gemmexp_kernels.moe.sort_kernels import route

__all__ = ["activate", "activation_gradient", "combine", "gather", "gather_columnwise", "route"]

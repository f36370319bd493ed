"""Block-sparse matrices, their products, and the routing of a dropless mixture of experts. None is differentiable."""

from gemmexp_kernels.sparse.matrix import Matrix, Topology
from gemmexp_kernels.sparse.products import dds, dsd, sdd
from gemmexp_kernels.sparse.routing import Routes, histogram, padded_gather, padded_scatter, route, sort, topology

__all__ = [
    "Matrix",
    "Routes",
    "Topology",
    "dds",
    "dsd",
    "histogram",
    "padded_gather",
    "padded_scatter",
    "route",
    "sdd",
    "sort",
    "topology",
]

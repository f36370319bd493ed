"""Block-sparse matrices, their GEMMs, and the routing of a dropless mixture of experts. None is differentiable."""

from gemmexp_kernels.sparse.matmul import dds, dsd, sdd
from gemmexp_kernels.sparse.routing import Routes, histogram, padded_gather, padded_scatter, route, sort, topology
from gemmexp_kernels.sparse_matrix import Matrix, Topology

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

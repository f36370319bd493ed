"""The public block-sparse GEMMs. A name's letters say which of the result, a and b is sparse, and which dense.

They accumulate in fp32, and round once to the operands' type. Any operand may be a transposed view. `config` and
`sm_margin` are those of `gemm`.
"""

from collections.abc import Hashable
from typing import TypeVar

import torch

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.backends.interface import SparseOperands
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.matmul import describe as described
from gemmexp_kernels.matmul import plan
from gemmexp_kernels.matmul.checks import check_not_in_place, check_out
from gemmexp_kernels.quantized import describe
from gemmexp_kernels.sparse_matrix import Matrix, Topology, check_dense, check_topology, stored

_Out = TypeVar("_Out", torch.Tensor, Matrix)


def sdd(
    a: torch.Tensor,
    b: torch.Tensor,
    topology: Topology,
    *,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> Matrix:
    """The topology's blocks of a[m, k] b[k, n], with `out` as their `data`. Spare blocks are left unwritten."""
    check_topology(topology)
    check_dense(a, "a", topology.device)
    check_dense(b, "b", topology.device)
    _check_operands(a, b)
    if (len(a), b.shape[1]) != topology.shape:
        raise ValueError(f"the product is {[len(a), b.shape[1]]}, but the topology is {list(topology.shape)}")
    if topology.transposed:
        return sdd(b.T, a.T, topology.T, out=out, backend=backend, config=config, sm_margin=sm_margin).T
    return _run(a, b, Matrix(_output(out, a, topology.blocks, BLOCK, BLOCK), topology), backend, config, sm_margin)


def dsd(
    a: Matrix,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """Sparse a[m, k] times dense b[k, n]."""
    _check_sparse(a, "a")
    check_dense(b, "b", a.data.device)
    _check_operands(a, b)
    return _run(a, b, _output(out, b, a.shape[0], b.shape[1]), backend, config, sm_margin)


def dds(
    a: torch.Tensor,
    b: Matrix,
    *,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """Dense a[m, k] times sparse b[k, n]."""
    _check_sparse(b, "b")
    check_dense(a, "a", b.data.device)
    _check_operands(a, b)
    return _run(a, b, _output(out, a, len(a), b.shape[1]), backend, config, sm_margin)


def _run(
    a: torch.Tensor | Matrix, b: torch.Tensor | Matrix, out: _Out, backend: Backend, config: str | None, sm_margin: int
) -> _Out:
    check_not_in_place(stored(out), stored(a), stored(b))
    operands, key = SparseOperands(a, b, out), (_key(a), _key(b), _key(out), backend, config, sm_margin)
    found = plan.cached(key) or plan.make(key, described.sparse(operands), operands, backend, config, sm_margin)
    found.launch(operands)
    return out


def _key(matrix: torch.Tensor | Matrix) -> Hashable:
    key = plan.tensor_key(stored(matrix))
    return (key, matrix.shape, matrix.topology.transposed) if isinstance(matrix, Matrix) else key


def _output(out: torch.Tensor | None, like: torch.Tensor, *shape: int) -> torch.Tensor:
    if out is None:
        return like.new_empty(shape)
    check_out(out, shape, like.device, like.dtype)
    return out


def _check_sparse(matrix: Matrix, name: str) -> None:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"{name} must be a sparse Matrix, not {describe(matrix)}")


def _check_operands(a: torch.Tensor | Matrix, b: torch.Tensor | Matrix) -> None:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must be [m, k] and [k, n], not {list(a.shape)} and {list(b.shape)}")
    if stored(a).dtype != stored(b).dtype:
        raise ValueError(f"a and b must have one type, not {stored(a).dtype} and {stored(b).dtype}")

"""The public block-sparse products. A name's letters say which of the result, a and b is sparse, and which dense.

Sums are in fp32, and are rounded once to the operands' type. Any operand may be a transposed view.
"""

import functools
from importlib import import_module
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK, NAMED
from gemmexp_kernels.quantized import FLOAT_NAMES, describe
from gemmexp_kernels.sparse.matrix import Matrix, Topology, check_dense, check_topology

_MODULES = {"hopper": "on_hopper", "triton": "portable", "reference": "reference"}


def sdd(a: torch.Tensor, b: torch.Tensor, topology: Topology, *, backend: Backend = "auto") -> Matrix:
    """The topology's blocks of a[m, k] b[k, n]. Spare blocks are left unwritten."""
    check_topology(topology)
    check_dense(a, "a", topology.device)
    check_dense(b, "b", topology.device)
    _check_product(a, b, a.dtype, b.dtype)
    if (len(a), b.shape[1]) != topology.shape:
        raise ValueError(f"the product is {[len(a), b.shape[1]]}, but the topology is {list(topology.shape)}")
    if topology.transposed:
        return sdd(b.T, a.T, topology.T, backend=backend).T
    out = Matrix(a.new_empty(topology.blocks, BLOCK, BLOCK), topology)
    _run("sdd", backend, a, b, out)
    return out


def dsd(a: Matrix, b: torch.Tensor, *, backend: Backend = "auto") -> torch.Tensor:
    """Sparse a[m, k] times dense b[k, n]."""
    _check_sparse(a, "a")
    check_dense(b, "b", a.data.device)
    _check_product(a, b, a.data.dtype, b.dtype)
    out = b.new_empty(a.shape[0], b.shape[1])
    _run("dsd", backend, a, b, out)
    return out


def dds(a: torch.Tensor, b: Matrix, *, backend: Backend = "auto") -> torch.Tensor:
    """Dense a[m, k] times sparse b[k, n]."""
    _check_sparse(b, "b")
    check_dense(a, "a", b.data.device)
    _check_product(a, b, a.dtype, b.data.dtype)
    out = a.new_empty(len(a), b.shape[1])
    _run("dds", backend, a, b, out)
    return out


def is_transposed(dense: torch.Tensor) -> bool:
    """Stored column by column."""
    return dense.stride(-1) != 1


def _run(product: str, backend: Backend, *matrices: torch.Tensor | Matrix) -> None:
    """`matrices` are a, b and the result."""
    a, b, out = tensors = [each.data if isinstance(each, Matrix) else each for each in matrices]
    chosen = backends.choose(backend, out.device, NAMED[FLOAT_NAMES[out.dtype]], _why_not_hopper(a, b, out))
    if not all(tensor.numel() for tensor in tensors):
        out.zero_()
        return
    with backends.on(out.device), torch.no_grad():
        getattr(_implementation(chosen), product)(*matrices)


@functools.cache
def _implementation(backend: Backend) -> Any:
    return import_module(f"gemmexp_kernels.sparse.{_MODULES[backend]}")


def _why_not_hopper(*tensors: torch.Tensor) -> str | None:
    """What TMA cannot address."""
    for name, tensor in zip(("a", "b", "the result"), tensors, strict=True):
        between, within = (tensor.mT if is_transposed(tensor) else tensor).stride()[-2:]
        if tensor.numel() and (within != 1 or not between or between * tensor.itemsize % 16 or tensor.data_ptr() % 16):
            return f"each row or each column of {name} must be contiguous and start at a multiple of 16 bytes"
    return None


def _check_sparse(matrix: Matrix, name: str) -> None:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"{name} must be a sparse Matrix, not {describe(matrix)}")


def _check_product(a: torch.Tensor | Matrix, b: torch.Tensor | Matrix, *dtypes: torch.dtype) -> None:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must be [m, k] and [k, n], not {list(a.shape)} and {list(b.shape)}")
    if dtypes[0] != dtypes[1]:
        raise ValueError(f"a and b must have one type, not {dtypes[0]} and {dtypes[1]}")

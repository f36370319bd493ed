"""From a call's checked tensors to its spec and its problem. The tensors may be on the meta device."""

from typing import Literal

import torch

from gemmexp_kernels.backends.interface import Operands, SparseOperands
from gemmexp_kernels.formats import BLOCK, NAMED
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import FLOAT_NAMES
from gemmexp_kernels.sparse_matrix import Matrix, stored
from gemmexp_kernels.spec import Accumulate, GemmSpec, Linear, Problem, Schedule

Described = tuple[GemmSpec, Problem]


def m_grouped(operands: Operands, fast_accumulation: bool) -> Described:
    """Dense if there are no splits."""
    x, w, out, splits, bias, _ = operands
    transposed = w.format.bits == 16 and w.codes.stride(-1) != 1
    spec = GemmSpec(
        "dense" if splits is None else "m_grouped",
        x.format,
        w.format,
        FLOAT_NAMES[out.dtype],
        Linear(None if bias is None else FLOAT_NAMES[bias.dtype]),
        bool(fast_accumulation),
        b_transposed=transposed,
        unaligned=_unaligned(x.codes, w.codes.mT if transposed else w.codes, out),
        ragged=_is_ragged(out),
        packed=w.layout if isinstance(w, Packed) else 0,
    )
    return spec, Problem(len(out), out.shape[1], x.shape[1], 1 if splits is None else len(splits))


def k_grouped(operands: Operands, accumulate: bool) -> Described:
    dy, x, out, *_ = operands
    (groups, m, n), transposed = out.shape, x.format.bits == 16
    spec = GemmSpec(
        "k_grouped",
        dy.format,
        x.format,
        FLOAT_NAMES[out.dtype],
        Accumulate() if accumulate else Linear(),
        a_transposed=transposed,
        b_transposed=transposed,
        unaligned=_unaligned(dy.codes, x.codes, out),
        ragged=_is_ragged(out),
    )
    return spec, Problem(m, n, x.shape[0] * (1 if transposed else BLOCK), groups)


def sparse(operands: SparseOperands) -> Described:
    a, b, out = operands
    schedule: Schedule = "dsd" if isinstance(a, Matrix) else "dds" if isinstance(b, Matrix) else "sdd"
    (a_stored, a_transposed), (b_stored, b_transposed) = _as_stored(a), _as_stored(b.T)
    result = stored(out)
    spec = GemmSpec(
        schedule,
        NAMED[FLOAT_NAMES[result.dtype]],
        NAMED[FLOAT_NAMES[result.dtype]],
        FLOAT_NAMES[result.dtype],
        a_transposed=a_transposed,
        b_transposed=b_transposed,
        unaligned=_unaligned(a_stored, b_stored, result),
        ragged=_is_ragged(result),
    )
    blocks = next(each.topology.blocks for each in operands if isinstance(each, Matrix))
    return spec, Problem(a.shape[0], b.shape[1], a.shape[1], blocks=blocks)


def _as_stored(operand: torch.Tensor | Matrix) -> tuple[torch.Tensor, bool]:
    """Of an operand [rows, k]: its storage with the faster axis last, and whether that is its transpose."""
    if isinstance(operand, Matrix):
        return operand.data, operand.topology.transposed
    return (operand, False) if operand.stride(-1) == 1 else (operand.T, True)


def _unaligned(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> tuple[Literal["a", "b", "out"], ...]:
    tensors: dict[Literal["a", "b", "out"], torch.Tensor] = {"a": a, "b": b, "out": out}
    return tuple(name for name, tensor in tensors.items() if not _is_aligned(tensor))


def _is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    rows_aligned = all(stride and stride * tensor.itemsize % 16 == 0 for stride in outer)
    return inner == 1 and rows_aligned and tensor.data_ptr() % 16 == 0


def _is_ragged(out: torch.Tensor) -> bool:
    return out.shape[-1] * out.itemsize % 16 != 0

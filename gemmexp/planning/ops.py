"""What planning knows of each op: its variants, the Case fields they use, and the work they do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Recipe

ON_EXPERTS = {"matmul": "fwd", "layer": "layer_fwd"}
"""The grouped variant that does a dense variant's work for routed experts."""
ON_TOKENS = {grouped: dense for dense, grouped in ON_EXPERTS.items()}

_WIDE = Format("bf16")
_BASELINE_FORMATS = Recipe(_WIDE, _WIDE, _WIDE)
_GRADIENT_BYTES = {"fp32": 4, "bf16": 2, None: 0}


@dataclass(frozen=True)
class Variant:
    """`products` counts m x n x k multiplications. `uses` names the optional Case fields that apply."""

    products: int
    nbytes: Callable[[Case, Recipe], int]
    uses: tuple[str, ...] = ()


def _busy_experts(case: Case) -> int:
    return case.groups - case.splits.count(0) if case.splits else 1


def _weights(case: Case, formats: Recipe) -> int:
    bias = _WIDE.nbytes(1, case.n) if case.bias else 0
    return _busy_experts(case) * (formats.w.nbytes(case.n, case.k) + bias)


def _weight_gradients(case: Case) -> int:
    elements = case.n * case.k + (case.n if case.bias else 0)
    return _busy_experts(case) * elements * _GRADIENT_BYTES[case.grad_dtype]


def _fwd(case: Case, formats: Recipe) -> int:
    return formats.x.nbytes(case.m, case.k) + _weights(case, formats) + _WIDE.nbytes(case.m, case.n)


def _dgrad(case: Case, formats: Recipe) -> int:
    return (formats.dy or formats.x).nbytes(case.m, case.n) + _weights(case, formats) + _WIDE.nbytes(case.m, case.k)


def _wgrad(case: Case, formats: Recipe) -> int:
    # The sum runs over an expert's rows, so the operands are transposed and their blocks restart at each expert.
    dy = formats.dy or formats.x
    operands = sum(dy.nbytes(case.n, rows) + formats.x.nbytes(case.k, rows) for rows in case.splits if rows)
    return operands + _weight_gradients(case)


def _layer_fwd(case: Case, formats: Recipe) -> int:
    return _WIDE.nbytes(case.m, case.k + case.n) + _weights(case, formats)


def _layer_step(case: Case, formats: Recipe) -> int:
    return _layer_fwd(case, formats) + _WIDE.nbytes(case.m, case.n + case.k) + _weight_gradients(case)


def _sparse_wgrad(case: Case, formats: Recipe) -> int:
    # The gradient is stored, not added to, so an expert with no rows has its zeros written.
    return _WIDE.nbytes(case.m, case.k + case.n) + case.groups * _WIDE.nbytes(case.n, case.k)


def _sparse_product(case: Case, formats: Recipe) -> int:
    return _layer_fwd(case, _BASELINE_FORMATS)


def _route(case: Case, formats: Recipe) -> int:
    # The gather and the scatter each read and write every token, which also has an id and a weight.
    return 4 * _WIDE.nbytes(case.m, case.k) + 8 * case.m


def _quantize(case: Case, formats: Recipe) -> int:
    # The baseline is a bare cast: a byte for each code, and no scales.
    written = case.n * case.k if formats is _BASELINE_FORMATS else formats.x.nbytes(case.n, case.k)
    return _WIDE.nbytes(case.n, case.k) + written


def _quantize_dual(case: Case, formats: Recipe) -> int:
    return _quantize(case, formats) + (0 if formats is _BASELINE_FORMATS else formats.x.nbytes(case.k, case.n))


OPS: Mapping[str, Mapping[str, Variant]] = {
    "gemm": {"matmul": Variant(1, _fwd, ("bias",)), "layer": Variant(1, _layer_fwd, ("bias",))},
    "grouped": {
        "fwd": Variant(1, _fwd, ("bias",)),
        "dgrad": Variant(1, _dgrad),
        "wgrad": Variant(1, _wgrad, ("grad_dtype",)),
        "layer_fwd": Variant(1, _layer_fwd, ("bias", "microbatches")),
        "layer_step": Variant(3, _layer_step, ("bias", "grad_dtype", "microbatches")),
    },
    "block_sparse": {
        "up_fwd": Variant(1, _sparse_product),
        "up_dgrad": Variant(1, _sparse_product),
        "up_wgrad": Variant(1, _sparse_wgrad),
        "down_fwd": Variant(1, _sparse_product),
        "down_dgrad": Variant(1, _sparse_product),
        "down_wgrad": Variant(1, _sparse_wgrad),
        "route": Variant(0, _route),
    },
    "quantize": {"plain": Variant(0, _quantize), "ring": Variant(0, _quantize), "dual": Variant(0, _quantize_dual)},
}
"""An op's first variant is its default."""

WITH_EXPERTS = ("grouped", "block_sparse")
"""The ops whose m rows are shared out among experts."""


def flops(case: Case) -> int:
    """Useful operations of one call, or of one microbatch."""
    return OPS[case.op][case.variant].products * 2 * case.m * case.n * case.k


def nbytes(case: Case, baseline: bool = False) -> int:
    """Each operand, scale and result once, for the experts that got rows."""
    return OPS[case.op][case.variant].nbytes(case, _BASELINE_FORMATS if baseline else case.recipe.formats)

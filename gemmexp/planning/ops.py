"""Each op, declared once: its variants, what its sizes mean, the work that it does, and its baseline.

Nothing here loads torch. An op's inputs and exact results are in the module of `gemmexp.ops` that has its name.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import Format, Recipe
from gemmexp_kernels.moe.activation import ACTIVATIONS

_WIDE = Format("bf16")
_BASELINE_FORMATS = Recipe(_WIDE, _WIDE, _WIDE)
_GRADIENT_BYTES = {"fp32": 4, "bf16": 2, None: 0}


@dataclass(frozen=True)
class Variant:
    nbytes: Callable[[Case, Recipe], int]
    outputs: str
    """The shapes of its results, in the letters m, n, k and g for the groups."""
    flops: Callable[[Case], int] | None = lambda case: 2 * case.m * case.n * case.k
    """None if it only moves bytes."""
    uses: tuple[str, ...] = ()
    """The optional Case fields that apply."""
    layer: bool = False
    """Its time includes quantizing the activations."""
    microbatches: int | None = None
    """Where none are asked for. Only inference, with None, can quantize its weights beforehand."""
    routed_as: tuple[str, str] | None = None
    """The op and variant that do its work in a layer of routed experts."""
    gemms: tuple[str, ...] | None = None
    """The variants whose GEMMs it launches. None if it is just one GEMM itself."""


@dataclass(frozen=True)
class Op:
    variants: Mapping[str, Variant]
    """The first is the default."""
    tokens: bool = False
    """m counts a model's tokens, whatever rows a layer gets of them."""
    linear: bool = False
    """A case is the work of one linear layer, so a model's time is the sum of its layers'."""
    experts: bool = False
    """Its rows are shared out among experts."""
    quantizer: bool = False
    """It has one matrix [n, k] and no m, and its baseline is a bare cast, not the same work in 16 bits."""
    whole_layers: bool = False
    """A case is a whole layer of routed experts. Its m stays the tokens, whatever rows the experts get of them."""

    def __getitem__(self, variant: str) -> Variant:
        return self.variants[variant]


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


def up_width(case: Case) -> int:
    """The rows of an expert's first weight in the MoE op."""
    return case.n * ACTIVATIONS[case.activation or "swiglu"].halves


def _projections(case: Case) -> tuple[Case, Case]:
    return replace(case, n=up_width(case)), replace(case, n=case.k, k=case.n)


def _moe_flops(case: Case) -> int:
    return 2 * sum(case.splits) * case.k * (up_width(case) + case.n)


def _moe_fwd(case: Case, formats: Recipe) -> int:
    # A token with no local expert need not be read. Each choice has an index and a weight.
    tokens = _WIDE.nbytes(min(case.m, sum(case.splits)) + case.m, case.k) + 8 * case.m * (case.top_k or 1)
    return tokens + sum(_weights(each, formats) for each in _projections(case))


def _moe_step(case: Case, formats: Recipe) -> int:
    tokens = _WIDE.nbytes(min(case.m, sum(case.splits)) + case.m, case.k) + 4 * case.m * (case.top_k or 1)
    return _moe_fwd(case, formats) + tokens + sum(map(_weight_gradients, _projections(case)))


def _sparse_wgrad(case: Case, formats: Recipe) -> int:
    # The gradient is stored, not added to, so an expert with no rows has its zeros written.
    return _WIDE.nbytes(case.m, case.k + case.n) + case.groups * _WIDE.nbytes(case.n, case.k)


def _sparse_gemm(case: Case, formats: Recipe) -> int:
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


_GEMM = {
    "matmul": Variant(_fwd, "mn", uses=("bias",), routed_as=("grouped", "fwd")),
    "layer": Variant(
        _layer_fwd, "mn", uses=("bias",), layer=True, routed_as=("grouped", "layer_fwd"), gemms=("matmul",)
    ),
}
_GROUPED = {
    "fwd": Variant(_fwd, "mn", uses=("bias",)),
    "dgrad": Variant(_dgrad, "mk"),
    "wgrad": Variant(_wgrad, "gnk", uses=("grad_dtype",)),
    "layer_fwd": Variant(_layer_fwd, "mn", uses=("bias", "microbatches"), layer=True, gemms=("fwd",)),
    "layer_step": Variant(
        _layer_step,
        outputs="mn mk gnk",
        flops=lambda case: 6 * case.m * case.n * case.k,
        uses=("bias", "grad_dtype", "microbatches"),
        layer=True,
        microbatches=1,
        gemms=("fwd", "dgrad", "wgrad"),
    ),
}
_BLOCK_SPARSE = {
    "up_fwd": Variant(_sparse_gemm, "mn"),
    "up_dgrad": Variant(_sparse_gemm, "mk"),
    "up_wgrad": Variant(_sparse_wgrad, "gnk"),
    "down_fwd": Variant(_sparse_gemm, "mk"),
    "down_dgrad": Variant(_sparse_gemm, "mn"),
    "down_wgrad": Variant(_sparse_wgrad, "gnk"),
    "route": Variant(_route, "mk mk", flops=None, gemms=()),
}
_MOE = {
    "layer_fwd": Variant(_moe_fwd, "mk", _moe_flops, uses=("bias", "microbatches"), layer=True, gemms=()),
    "layer_step": Variant(
        _moe_step,
        outputs="mk mk gnk gnk",
        flops=lambda case: 3 * _moe_flops(case),
        uses=("bias", "grad_dtype", "microbatches"),
        layer=True,
        microbatches=1,
        gemms=(),
    ),
}
_PLAIN = Variant(_quantize, "nk", flops=None, gemms=())
_DUAL = Variant(_quantize_dual, "nk kn", flops=None, gemms=())

OPS: Mapping[str, Op] = {
    "gemm": Op(_GEMM, tokens=True, linear=True),
    "grouped": Op(_GROUPED, linear=True, experts=True),
    "block_sparse": Op(_BLOCK_SPARSE, experts=True),
    "moe": Op(_MOE, tokens=True, experts=True, whole_layers=True),
    "quantize": Op({"plain": _PLAIN, "ring": _PLAIN, "dual": _DUAL}, quantizer=True),
}
ON_TOKENS = {each.routed_as[1]: name for op in OPS.values() for name, each in op.variants.items() if each.routed_as}
"""From a variant for routed experts to the dense one whose work it does."""


def flops(case: Case) -> int:
    """Useful operations of one call, or of one microbatch."""
    count = OPS[case.op][case.variant].flops
    return count(case) if count else 0


def nbytes(case: Case, baseline: bool = False) -> int:
    """Each operand, scale and result once, for the experts that got rows."""
    return OPS[case.op][case.variant].nbytes(case, _BASELINE_FORMATS if baseline else case.recipe.formats)


def least_memory(case: Case) -> int:
    """Bytes of one provider's operands and results, and of the gate's two exact fp32 copies of each result.

    A case that needs more than the device has cannot run. Each further provider adds its own results and workspace.
    """
    return nbytes(case) + 2 * 4 * result_elements(case)


def result_elements(case: Case) -> int:
    sizes, shapes = {"m": case.m, "n": case.n, "k": case.k, "g": case.groups}, OPS[case.op][case.variant].outputs
    return sum(math.prod(sizes[letter] for letter in shape) for shape in shapes.split())


def baseline_of(case: Case) -> Case:
    if OPS[case.op].quantizer:
        return case
    wide = Format(case.out_dtype)
    return replace(case, recipe=RecipeConfig(name=case.out_dtype, x=wide, w=wide, dy=wide))

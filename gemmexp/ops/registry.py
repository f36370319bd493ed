"""Which workload poses a case, and which case is its baseline."""

from dataclasses import replace

from gemmexp.ops import block_sparse, gemm, grouped, quantize
from gemmexp.ops.workload import Workload
from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import Format

_WORKLOADS = {
    "gemm": gemm.WORKLOADS,
    "grouped": grouped.WORKLOADS,
    "block_sparse": block_sparse.WORKLOADS,
    "bmm": block_sparse.WORKLOADS,
    "quantize": quantize.WORKLOADS,
}


def workload_for(case: Case) -> type[Workload]:
    return _WORKLOADS[case.op][case.variant]


def baseline_of(case: Case) -> Case:
    if case.op == "quantize":
        return replace(case, variant="cast")
    if case.op == "block_sparse" and case.variant != "route":
        # The usual yardstick for these products is `torch.bmm`, even where PyTorch has a faster way.
        case = replace(case, op="bmm")
    wide = Format(case.out_dtype)
    return replace(case, recipe=RecipeConfig(name=case.out_dtype, x=wide, w=wide, dy=wide))

"""Which workload poses a case."""

import importlib

from gemmexp.ops.workload import Workload
from gemmexp.spec.case import Case


def workload_for(case: Case, baseline: bool = False) -> type[Workload]:
    """Each op has a module of its name here, whose `WORKLOADS` has one for each variant."""
    workload: type[Workload] = importlib.import_module(f"gemmexp.ops.{case.op}").WORKLOADS[case.variant]
    return (baseline and workload.for_baseline) or workload

"""Which of our kernels' configs a case has, and which of them a call ran."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

import gemmexp
import gemmexp_kernels
from gemmexp.ops.block_sparse import padded
from gemmexp.providers.base import Prepared, Provider
from gemmexp.providers.versions import package_hash
from gemmexp.spec.case import Case
from gemmexp_kernels import backends, folding
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.matmul import layer, plan, select
from gemmexp_kernels.matmul.describe import Described
from gemmexp_kernels.quantized import DTYPES
from gemmexp_kernels.spec import FOLDED, FOR_16_BITS, GemmSpec, Problem, Schedule, layout_for


class Configured(Provider):
    """`config` forces one config. With `all`, each gets a row: all that can run, or the `shortlist` predicted best."""

    backend: ClassVar[Backend] = "auto"
    # For a subclass whose constructor does not call ours.
    config: str | None = None
    shortlist: int | None = None

    def __init__(self, config: str | None = None, shortlist: int | None = None) -> None:
        if shortlist is not None and (not isinstance(shortlist, int) or shortlist < 1):
            raise ValueError(f"shortlist is a number of configs, 1 or more, not {shortlist!r}")
        self.config, self.shortlist = config, shortlist

    def version(self) -> str:
        return f"{gemmexp.__version__}+{package_hash(gemmexp_kernels)}"

    def why_not(self, case: Case) -> str | None:
        if self.config is None:
            return None
        if case.variant not in _GEMMS:
            return f"a config belongs to one GEMM, and the variant {case.variant} is not one"
        if self.config not in (known := [name for spec, _ in _gemms(case) for name in select.candidates(spec)]):
            return f"this case has no config {self.config!r} (`all` runs each); it has {', '.join(known)}"
        return None

    def option_values(self, option: str, case: Case, device: torch.device) -> Sequence[str] | None:
        if option != "config":
            return None
        if case.variant not in _GEMMS:
            return []
        return [
            choice.config.id
            for spec, problem in _gemms(case)
            for choice in select.ranked(spec, problem.bucket(spec.schedule), device, self.backend)[: self.shortlist]
            if spec.packed != FOLDED or choice.backend == "hopper"
        ]

    @property
    def _choice(self) -> dict[str, Any]:
        return {"backend": self.backend, "config": self.config}

    def _decodes(self, case: Case, device: torch.device) -> bool:
        return "reference" in (self.config, backends.choose(self.backend, device, case.recipe.x))

    def _prepared(self, case: Case, device: torch.device, call: Callable[..., Any]) -> Prepared:
        """The first call, which is never timed, notes the plans that it launches."""
        extra: dict[str, str] = {}

        def noting(*arguments: Any) -> Any:
            if extra:
                return call(*arguments)
            with plan.recording() as plans:
                result = call(*arguments)
            extra["config"] = ", ".join(each.id for each in plans)
            if self.config and len(plans) == 1:
                spec, problem = plans[0].spec, plans[0].problem
                extra.update(gemm_kind=spec.kind, gemm_problem=problem.bucket(spec.schedule).name)
            return result

        x, w = case.recipe.x, case.recipe.w
        emulated = self._decodes(case, device) or (x.bits < 16 and layout_for(x, w) == FOR_16_BITS)
        return Prepared(noting, emulated=emulated, extra=extra)


def can_fold(case: Case) -> bool:
    """Only a GEMM alone does. A layer's row is the time of a converted model's, whose modules round no weight twice."""
    return case.variant in ("matmul", "fwd") and folding.why_not_folded(case.recipe.x, case.recipe.w) is None


def _gemms(case: Case) -> list[Described]:
    spec, problem = _GEMMS[case.variant](case)
    return [(spec, problem)] + can_fold(case) * [(replace(spec, b=folding.FORMAT, packed=FOLDED), problem)]


def _forward(case: Case) -> Described:
    sizes = case.m, case.n, case.k, case.groups or None
    return layer.forward(case.recipe.formats, *sizes, DTYPES[case.out_dtype], case.bias)


def _dgrad(case: Case) -> Described:
    return layer.dgrad(case.recipe.formats, case.m, case.n, case.k, case.groups, DTYPES[case.out_dtype])


def _wgrad(case: Case) -> Described:
    return layer.wgrad(case.recipe.formats, case.m, case.n, case.k, case.groups, DTYPES[case.grad_dtype or "fp32"])


def _sparse(schedule: Schedule, sparse_transposed: bool = False) -> Callable[[Case], Described]:
    def described(case: Case) -> Described:
        rows, columns, format = sum(padded(case.splits)), case.groups * case.n, case.recipe.x
        sizes = (rows, columns, case.k) if schedule == "sdd" else (rows, case.k, columns)
        problem = Problem(*(sizes[::-1] if sparse_transposed else sizes), blocks=rows * case.n // BLOCK**2)
        layout: dict[str, Any] = {"a_transposed": sparse_transposed, "b_transposed": schedule == "dsd"}
        return GemmSpec(schedule, format, format, case.out_dtype, **layout), problem

    return described


_GEMMS: dict[str, Callable[[Case], Described]] = {
    **dict.fromkeys(("matmul", "layer", "fwd"), _forward),
    "dgrad": _dgrad,
    "wgrad": _wgrad,
    **dict.fromkeys(("up_fwd", "down_dgrad"), _sparse("sdd")),
    **dict.fromkeys(("down_fwd", "up_dgrad"), _sparse("dsd")),
    **dict.fromkeys(("up_wgrad", "down_wgrad"), _sparse("dsd", sparse_transposed=True)),
}
"""The variants that launch a single GEMM."""

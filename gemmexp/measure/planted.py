"""Providers that are wrong on purpose, in the ways that real kernels are. The gate must catch each one."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.providers.base import Prepared, Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, quantize

FAULTS = {
    "doubled": "doubled output",
    "unwritten_row": "an unwritten row",
    "one_element": "one zeroed element",
    "one_row": "one row that is 10% off",
    "flaky": "zeros from every tenth call",
    "shifted_scales": "scales shifted by one block",
    "early_work": "work done while preparing",
    "cached": "a cached result",
    "in_reload": "work done in reload",
    "in_unpack": "work done in unpack",
    "no_work": "a call that stops launching",
    "modified_inputs": "modified inputs",
}
_GOOD_CALLS = 3
"""A fault that comes and goes waits this long, so that it is the timed calls that have it."""


class Planted(Provider):
    """Decodes and multiplies, with one of `FAULTS` or with none."""

    def __init__(self, fault: str | None = None) -> None:
        self.fault = fault

    def gemm_matmul(self, case: Case, inputs: MatmulInputs) -> Callable[[], torch.Tensor] | Prepared:
        x, w, calls = inputs.x, inputs.w.dequantize(), itertools.count()
        assert x.scales is not None
        scales, early = x.scales, x.dequantize()
        rows = case.m - (self.fault == "unwritten_row")
        out = torch.zeros(case.m, case.n, dtype=inputs.out_dtype, device=x.device)

        def call() -> torch.Tensor:
            number = next(calls)
            if self.fault == "no_work" and number > _GOOD_CALLS:
                return out
            read: Quantized = replace(x, scales=scales.roll(1, 1)) if self.fault == "shifted_scales" else x
            y = (early if self.fault == "early_work" else read.dequantize()) @ w.T
            out[:rows] = self._damaged(y, number)[:rows]
            if self.fault == "modified_inputs":
                scales[0, 0] *= 1.001
            return out

        match self.fault:
            case "cached":
                return _until_changed(x.codes, call)
            case "in_reload":
                return Prepared(out.clone, reload=call)
            case "in_unpack":
                return Prepared(lambda: None, unpack=lambda _: call())
        return call

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> Callable[[], torch.Tensor]:
        x, w = inputs.x, inputs.w.dequantize()

        def decoded() -> torch.Tensor:
            return quantize(x, inputs.recipe.x, backend="reference").dequantize()

        read = _until_changed(x, decoded) if self.fault == "cached" else decoded
        return lambda: (read() @ w.T).to(x.dtype)

    def _damaged(self, y: torch.Tensor, number: int) -> torch.Tensor:
        match self.fault:
            case "doubled":
                y *= 2
            case "one_element":
                y[-1].scatter_(0, y[-1].abs().argsort()[y.shape[1] // 2, None], 0)
            case "one_row":
                y[-1] *= 1.1
            case "flaky" if number % 10 == _GOOD_CALLS + 1:
                y.zero_()
        return y


def _until_changed(x: torch.Tensor, work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    kept: Callable[[Any], torch.Tensor] = functools.lru_cache(1)(lambda version: work().clone())
    return lambda: kept(x._version).clone()

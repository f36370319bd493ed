"""Providers that are wrong on purpose, in the ways that real kernels are. The gate must catch each one."""

from collections.abc import Callable
from dataclasses import replace

import torch

from gemmexp.ops.gemm import MatmulInputs
from gemmexp.providers.base import Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized

FAULTS = {
    "doubled": "doubled output",
    "unwritten_row": "an unwritten row",
    "shifted_scales": "scales shifted by one block",
    "early_work": "work done while preparing",
    "modified_inputs": "modified inputs",
}


class Planted(Provider):
    """Decodes and multiplies, with one of `FAULTS` or with none."""

    def __init__(self, fault: str | None = None) -> None:
        self.fault = fault

    def gemm_matmul(self, case: Case, inputs: MatmulInputs) -> Callable[[], torch.Tensor]:
        x, w = inputs.x, inputs.w.dequantize()
        assert x.scales is not None
        scales, early = x.scales, x.dequantize()
        rows = case.m - (self.fault == "unwritten_row")
        out = torch.zeros(case.m, case.n, dtype=inputs.out_dtype, device=x.device)

        def call() -> torch.Tensor:
            read: Quantized = replace(x, scales=scales.roll(1, 1)) if self.fault == "shifted_scales" else x
            y = (early if self.fault == "early_work" else read.dequantize()) @ w.T
            out[:rows] = y[:rows] * (2 if self.fault == "doubled" else 1)
            if self.fault == "modified_inputs":
                scales[0, 0] *= 1.001
            return out

        return call

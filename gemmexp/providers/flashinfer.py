"""FlashInfer's block-scaled FP8 GEMM on Hopper, which swaps its operands under 32 rows, and its kernel for decode."""

import functools
import importlib
import inspect
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.dense_peer import DensePeer, PeerGemm, biased
from gemmexp.providers.requirements import Peer, why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import allocate

_MOST_DECODE_ROWS = 24


class FlashInfer(Peer, DensePeer):
    module, cure = "flashinfer", "FlashInfer: pip install flashinfer-python"

    def missing_library(self, case: Case) -> str | None:
        return self._unless_it_loads(_gemm)

    def why_not(self, case: Case) -> str | None:
        x, w = case.recipe.x, case.recipe.w
        if x.scheme != "block" or (x.element, w.element, case.out_dtype) != ("e4m3", "e4m3", "bf16"):
            return f"FlashInfer's GEMM for Hopper multiplies e4m3 in blocks of {BLOCK} into bf16"
        return why_not_multiples(case, "FlashInfer", 64, BLOCK)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        # It ignores the strides of x's scales, and reads them as `allocate` lays them out.
        gemm, staging = _gemm(), allocate((case.m, case.k), case.recipe.x, w.device)
        return {"deepgemm": PeerGemm(lambda x: _multiply(gemm, x.codes, x.scales, w, bias), staging)}

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> dict[str, Prepared]:
        ways, gemm = super().gemm_layer(case, inputs), _gemm()
        if case.recipe.x.scale != "fp32":
            return ways
        forms = {"own_quantizer": gemm}
        if "backend" in inspect.signature(gemm).parameters:
            forms = {"own_quantizer": functools.partial(gemm, backend="deepgemm")}
            if case.m <= _MOST_DECODE_ROWS:
                forms["decode"] = functools.partial(gemm, backend="specialized")
        for name, form in forms.items():
            call = functools.partial(_multiply, form, inputs.x, None, inputs.w, inputs.bias)
            ways[name] = Prepared(call, own_quantizer=True)
        return ways


def _gemm() -> Any:
    return importlib.import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90


def _multiply(
    gemm: Any, x: torch.Tensor, scales: torch.Tensor | None, w: Quantized, bias: torch.Tensor | None
) -> torch.Tensor:
    """With no `scales`, x is in bf16 and FlashInfer quantizes it."""
    return biased(gemm(x, w.codes, scales, w.scales), bias)

"""The CUTLASS GEMMs of SGLang's kernel library, on Hopper."""

import importlib

import torch

from gemmexp.providers.cutlass import cutlass_gemms
from gemmexp.providers.dense_peer import DensePeer, PeerGemm
from gemmexp.providers.requirements import Peer, why_not_alike, why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK

_FUNCTIONS = {"block": "fp8_blockwise_scaled_mm", "row": "fp8_scaled_mm", "integer": "int8_scaled_mm"}


class SglKernel(Peer, DensePeer):
    module, cure = "sgl_kernel", "sgl_kernel: pip install sglang-kernel==0.4.4, which is built for torch 2.11"

    def missing_library(self, case: Case) -> str | None:
        name = _FUNCTIONS.get(case.recipe.x.scheme)
        return self._unless_it_loads(lambda: getattr(importlib.import_module(self.module), name or "__version__"))

    def why_not(self, case: Case) -> str | None:
        if reason := why_not_alike(case, "sgl_kernel"):
            return reason
        x, w = case.recipe.x, case.recipe.w
        if x.element != w.element or x.element not in ("e4m3", "int8") or x.scheme not in _FUNCTIONS:
            return "sgl_kernel multiplies e4m3 scaled by rows or by blocks of 128, or int8 by int8"
        if x.scheme == "row" and not case.recipe.fast_accumulation:
            return "sgl_kernel keeps the whole FP8 sum in the tensor cores, so it needs recipe.fast_accumulation=true"
        return why_not_multiples(case, "sgl_kernel", *((BLOCK, BLOCK) if x.scheme == "block" else (8, 16)))

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        scaled_mm = getattr(importlib.import_module("sgl_kernel"), _FUNCTIONS[w.format.scheme])
        return cutlass_gemms(scaled_mm, case, w, bias, out_dtype)

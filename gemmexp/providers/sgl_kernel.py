"""The CUTLASS products of SGLang's kernel library, on Hopper."""

import importlib

import torch

from gemmexp.providers.cutlass import cutlass_products
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp.providers.requirements import needs, why_not_alike
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, backends
from gemmexp_kernels.formats import BLOCK

_FUNCTIONS = {"block": "fp8_blockwise_scaled_mm", "row": "fp8_scaled_mm", "integer": "int8_scaled_mm"}


class SglKernel(DensePeer):
    def version(self) -> str | None:
        return importlib.import_module("sgl_kernel").__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = [] if backends.capability(device) == (9, 0) else ["a GPU of compute capability 9.0"]
        try:
            library = importlib.import_module("sgl_kernel")
        except ImportError as error:
            missing.append(f"sgl_kernel: pip install sglang-kernel==0.4.4, which is built for torch 2.11 ({error})")
        else:
            if (name := _FUNCTIONS.get(case.recipe.x.scheme)) and not hasattr(library, name):
                missing.append(f"a version of sgl_kernel that has {name}: docs/peers.md lists them")
        return needs(missing)

    def why_not(self, case: Case) -> str | None:
        if reason := why_not_alike(case, "sgl_kernel"):
            return reason
        x, w = case.recipe.x, case.recipe.w
        if x.element != w.element or x.element not in ("e4m3", "int8") or x.scheme not in _FUNCTIONS:
            return "sgl_kernel multiplies e4m3 scaled by rows or by blocks of 128, or int8 by int8"
        if x.scheme == "row" and not case.recipe.fast_accumulation:
            return "sgl_kernel keeps the whole FP8 sum in the tensor cores, so it needs recipe.fast_accumulation=true"
        n, k = (BLOCK, BLOCK) if x.scheme == "block" else (8, 16)
        return f"sgl_kernel needs N to be a multiple of {n}, and K of {k}" if case.n % n or case.k % k else None

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        scaled_mm = getattr(importlib.import_module("sgl_kernel"), _FUNCTIONS[w.format.scheme])
        return cutlass_products(scaled_mm, case, w, bias, out_dtype)

"""torchao's CUTLASS GEMMs with int4 weights, which it had until version 0.15."""

import importlib
from typing import Any

import torch

from gemmexp.providers.dense_peer import DensePeer, PeerGemm
from gemmexp.providers.requirements import Peer, why_not_alike, why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, backends

_FUNCTIONS = {"int8": "rowwise_scaled_linear_cutlass_s8s4", "int4": "rowwise_scaled_linear_cutlass_s4s4"}
_INSTALL = "pip install --no-build-isolation git+https://github.com/pytorch/ao@v0.15.0"


class Torchao(Peer, DensePeer):
    module, cure = "torchao", f"torchao 0.15, compiled for this torch: {_INSTALL}"

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        return None if (backends.capability(device) or (0, 0))[0] == 8 else "a GPU of compute capability 8.x"

    def missing_library(self, case: Case) -> str | None:
        return None if _has_kernels() else self.cure

    def why_not(self, case: Case) -> str | None:
        if reason := why_not_alike(case, "torchao"):
            return reason
        if case.recipe.w.element != "int4":
            return "torchao's row-scaled GEMMs are for int4 weights"
        return why_not_multiples(case, "torchao", 8, 32)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        assert w.scales is not None
        linear = getattr(importlib.import_module("torchao.ops"), _FUNCTIONS[case.recipe.x.element])
        codes, scales = w.codes.contiguous().view(torch.int8), w.scales.contiguous().view(-1)
        bias = None if bias is None else bias.to(out_dtype)

        def multiply(x: Any) -> torch.Tensor:
            return linear(x.codes.view(torch.int8), x.scales.view(-1), codes, scales, bias, out_dtype)

        return {"cutlass": PeerGemm(multiply)}


def _has_kernels() -> bool:
    """Under a torch that it was not built for, torchao declares its operators but does not load their kernels."""
    try:
        ops = importlib.import_module("torchao.ops")
    except ImportError:
        return False
    name = _FUNCTIONS["int8"]
    return hasattr(ops, name) and torch._C._dispatch_has_kernel_for_dispatch_key(f"torchao::{name}", "CUDA")

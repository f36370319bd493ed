"""vLLM's CUTLASS GEMMs on Hopper, its weight-only ones, and its MoE layer."""

import importlib
from collections.abc import Callable

import torch
from torch.torch_version import TorchVersion

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.planning.ops import OPS
from gemmexp.providers.cutlass import cutlass_gemms
from gemmexp.providers.dense_peer import DensePeer, PeerGemm
from gemmexp.providers.peer_moe import why_not_served
from gemmexp.providers.requirements import Peer, why_not_multiples
from gemmexp.providers.vllm_moe import triton_experts
from gemmexp.providers.vllm_weight_only import weight_only_gemms, why_not_weight_only
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK, is_mixed


class Vllm(Peer, DensePeer):
    module, cure = "vllm", "vLLM: pip install vllm, which brings its own version of torch"

    def missing_library(self, case: Case) -> str | None:
        return self._unless_it_loads(lambda: importlib.import_module("vllm._custom_ops"))

    def why_not(self, case: Case) -> str | None:
        if OPS[case.op].whole_layers:
            return why_not_served(case, "vLLM")
        x, w = case.recipe.x, case.recipe.w
        if is_mixed(x, w):
            return why_not_weight_only(case)
        if x.element != w.element or x.element not in ("e4m3", "int8") or x.scheme == "mx":
            return "vLLM's cutlass_scaled_mm multiplies e4m3 by e4m3 or int8 by int8, with fp32 scales"
        if x.scheme in ("tensor", "row") and not case.recipe.fast_accumulation:
            return "vLLM keeps the whole FP8 sum in the tensor cores, so it needs recipe.fast_accumulation=true"
        return why_not_multiples(case, "vLLM's CUTLASS GEMM", 16, BLOCK if x.scheme == "block" else 16)

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], torch.Tensor]:
        return triton_experts(case, inputs)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        if is_mixed(case.recipe.x, case.recipe.w):
            return weight_only_gemms(case, w, bias, out_dtype)
        scaled_mm = importlib.import_module("vllm._custom_ops").cutlass_scaled_mm
        takes_any_rows = TorchVersion(self.version() or "") >= "0.35"
        return cutlass_gemms(scaled_mm, case, w, bias, out_dtype, unpadded_too=takes_any_rows)

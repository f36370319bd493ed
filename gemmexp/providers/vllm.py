"""vLLM's CUTLASS GEMMs on Hopper, its weight-only ones, and its MoE layer."""

import importlib
from collections.abc import Callable

import torch
from torch.torch_version import TorchVersion

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.planning.ops import OPS
from gemmexp.providers.cutlass import cutlass_products
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp.providers.peer_moe import why_not_served
from gemmexp.providers.requirements import needs
from gemmexp.providers.vllm_moe import triton_experts
from gemmexp.providers.vllm_weight_only import weight_only_products, why_not_weight_only
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, backends
from gemmexp_kernels.formats import BLOCK, is_mixed


class Vllm(DensePeer):
    def version(self) -> str:
        return importlib.import_module("vllm").__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = [] if backends.capability(device) == (9, 0) else ["a GPU of compute capability 9.0"]
        try:
            importlib.import_module("vllm._custom_ops")
        except ImportError as error:
            missing.append(f"vLLM: pip install vllm, which brings its own version of torch ({error})")
        return needs(missing)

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
        multiple = BLOCK if x.scheme == "block" else 16
        if case.n % 16 or case.k % multiple:
            return f"vLLM's CUTLASS kernels need N to be a multiple of 16, and K of {multiple}"
        return None

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], torch.Tensor]:
        return triton_experts(case, inputs)

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        if is_mixed(case.recipe.x, case.recipe.w):
            return weight_only_products(case, w, bias, out_dtype)
        scaled_mm = importlib.import_module("vllm._custom_ops").cutlass_scaled_mm
        takes_any_rows = TorchVersion(self.version()) >= "0.35"
        return cutlass_products(scaled_mm, case, w, bias, out_dtype, unpadded_too=takes_any_rows)

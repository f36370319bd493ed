"""SGLang's block-scaled FP8 GEMM and its MoE layer, both in Triton, with the tuning tables that it ships."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.planning.ops import OPS
from gemmexp.providers import sglang_moe
from gemmexp.providers.dense_peer import DensePeer, PeerGemm, biased
from gemmexp.providers.peer_moe import why_not_served
from gemmexp.providers.requirements import Peer, lacks_gpu
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK

_MODULE, _OLD_MODULE = "sglang.kernels.ops.gemm.fp8_kernel", "sglang.srt.layers.quantization.fp8_kernel"


class SglangTriton(Peer, DensePeer):
    module, cure = "sglang", "SGLang: pip install sglang, which brings its own version of torch"

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        return lacks_gpu(device, (8, 9))

    def missing_library(self, case: Case) -> str | None:
        whole = OPS[case.op].whole_layers
        return self._unless_it_loads(lambda: importlib.import_module(sglang_moe.MODULE) if whole else _matmul())

    def why_not(self, case: Case) -> str | None:
        if OPS[case.op].whole_layers:
            return why_not_served(case, "SGLang")
        x, w = case.recipe.x, case.recipe.w
        if x.scheme != "block" or x.element != "e4m3" or w.element != "e4m3":
            return f"SGLang's Triton GEMM is for e4m3 in blocks of {BLOCK}"
        return None

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], torch.Tensor]]:
        return sglang_moe.fused_experts(case, inputs)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        matmul, codes = _matmul(), w.codes.contiguous()

        def multiply(x: Quantized) -> torch.Tensor:
            return biased(matmul(x.codes, codes, x.scales, w.scales, [BLOCK, BLOCK], output_dtype=out_dtype), bias)

        return {"triton": PeerGemm(multiply)}


def _matmul() -> Any:
    try:
        module = importlib.import_module(_MODULE)
    except ModuleNotFoundError as error:
        if not f"{_MODULE}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks one of its own dependencies.
        module = importlib.import_module(_OLD_MODULE)
    return module.w8a8_block_fp8_matmul_triton

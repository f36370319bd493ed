"""SGLang's Triton MoE layer, through its own `fused_experts_impl`, which picks the tiles from its tables."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.peer_moe import drops_choices, with_weights
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK

MODULE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"


def fused_experts(case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], Tensor]]:
    experts = importlib.import_module(MODULE).fused_experts_impl
    _stand_in_for_the_server()

    def layer(weights: dict[str, Any]) -> Tensor:
        routing = {"topk_weights": inputs.top_k_weights, "topk_ids": inputs.top_k_index}
        return experts(inputs.x, **weights, **routing, filter_expert=drops_choices(case))

    ways = {"triton": with_weights(inputs, _plain, layer)}
    if inputs.w_up.dtype == torch.bfloat16 and case.recipe.w.bits == 16:
        ways["fused_swiglu"] = with_weights(inputs, _interleaved, layer)
    return ways


def _plain(up: Quantized, down: Quantized) -> dict[str, Any]:
    weights: dict[str, Any] = {"w1": up.codes, "w2": down.codes}
    if up.scales is not None:
        weights |= {"use_fp8_w8a8": True, "block_shape": [BLOCK, BLOCK], "w1_scale": up.scales, "w2_scale": down.scales}
    return weights


def _interleaved(up: Quantized, down: Quantized) -> dict[str, Any]:
    """Gate and up rows alternate, so that the first GEMM's epilogue holds both."""
    w1 = torch.stack(up.codes.chunk(2, 1), 2).flatten(1, 2)
    return {"w1": w1, "w2": down.codes, "fuse_swiglu_interleaved": True}


def _stand_in_for_the_server() -> None:
    """The layer reads a server's settings, and its process group. It gets the defaults, and none."""
    runtime = importlib.import_module("sglang.srt.runtime_context")
    if not runtime.get_context().is_config_namespace_published("exec"):
        runtime.get_context().override_server_args().install()
        runtime.get_parallel().override_permanently(tp_group=None)

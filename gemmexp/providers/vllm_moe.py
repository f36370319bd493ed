"""vLLM's Triton MoE layer, with the kernels that its `TritonExperts` launches, and their tuning tables.

That class needs a server's config, and the function `fused_experts` lacks its fused SwiGLU and quantization.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.providers.peer_moe import drops_choices, with_weights
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized
from gemmexp_kernels.formats import BLOCK

_FP8 = torch.float8_e4m3fn


def triton_experts(case: Case, inputs: LayerFwdInputs) -> Callable[[bool], Tensor]:
    import triton.language as tl

    ops = importlib.import_module("vllm._custom_ops")
    kernels = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    x, (m, top_k), is_fp8 = inputs.x, inputs.top_k_index.shape, case.recipe.w.bits == 8
    block, table = ([BLOCK, BLOCK], "fp8_w8a8") if is_fp8 else (None, None)
    config = kernels.try_get_optimal_moe_config(inputs.w_up.shape, inputs.w_down.shape, top_k, table, m, block)
    options = {"config": config, "compute_type": tl.float16 if x.dtype == torch.float16 else tl.bfloat16}
    options |= {"use_fp8_w8a8": is_fp8, "block_shape": block}
    options |= dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False)
    # vLLM takes global ids, and a map to the local ones. One more expert stands for those of all other ranks.
    drops = drops_choices(case)
    local = torch.tensor([*range(case.groups), -1], dtype=torch.int32, device=x.device) if drops else None

    def layer(weights: tuple[Quantized, Quantized]) -> Tensor:
        (up, down), rows, scales = weights, x, None
        if is_fp8:
            rows, scales = torch.empty_like(x, dtype=_FP8), x.new_empty(m, case.k // BLOCK, dtype=torch.float32)
            torch.ops._C.per_token_group_fp8_quant(x, rows, scales, BLOCK, 1e-10, -448.0, 448.0, False, False, False)
        ids = inputs.top_k_index % (case.groups + 1) if drops else inputs.top_k_index
        tiles = kernels._prepare_expert_assignment(ids, config, m, top_k, case.groups + drops, local, block_shape=block)

        def multiply(a: Tensor, a_scales: Tensor | None, w: Quantized, weighted: bool) -> Tensor:
            out, router = x.new_empty(m, top_k, w.shape[1]), inputs.top_k_weights if weighted else None
            tensors = a, w.codes, out, a_scales, w.scales, router, *tiles
            kernels.invoke_fused_moe_triton_kernel(*tensors, weighted, 1 if weighted else top_k, **options)
            return out

        pre = multiply(rows, scales, up, False).flatten(0, 1)
        if is_fp8:
            a, scales = ops.silu_and_mul_per_block_quant(pre, BLOCK, _FP8)
        else:
            torch.ops._C.silu_and_mul(a := x.new_empty(m * top_k, case.n), pre)
        ops.moe_sum(multiply(a, scales, down, True), y := torch.empty_like(x))
        return y

    return with_weights(inputs, lambda up, down: (up, down), layer)

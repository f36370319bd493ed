"""SGLang 1.0.1's Triton MoE layer, and the server's settings that it reads."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from gemmexp.providers.sglang_moe import MODULE
from gemmexp_kernels import Format, quantize
from tests.providers.stand_ins.operands import E4M3, blocks, dense, install_module


def install(monkeypatch):
    server = {}

    def fused_experts_impl(
        hidden_states,
        w1,
        w2,
        topk_weights,
        topk_ids,
        *,
        filter_expert,
        use_fp8_w8a8=False,
        w1_scale=None,
        w2_scale=None,
        block_shape=None,
        fuse_swiglu_interleaved=False,
    ):
        x, y = hidden_states, torch.zeros(hidden_states.shape)
        assert server == {"exec": True, "tp_group": None} and filter_expert == bool((topk_ids < 0).any())
        assert block_shape == ([128, 128] if use_fp8_w8a8 else None)
        assert not fuse_swiglu_interleaved or w1.dtype == torch.bfloat16

        def multiply(rows, w, scales, expert):
            dense(w, E4M3 if use_fp8_w8a8 else x.dtype, *w.shape)
            if not use_fp8_w8a8:
                return rows.float() @ w[expert].float().T
            return quantize(rows, Format("e4m3", (1, 128))).dequantize() @ blocks(w[expert], scales[expert], 128).T

        for expert in topk_ids[topk_ids >= 0].unique():
            tokens, choices = (topk_ids == expert).nonzero().T
            pre = multiply(x[tokens], w1, w1_scale, expert).to(x.dtype).float()
            gate, up = (pre[:, ::2], pre[:, 1::2]) if fuse_swiglu_interleaved else pre.chunk(2, 1)
            out = multiply((F.silu(gate) * up).to(x.dtype), w2, w2_scale, expert)
            y.index_add_(0, tokens, out * topk_weights[tokens, choices, None])
        return y.to(x.dtype)

    defaults = SimpleNamespace(install=lambda: server.update(exec=True))
    context = SimpleNamespace(is_config_namespace_published=server.get, override_server_args=lambda: defaults)
    parallel = SimpleNamespace(override_permanently=server.update)
    install_module(monkeypatch, MODULE, fused_experts_impl=fused_experts_impl)
    install_module(
        monkeypatch, "sglang.srt.runtime_context", get_context=lambda: context, get_parallel=lambda: parallel
    )

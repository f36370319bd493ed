"""Which modules serving engines fuse into one GEMM, what that layer is called, and how they shard it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

SPLITS: Mapping[str, Literal["n", "k"] | None] = {
    **{"qkv": "n", "qkv_a": None, "q_b": "n", "q": "n", "kv_a": None, "kv_b": "n", "attn_gate": "n"},
    **{"o": "k", "o_a": "n", "o_b": "k", "cross_q": "n", "cross_kv": "n", "cross_o": "k"},
    **dict.fromkeys(("compressor_kv_gate", "indexer_q_b", "indexer_k_weights", "indexer_kv_gate", "indexer_weights")),
    **{"linear_attn_qkv": "n", "linear_attn_qkvz": "n", "linear_attn_ba": "n", "linear_attn_gate": "n"},
    **{"linear_attn_gate_a": None, "linear_attn_forget_a": None, "linear_attn_forget": "n", "linear_attn_out": "k"},
    **{"mamba_in": "n", "mamba_x": "k", "mamba_dt": "n", "mamba_out": "k", "conv_in": "n", "conv_out": "k"},
    **{"gate_up": "n", "up": "n", "down": "k", "router": None},
    **{"experts_gate_up": "n", "experts_up": "n", "experts_down": "k"},
    **{"shared_gate_up": "n", "shared_up": "n", "shared_down": "k", "shared_expert_gate": None},
    **{"hyper_connection": None, "lm_head": "n"},
}
"""The axis that tensor parallelism divides, for each layer in the order of a catalog."""

RESPELLINGS = (
    (r"(_proj|router|gate)\.(linear|layer|gate|proj|classifier|wg)$", r"\1"),
    (r"\.(forget_gate|qkv_proj)\.", "."),
    (r"(attention)\.(self|attention)\.", r"\1."),
    (r"(attention)\.output\.dense$", r"\1.o_proj"),
    (r"\.intermediate\.dense$", ".mlp.up_proj"),
    (r"\.output\.dense$", ".mlp.down_proj"),
    (r"\.ffn\.0$", ".ffn.up_proj"),
    (r"\.ffn\.2$", ".ffn.down_proj"),
)
"""Applied to a module's path, these put the weights that belong together under one parent."""


@dataclass(frozen=True)
class Rule:
    """For a module whose "PATH CLASS CHILD CHILD ..." has `sign`: the children that make up each layer."""

    sign: str
    layers: Mapping[str, str]

    def layer_of(self, child: str) -> str | None:
        return next((layer for layer, children in self.layers.items() if re.fullmatch(children, child)), None)


Q = r"q|q_proj|q_gate_proj|query|query_proj|q_lin|Wq|project_q|q_attn"
K = r"k|k_proj|key|key_proj|k_lin|Wk|project_k"
V = r"v|v_proj(_current|_delayed)?|value|value_proj|v_lin|Wv|project_v"
_QKV = r"qkv|qkv_proj|query_key_value|c_attn|Wqkv|in_proj_weight"
_O = r"o|o_proj|out_proj|dense|c_proj|Wo|out_lin|attention_out"
_GATE = r"gate_proj|g_proj|output_gate"
_UP = r"(gate|up|gate_up)_proj|[wv]1|w3|fc1|fc_in|c_fc|dense_h_to_4h|input_linear|Wi|wi(_[01])?|lin1|proj_up(_gate)?"
_DOWN = r"down_proj|w2|fc2|fc_out|c_proj|dense_4h_to_h|output_linear|[Ww]o|lin2|proj_down"
_ROUTER = {"router": "router|gate", "shared_expert_gate": "shared_expert_gate"}
_LOW_RANK_O = {"o_a": "o_a_proj", "o_b": "o_b_proj"}
_LATENT = {"q_b": "q_b_proj|q_gate_proj", "kv_b": "kv_b_proj", "attn_gate": _GATE, "o": _O}

RULES = (
    Rule(r"HyperConnection |HyperHead ", {"hyper_connection": "fn|hc_fn"}),
    Rule(r"^\S*(norm\.|\.gate[ .]|_gate |router|adapter|attention\.experts)|Rwkv|xLSTMLayer", {}),
    Rule(r"indexer\.scorer ", {"indexer_weights": "weights_proj"}),
    Rule(
        r"^\S*indexer ",
        {"indexer_q_b": "wq_b|q_b_proj", "indexer_k_weights": "wk|weights_proj", "indexer_kv_gate": "(kv|gate)_proj"},
    ),
    Rule(r"^\S*compressor ", {"compressor_kv_gate": "(kv|gate)_proj"}),
    Rule(r" q_a_proj ", {"qkv_a": "q_a_proj|kv_a_proj_with_mqa|kv_proj", **_LOW_RANK_O, **_LATENT}),
    Rule(r" kv_a_proj_with_mqa ", {"q": Q, "kv_a": "kv_a_proj_with_mqa"} | _LATENT),
    Rule(
        r"linear_attn |Delta|LinearAttention |LightningAttention ",
        {
            "linear_attn_qkv": f"{Q}|{K}|{V}|{_QKV}|in_proj_(qkvz|qkv|z)",
            "linear_attn_ba": "in_proj_(ba|b|a)|[ab]_proj",
            "linear_attn_gate_a": "g_a_proj",
            "linear_attn_gate": f"{_GATE}|g_b_proj",
            "linear_attn_forget_a": "f_a_proj",
            "linear_attn_forget": "f_(b_)?proj",
            "linear_attn_out": _O,
        },
    ),
    Rule(r"^\S*conv ", {"conv_in": "in_proj", "conv_out": "out_proj"}),
    Rule(
        r" in_proj ",
        {"mamba_in": "in_proj", "mamba_x": "x_proj.*", "mamba_dt": "dt_proj.*", "mamba_out": "out_proj"},
    ),
    Rule(r"^\S*(cross_?att|encoder_attn|EncDec)", {"cross_q": Q, "cross_kv": f"{K}|{V}|c_attn", "cross_o": _O}),
    Rule(f" ({Q}|{_QKV}) ", {"qkv": f"{Q}|{K}|{V}|{_QKV}", "attn_gate": _GATE, "o": _O}),
    Rule(r"^\S*shared_(expert|mlp)", {"shared_up": _UP, "shared_down": _DOWN}),
    Rule(f" ({_DOWN}) ", {"up": _UP, "down": _DOWN} | _ROUTER),
    Rule(r"", _ROUTER),
)
"""The first that fits decides. A child that it does not name is a layer of its own, sharded by the model's plan."""

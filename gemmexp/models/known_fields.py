"""What the reader of fields understands. It refuses a model of another design, and warns of what it cannot judge."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gemmexp.models.hf_fields import EXPERT_COUNTS, Fields
from gemmexp.spec.errors import fold

_FAMILIES = re.compile(
    r"(llama4?|mi[sx]tral|phi3|qwen[23](_moe)?|gemma[23]?|gpt_oss|deepseek_v(2|3|32)|kimi_k2|glm4(_moe)?|glm_moe_dsa"
    r"|minimax_m2|olmo[23]?|granite(moe)?|cohere2?|smollm3)(_text)?|"
)
"""The tests hold these against transformers' code. In another family, a layer may leave no trace in the config."""
# Files of these families leave out the fields that equal the defaults of transformers' class.
_DEFAULTS = {"gemma3": {"vocab_size": 262208, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}}
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu")
_ATTENTION_LAYERS = (
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("deepseek_sparse_attention", "indexed_attention"),
)
_READ = {
    *EXPERT_COUNTS,
    *("hidden_size", "num_hidden_layers", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("n_shared_experts", "num_shared_experts", "num_experts_per_tok", "moe_layer_freq", "moe_layers"),
    *("interleave_moe_layer_step", "first_k_dense_replace", "decoder_sparse_step", "mlp_only_layers"),
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"),
    *("index_n_heads", "index_head_dim", "indexer_types", "layer_types", "mlp_layer_types", "attn_type_list"),
}
_OTHER_LAYERS = re.compile(
    r"^(mamba|ssm|linear|hybrid|altup)_|^(state_size|block_configs|is_encoder_decoder|ffn_config)$"
    r"|cross_attention|attn_layer|output_gate|kv_shared_layers|per_layer_input|(heads|size|dim)_per_layer|lora_rank"
    r"|(intermediate|latent|ffn|expert)\w*_size|shared_expert|(moe|expert|dense)_layer|num_\w*experts$|expert_num"
)
"""A field that is set and has such a name changes the linear layers."""
_HARMLESS = re.compile(
    r"^_|token_(ids?|index)$|_tokens$|rope|rotary|position|context_length|seq_len|window|dropout|pdrop|bias$|_eps"
    r"|(^|_)(qk_?|layer_?)?norm|scal(e|ing|ar)|softcap|loss|dtype|cache|mtp|nextn|label|beam|ngram|_length$|penalty"
    r"|chunk_size|temperature|topk|^(output|return|tie|num_return|quantization|compression)_|_(version|class|func)$"
    r"|_(act|activation|multiplier|limit)$|^(model_type|architectures|auto_map|is_decoder|top_[kp]|typical_p)$"
    r"|^(pretraining_tp|ep_size|n_group|seq_aux|experts_per_token|do_sample|use_bfloat16|activation_function)$"
)
"""Positions, norms, routing, generation, storage, and the layers of multi-token prediction, which are left out."""
_MOST_NAMED = 8


def with_defaults(fields: Fields) -> Fields:
    return replace(fields, values=_DEFAULTS.get(fields.family.removesuffix("_text"), {}) | fields.values)


def check_architecture(fields: Fields) -> None:
    """Every block must be attention followed by a gated MLP or by gated experts."""
    for name, value in fields.values.items():
        if value and name not in _READ and _OTHER_LAYERS.search(name):
            raise fields.refusal(f"the field {name[:80]!r} describes layers of a kind that is not known")
    for kind in fields.listed("layer_types", str) or ():
        if kind not in _ATTENTION_LAYERS:
            raise fields.refusal(f"layer_types has {reprlib.repr(kind)}, a kind of layer that is not known")
    if set(fields.listed("attn_type_list", int) or ()) - {1}:
        raise fields.refusal("attn_type_list has layers of linear attention")
    # No field says that an MLP is gated. SiLU implies it; of the families that use GELU, only Gemma has a gate.
    for name in ("hidden_act", "hidden_activation", "activation_function"):
        activation = fields.values.get(name)
        if activation and fold(str(activation)) not in _GATED_ACTIVATIONS and not fields.family.startswith("gemma"):
            raise fields.refusal(f"{name} is {reprlib.repr(activation)}, so the MLP may have no gate")


def doubts(fields: Fields) -> Iterator[str]:
    unread = [name for name, value in fields.values.items() if name not in _READ and not _HARMLESS.search(name)]
    if unknown := [repr(name[:80]) for name in unread if _could_shape(fields.values[name])]:
        more = f" and {len(unknown) - _MOST_NAMED} more" * (len(unknown) > _MOST_NAMED)
        yield f"these fields are not understood, and could change a shape: {', '.join(unknown[:_MOST_NAMED])}{more}"
    if not _FAMILIES.fullmatch(fields.family):
        yield f"model_type {reprlib.repr(fields.family)} is taken to have plain attention and gated MLPs"


def _could_shape(value: Any) -> bool:
    """A small fraction is a rate or a tolerance."""
    return bool(value) and not (isinstance(value, float) and abs(value) < 0.1)

"""A catalog from the fields of a config.json alone, for a model whose code is not at hand."""

import math
from collections.abc import Iterator
from typing import Any

from gemmexp.models.catalog import DerivedCatalog, DerivedLayer
from gemmexp.models.fusion import VOCABULARY_PADDING
from gemmexp.models.hf_fields import EXPERT_COUNTS, MOST_BLOCKS, Fields
from gemmexp.models.known_fields import check_architecture, doubts, with_defaults

Layers = Iterator[tuple[str, dict[str, Any]]]
"""Each layer's name, and the fields of its `DerivedLayer`."""


def catalog_from_fields(fields: Fields, name: str) -> DerivedCatalog:
    fields = with_defaults(fields)
    check_architecture(fields)
    hidden, blocks = fields.size("hidden_size"), fields.size("num_hidden_layers")
    if blocks > MOST_BLOCKS:
        raise fields.refusal(f"num_hidden_layers is {blocks}, more than the limit of {MOST_BLOCKS:,}")
    experts = next(filter(None, map(fields.optional, EXPERT_COUNTS)), 0)
    if not experts and fields.optional("num_experts_per_tok"):
        raise fields.refusal(f"num_experts_per_tok is set, but none of {', '.join(EXPERT_COUNTS)}")
    sparse = _sparse_blocks(fields, blocks) if experts else 0
    top_k = fields.size("num_experts_per_tok") if sparse else 0
    if top_k > experts:
        raise fields.refusal(f"num_experts_per_tok is {top_k}, more than the {experts} experts")

    attention = _latent_attention if fields.optional("kv_lora_rank") else _attention
    layers = {layer: {"count": blocks} | entry for layer, entry in attention(fields, hidden)}
    if sparse < blocks:
        width = "intermediate_size_mlp" if _is_llama4(fields) else "intermediate_size"
        layers |= _mlp("", hidden, fields.size(width), width, count=blocks - sparse)
    if sparse:
        layers |= {layer: entry | {"count": sparse} for layer, entry in _experts(fields, hidden, experts)}
    vocabulary = math.ceil(fields.size("vocab_size") / VOCABULARY_PADDING) * VOCABULARY_PADDING
    layers["lm_head"] = {"n": vocabulary, "k": hidden, "split": "n", "field": "vocab_size", "keeps_16_bits": True}
    return DerivedCatalog(
        name=name,
        experts=experts if sparse else None,
        top_k=top_k or None,
        layers={key: DerivedLayer.model_validate(fields.within_limits(key, entry)) for key, entry in layers.items()},
        warnings=tuple(doubts(fields)),
    )


def _attention(fields: Fields, hidden: int) -> Layers:
    heads = fields.size("num_attention_heads")
    kv_heads = fields.optional("num_key_value_heads") or heads
    if heads % kv_heads:
        raise fields.refusal(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
    width = fields.optional("head_dim")
    if not width and hidden % heads:
        raise fields.refusal(f"head_dim is missing, and num_attention_heads ({heads}) does not divide hidden_size")
    width = width or hidden // heads
    if fields.optional("v_head_dim") not in (0, width):
        raise fields.refusal("v_head_dim differs from head_dim, and there is no kv_lora_rank")
    yield "qkv", {"n": (heads + 2 * kv_heads) * width, "k": hidden, "split": "n", "heads": heads, "kv_heads": kv_heads}
    yield "o", {"n": hidden, "k": heads * width, "split": "k", "heads": heads}


def _latent_attention(fields: Fields, hidden: int) -> Layers:
    heads, kv_rank = fields.size("num_attention_heads"), fields.size("kv_lora_rank")
    nope, rope, value = map(fields.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    by_heads = {"split": "n", "heads": heads}
    if q_rank := fields.optional("q_lora_rank"):
        yield "qkv_a", {"n": q_rank + kv_rank + rope, "k": hidden}
        yield "q_b", {"n": heads * (nope + rope), "k": q_rank} | by_heads
    else:
        yield "q", {"n": heads * (nope + rope), "k": hidden} | by_heads
        yield "kv_a", {"n": kv_rank + rope, "k": hidden}
    yield "kv_b", {"n": heads * (nope + value), "k": kv_rank} | by_heads
    yield "o", {"n": hidden, "k": heads * value, "split": "k", "heads": heads}
    if (index_heads := fields.optional("index_n_heads")) and (count := _indexers(fields)):
        index_width = fields.size("index_head_dim")
        yield "indexer_q_b", {"n": index_heads * index_width, "k": fields.size("q_lora_rank"), "count": count}
        yield "indexer_k_weights", {"n": index_width + index_heads, "k": hidden, "count": count}


def _indexers(fields: Fields) -> int:
    """A block may reuse the tokens that an earlier block's indexer chose."""
    if kinds := fields.for_each_block("indexer_types", "full", "shared"):
        return kinds.count("full")
    if fields.optional("index_topk_freq") > 1 or fields.values.get("index_topk_pattern"):
        raise fields.refusal("index_topk_freq or index_topk_pattern is set, but indexer_types is missing")
    return fields.size("num_hidden_layers")


def _mlp(prefix: str, hidden: int, width: int, field: str, **rest: int) -> Layers:
    yield f"{prefix}gate_up", {"n": 2 * width, "k": hidden, "split": "n", "field": field} | rest
    yield f"{prefix}down", {"n": hidden, "k": width, "split": "k", "field": field} | rest


def _experts(fields: Fields, hidden: int, experts: int) -> Layers:
    yield "router", {"n": experts, "k": hidden, "keeps_16_bits": True}
    # Mixtral's kind has no dense MLP, so its experts take that width's name.
    has_own_width = "moe_intermediate_size" in fields.values or not fields.optional("num_local_experts")
    field = "moe_intermediate_size" if has_own_width else "intermediate_size"
    width = fields.size(field)
    yield from _mlp("experts_", hidden, width, field, routed=True)
    if gated_width := fields.optional("shared_expert_intermediate_size"):
        yield from _mlp("shared_", hidden, gated_width, "shared_expert_intermediate_size")
        yield "shared_expert_gate", {"n": 1, "k": hidden, "keeps_16_bits": True}
    # Llama 4 has one shared expert, which no field announces.
    elif shared := fields.optional("n_shared_experts") or fields.optional("num_shared_experts") or _is_llama4(fields):
        yield from _mlp("shared_", hidden, shared * width, field)


def _sparse_blocks(fields: Fields, blocks: int) -> int:
    """How many blocks have experts. A family sets some of these fields, and the others then exclude no block."""
    if kinds := fields.for_each_block("mlp_layer_types", "dense", "sparse"):
        return kinds.count("sparse")
    if (listed := fields.listed("moe_layers", int)) is not None:
        return len(set(listed).intersection(range(blocks)))
    first, every = fields.optional("first_k_dense_replace"), fields.optional("moe_layer_freq") or 1
    step = fields.optional("decoder_sparse_step") or fields.optional("interleave_moe_layer_step") or 1
    dense = set(fields.listed("mlp_only_layers", int) or ())
    return sum(block % every == (block + 1) % step == 0 and block not in dense for block in range(first, blocks))


def _is_llama4(fields: Fields) -> bool:
    return "intermediate_size_mlp" in fields.values or fields.family.startswith("llama4")

"""From a model's weights to its layers, fused as serving engines fuse them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemmexp.models.fusion_rules import RESPELLINGS, RULES, SPLITS, K, Q, V
from gemmexp.models.weights import Weight

VOCABULARY_PADDING = 64
_BY_HEADS = re.compile(r"qkv|q|q_b|kv_b|attn_gate|o|o_[ab]|cross_.*|linear_attn_.*|mamba_(in|out)")
_KEPT_IN_16_BITS = re.compile(r"(^|_)router|shared_expert_gate|lm_head|^(mlp|feed_forward)_gate_")

Children = dict[str, Weight]


@dataclass(frozen=True)
class Gemm:
    """One occurrence of a layer. `fields` are those of its `DerivedLayer`, and `parts` the weights fused in it."""

    layer: str
    fields: dict[str, Any]
    parts: tuple[Weight, ...]


def fuse(weights: Sequence[Weight]) -> list[Gemm]:
    """In the order of a catalog."""
    modules: dict[str, Children] = defaultdict(dict)
    for weight in weights:
        path = functools.reduce(lambda name, change: re.sub(change[0], change[1], name), RESPELLINGS, weight.name)
        parent, _, child = path.rpartition(".")
        modules[parent][child] = weight
    gemms = [gemm for parent, children in modules.items() for gemm in _gemms(parent, children)]
    places = {layer: place for place, layer in enumerate(SPLITS)}
    return sorted(gemms, key=lambda gemm: places.get(gemm.layer, places["lm_head"] - 0.5))


def _gemms(parent: str, children: Children) -> Iterator[Gemm]:
    described = f"{parent} {next(iter(children.values())).owner} {' '.join(children)} "
    rule = next(rule for rule in RULES if re.search(rule.sign, described))
    fused: dict[tuple[str, int, str], Children] = defaultdict(dict)
    for child, weight in children.items():
        layer = "lm_head" if weight.is_lm_head else rule.layer_of(child)
        fused[(layer, weight.k, "") if layer else (_own_name(parent, child), weight.k, child)][child] = weight
    out = next((weight for child, weight in children.items() if SPLITS.get(rule.layer_of(child) or "") == "k"), None)
    for (layer, k, _), parts in fused.items():
        first, n = next(iter(parts.values())), sum(weight.n for weight in parts.values())
        layer = _exact_name(layer, parts, is_gated=out is not None and n == 2 * out.k)
        fields: dict[str, Any] = {"n": n, "k": k, "split": SPLITS.get(layer, first.plan)}
        if layer == "lm_head":
            fields["n"] += -n % VOCABULARY_PADDING
        if fields["split"] and _BY_HEADS.fullmatch(layer):
            fields |= _heads(layer, fields[fields["split"]], parts, children, out)
        if first.routed:
            fields |= {"routed": True, "experts": first.stack}
        if _KEPT_IN_16_BITS.search(layer) or (first.bare and not fields["split"]):
            fields["keeps_16_bits"] = True
        elif layer not in SPLITS and not first.plan:
            fields["split_is_known"] = False
        yield from [Gemm(layer, fields, tuple(parts.values()))] * (1 if first.routed else first.stack)


def _own_name(parent: str, child: str) -> str:
    """The path within a block, without its indices."""
    path = re.sub(r"^(.*?\.\d+\.|(model(\.language_model)?|transformer)?\.)", "", f"{parent}.{child}", count=1)
    name = "_".join(part for part in path.split(".") if not part.isdigit()) or parent.rpartition(".")[2]
    return f"{name}_linear" if name in SPLITS else name


def _exact_name(layer: str, parts: Children, is_gated: bool) -> str:
    if layer in ("up", "shared_up") and is_gated:
        layer = layer.replace("up", "gate_up")
    if layer in ("up", "gate_up", "down") and any(weight.routed for weight in parts.values()):
        return f"experts_{layer}"
    if layer == "linear_attn_qkv" and any(child.endswith("z") for child in parts):
        return "linear_attn_qkvz"
    # A block that reuses another's keys and values projects its queries alone.
    return "q" if layer == "qkv" and all(re.fullmatch(Q, child) for child in parts) else layer


def _heads(layer: str, size: int, parts: Children, children: Children, out: Weight | None) -> dict[str, int]:
    """What the `size` of the split axis consists of. Empty if the module does not tell."""
    module = next(iter(children.values()))
    keys, values = (sum(each.n for child, each in children.items() if re.fullmatch(kind, child)) for kind in (K, V))
    heads, width = module.heads, module.head_dim
    if not heads and width and out:
        # Values may be narrower than keys, and queries may come with a gate, so the output projection tells best.
        heads = out.k * keys // (values * width) if keys and values else out.k // width
    if not heads:
        return {}
    kv_heads, kv_size = (module.kv_heads, module.kv_size) if layer == "mamba_in" else (None, None)
    if layer == "qkv" and out:
        width = width or out.k // heads
        kv_size = keys + values if len(parts) > 1 else size - out.k
        kv_heads = (keys or kv_size // 2) // width
    if kv_heads and kv_size and not kv_size % kv_heads and not (size - kv_size) % heads:
        of_one_width = kv_size * heads == (size - kv_size) * 2 * kv_heads
        return {"heads": heads, "kv_heads": kv_heads} | ({} if of_one_width else {"kv_size": kv_size})
    return {} if size % heads else {"heads": heads}

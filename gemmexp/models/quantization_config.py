"""Which format a checkpoint stores each layer in, from `quantization_config` or ModelOpt's hf_quant_config.json."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gemmexp.models import stored_formats
from gemmexp.models.catalog import DerivedCatalog, DerivedLayer
from gemmexp.models.hf_config import quantization_config, text_values
from gemmexp.models.module_lists import ModuleList, stored_names
from gemmexp.models.stored_formats import Stored
from gemmexp.models.weights import Weight

_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_NO_LAYER_OF_OURS = re.compile(
    r"norm|embed|lm_head|vis(ion|ual)|audio|projector|mtp|conv|bias|router|gate\W*$|eh_proj|A_log|output_layer"
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Rule:
    """With no `targets`, it is for every linear layer."""

    stored: Stored
    targets: ModuleList | None = None
    experts_only: bool = False


def with_stored_formats(catalog: DerivedCatalog, values: dict[str, Any], modelopt: Any) -> DerivedCatalog:
    """`values` is config.json. A config that cannot be read matters only to those who ask for the stored formats."""
    config = modelopt or quantization_config(values)
    sixteen = Stored("fp16" if _dtype(values) == "float16" else "bf16")
    try:
        config = config.get("quantization", config) if config else {}
        rules, excluded = list(_rules(config, text_values(values))), ModuleList(_exclusions(config))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = reprlib.repr(f"{type(error).__name__}: {error}")
        rules, excluded = [_Rule(Stored("a format that could not be read", cause))], ModuleList(())

    def stored(weight: Weight) -> Stored:
        names = stored_names(weight) if rules else []
        fitting = (rule for rule in rules if weight.routed or not rule.experts_only)
        found = next((rule.stored for rule in fitting if not rule.targets or rule.targets.has(names)), sixteen)
        return sixteen if excluded.has(names) else found

    layers = {}
    for name, layer in catalog.derived_layers.items():
        places = layer.places or _conventional(name, layer, values)
        formats = [_of_parts({stored(weight) for weight in weights}) for weights in places]
        if layer.keeps_16_bits:
            formats = [sixteen] * (layer.count or 1)
        elif not layer.places:
            unsure = Stored("formats that differ by block", "pip install 'gemmexp[models]' to tell which")
            formats = [formats[0] if len(set(formats)) == 1 else unsure] * (layer.count or 1)
        layers[name] = layer.model_copy(update={"stored": tuple(formats)})
    unmatched = [entry for entry in excluded.unused if rules and _names_a_layer(entry, values)]
    return catalog.model_copy(update={"layers": layers, "unmatched_exclusions": tuple(unmatched[:_MOST_NAMED])})


def _dtype(values: dict[str, Any]) -> Any:
    return next(
        (each[key] for each in (text_values(values), values) for key in ("dtype", "torch_dtype") if key in each), None
    )


def _rules(config: dict[str, Any], values: dict[str, Any]) -> Iterator[_Rule]:
    """The first that fits a weight decides."""
    method = str(config.get("quant_method") or "").lower()
    if values.get("expert_dtype") == "fp4":
        yield _Rule(Stored("mxfp4afp8", "FP4 experts", (1, 32)), experts_only=True)
    if config.get("quant_algo") == "MIXED_PRECISION":
        by_algorithm: dict[str, list[str]] = {}
        for module, entry in config["quantized_layers"].items():
            by_algorithm.setdefault(entry["quant_algo"], []).append(module)
        yield from (_Rule(stored_formats.of_modelopt(name), ModuleList(each)) for name, each in by_algorithm.items())
    elif config.get("quant_algo"):
        yield _Rule(stored_formats.of_modelopt(config["quant_algo"]))
    elif "config_groups" in config:
        groups = [group for group in config["config_groups"].values() if group.get("weights")]
        for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):
            targets = None if "Linear" in group["targets"] else ModuleList(group["targets"])
            yield _Rule(stored_formats.of_compressed_tensors(group), targets)
    elif method and method not in ("modelopt", "compressed-tensors"):
        listed = [name for some in config.get("modules_in_block_to_quantize") or () for name in some]
        yield _Rule(stored_formats.of_method(method, config), ModuleList(listed) if listed else None, method == "mxfp4")


def _exclusions(config: dict[str, Any]) -> Iterator[str]:
    for key in _EXCLUSIONS:
        entries = config.get(key) or []
        yield from [entries] if isinstance(entries, str) else entries
    yield from (f"re:{pattern[2:]}" for pattern in config.get("dynamic") or () if pattern.startswith("-:"))


def _of_parts(formats: set[Stored]) -> Stored:
    if len(formats) == 1:
        return formats.pop()
    return Stored(" and ".join(sorted(each.name for each in formats)), "in weights that are fused here")


def _names_a_layer(entry: str, values: dict[str, Any]) -> bool:
    """Blocks past the last are those of multi-token prediction."""
    block, blocks = re.search(r"layers\\?\.(\d+)", entry), text_values(values).get("num_hidden_layers")
    is_past = block and isinstance(blocks, int) and int(block[1]) >= blocks
    return not is_past and not _NO_LAYER_OF_OURS.search(entry)


_CONVENTIONAL = {
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "qkv_a": "self_attn.q_a_proj self_attn.kv_a_proj_with_mqa",
    "kv_a": "self_attn.kv_a_proj_with_mqa",
    **{name: f"self_attn.{name}_proj" for name in ("q", "q_b", "kv_b", "o")},
    "indexer_q_b": "self_attn.indexer.wq_b",
    "indexer_k_weights": "self_attn.indexer.wk self_attn.indexer.weights_proj",
    "gate_up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "experts_gate_up": "mlp.experts.gate_up_proj",
    "experts_down": "mlp.experts.down_proj",
    "shared_gate_up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
    "shared_down": "mlp.shared_experts.down_proj",
}


def _conventional(name: str, layer: DerivedLayer, values: dict[str, Any]) -> list[tuple[Weight, ...]]:
    """Without the model's code, a layer's weights are taken to have the usual names, in every block."""
    sizes: dict[str, Any] = {"module": "", "n": layer.n, "k": layer.k, "routed": layer.routed}
    return [
        tuple(Weight(name=f"model.layers.{block}.{path}", **sizes) for path in _CONVENTIONAL.get(name, name).split())
        for block in range(int(float(text_values(values)["num_hidden_layers"])))
    ]

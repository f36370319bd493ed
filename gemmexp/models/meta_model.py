"""Build a model with transformers on the meta device, and list its weight matrices.

This imports torch, so it runs as a process of its own: config.json on stdin, and on stdout a `Structure` or a reason.
Only classes of transformers itself are looked up, so a checkpoint's own code never runs.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from gemmexp.models.hf_config import text_values
from gemmexp.models.weights import Structure, Weight

# The last two can name a kernel on the hub.
_UNUSED = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")
OTHER_TOWERS = re.compile(r"vision|visual|audio|image_|multi_modal|(^|\.)mtp")
_BARE_MATRIX = re.compile(r"(^|\.)(gate|router|lm_head)\.weight$|(\.|_)fn$|_(proj|gate)_weight$")
_NO_MATRIX = re.compile(r"bias|norm|scale|emb|conv|token|position|time_|rel_logits|\.(A_log|D|query)$")
ONE_EXPERT = re.compile(r"(?<=experts)\.(expert_)?\d+(?=\.)")
_HEADS = ("num_k_heads", "num_heads", "num_attention_heads", "n_heads", "n_head")
_HEAD_DIM = ("head_dim", "head_size", "attention_head_size")
_TOP_K = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k")
_PATHS = ("name", "module")
_MAIN_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")


def structure_of(values: dict[str, Any]) -> Structure | None:
    """Of the text model in this config.json. None if transformers does not know it."""
    whole = config_of(values)
    return None if whole is None else describe(built(whole), whole, values)


def config_of(values: dict[str, Any]) -> Any:
    for each in (values, text_values(values)):
        if isinstance(family := each.get("model_type"), str) and family in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[family].from_dict(_cleaned(each))
    return None


def built(whole: Any) -> Any:
    kind, config = _text_model(whole)
    with torch.device("meta"):
        return kind._from_config(config, attn_implementation="eager")


def runnable(whole: Any) -> tuple[Any, Any]:
    """The class and the config of the model whose modules have the names that `describe` gives."""
    kind, config = _text_model(whole)
    if type(config) is type(whole) or _text_class(whole):
        return kind, config
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(whole), kind), whole


def _text_model(whole: Any) -> tuple[Any, Any]:
    """And its config. It is the class that the checkpoint names, else a causal language model, else headless."""
    config = whole if whole.is_encoder_decoder else whole.get_text_config(decoder=True)
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    classes: list[Any] = [each for each in named if getattr(each, "config_class", None) is type(config)]
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING]
    if config.is_encoder_decoder:
        mappings[0] = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    classes += [_text_class(whole)] if config is not whole and _text_class(whole) else []
    classes += [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes:
        raise ValueError(f"it has no model for {config.model_type}")
    return classes[0], config


def describe(model: Any, whole: Any, values: dict[str, Any]) -> Structure:
    config, modules = model.config, dict(model.named_modules(remove_duplicate=False))
    weights, left_out = _weights(model, modules)
    if type(config) is not type(whole) and not _text_class(whole):
        weights = [_within_the_whole(weight, model.base_model_prefix) for weight in weights]
        if type(whole) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not any(w.is_lm_head for w in weights):
            size = {"n": config.vocab_size, "k": config.hidden_size}
            weights.append(Weight(name="lm_head", module="lm_head", is_lm_head=True, **size))
    warnings = _defaulted(config, values) if config.model_type == values.get("model_type") else []
    if left_out:
        warnings.append(f"left out, since they may or may not be a GEMM's weights: {', '.join(left_out)}")
    if config.is_encoder_decoder:
        warnings.append("the encoder and the decoder are both counted, at the same number of tokens")
    routed = any(weight.routed for weight in weights)
    return Structure(weights=weights, top_k=_top_k(config, modules) if routed else None, warnings=warnings)


def _text_class(whole: Any) -> Any:
    """The class of the text model alone, if that is what AutoModelForCausalLM makes of a multimodal config."""
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole), None)
    return causal if causal and causal.config_class is whole.sub_configs.get("text_config") else None


def _within_the_whole(weight: Weight, prefix: str) -> Weight:
    if weight.is_lm_head:
        return weight
    paths = {key: f"model.language_model.{getattr(weight, key).removeprefix(f'{prefix}.')}" for key in _PATHS}
    return weight.model_copy(update=paths)


def _cleaned(value: Any) -> Any:
    """Without the fields that change no shape and could load code. transformers saves an infinity as a mapping."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {name: _cleaned(item) for name, item in value.items() if not _UNUSED.fullmatch(name)}


def _weights(model: Any, modules: dict[str, Any]) -> tuple[list[Weight], list[str]]:
    """And the names of the parameters that could not be told."""
    found: dict[str, dict[str, Any]] = {}
    left_out = []
    head, plan = model.get_output_embeddings(), getattr(model.config, "base_model_tp_plan", None) or {}
    for path, module in modules.items():
        if OTHER_TOWERS.search(path) or isinstance(module, torch.nn.Embedding | torch.nn.modules.conv._ConvNd):
            continue
        for name, fields in _matrices(path, module):
            if fields is None:
                left_out.append(re.sub(r".*?\.\d+\.", "", name, count=1))
            elif not fields["n"] * fields["k"]:
                continue
            elif (stacked := ONE_EXPERT.sub("", name)) in found:
                found[stacked]["stack"] += 1
            else:
                owner = modules[name.rpartition(".")[0]]
                found[stacked] = {"stack": 1, "routed": stacked != name, "is_lm_head": module is head} | fields
                found[stacked] |= _owned_by(owner) | {"plan": _planned_axis(plan, name)}
                found[stacked]["module"] = ONE_EXPERT.sub(".*", path)
    return [Weight(name=name, **fields) for name, fields in found.items()], list(dict.fromkeys(left_out))


def _matrices(path: str, module: Any) -> Iterator[tuple[str, dict[str, Any] | None]]:
    if isinstance(module, torch.nn.Linear | Conv1D):
        n, k = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        yield path, {"n": n, "k": k}
        return
    shapes = {name: list(each.shape) for name, each in module.named_parameters(recurse=False) if each.ndim > 1}
    for leaf, shape in shapes.items():
        name = f"{path}.{leaf}".lstrip(".")
        if _NO_MATRIX.search(name) or shape.count(1) == len(shape) - 1:
            continue
        if type(module).__name__ == "DbrxExpertGLU":  # It stacks its experts along their width.
            up = (module.ffn_hidden_size, module.hidden_size)
            shape = [module.moe_num_experts, *(reversed(up) if leaf == "w2" else up)]
        elif getattr(module, "is_transposed", False) or _is_transposed(shapes):
            shape[-2:] = shape[-1], shape[-2]
        fields = {"n": shape[-2], "k": shape[-1], "stack": shape[0] if len(shape) == 3 else 1}
        if len(shape) == 3 and "Expert" in type(module).__name__:
            yield name.removesuffix(".weight"), fields | {"routed": "shared" not in path}
        elif len(shape) <= 3 and (_BARE_MATRIX.search(name) or "Router" in type(module).__name__):
            yield name.removesuffix(".weight"), fields | {"bare": True}
        else:
            yield name, None


def _is_transposed(shapes: dict[str, list[int]]) -> bool:
    """Stored as [N, K], the experts' input is as wide as their output."""
    return shapes.keys() >= {"gate_up_proj", "down_proj"} and shapes["gate_up_proj"][-1] != shapes["down_proj"][-2]


def _number(holder: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := getattr(holder, name, None)) is int and value > 0), None)


def _owned_by(owner: Any) -> dict[str, Any]:
    fields = {"owner": type(owner).__name__, "heads": _number(owner, _HEADS), "head_dim": _number(owner, _HEAD_DIM)}
    if (groups := _number(owner, ("n_groups",))) and (state := _number(owner, ("ssm_state_size",))):
        return fields | {"kv_heads": groups, "kv_size": 2 * groups * state}
    return fields


def _planned_axis(plan: dict[str, str], name: str) -> str | None:
    style = next((style for pattern, style in plan.items() if fnmatchcase(f".{name}", f"*.{pattern}")), "")
    return "n" if "colwise" in style else "k" if "rowwise" in style else None


def _top_k(config: Any, modules: dict[str, Any]) -> int | None:
    in_modules = (_number(module, ("top_k", "moe_top_k")) for module in modules.values())
    return _number(config, _TOP_K) or next(filter(None, in_modules), None)


def _defaulted(config: Any, values: dict[str, Any]) -> list[str]:
    """transformers saves these for every model that is not nested in another, so an absent one is likely a mistake."""
    fields, given = type(config).__dataclass_fields__, {config.attribute_map.get(name, name) for name in values}
    absent = [name for name in _MAIN_SIZES if name in fields and fields[name].default and name not in given]
    defaults = ", ".join(f"{name}={getattr(config, name)}" for name in absent)
    return [f"config.json leaves out sizes, so transformers' defaults are used: {defaults}"] if absent else []


def answer(values: dict[str, Any]) -> dict[str, Any]:
    try:
        structure = structure_of(values)
    except (ImportError, MemoryError, OSError):
        raise  # These say nothing lasting about the config, so they must not be cached.
    except Exception as error:  # noqa: BLE001 (modelling code can raise anything)
        return {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
    return {"structure": structure.model_dump(exclude_defaults=True)} if structure else {}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        reply = answer(json.load(sys.stdin))
    json.dump(reply, sys.stdout)

"""The fields of a Hugging Face config.json, and the signs that a model is not one whose layers we can derive."""

import json
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmexp.spec.errors import InputError, fold
from gemmexp.spec.text_file import read_text
from gemmexp.spec.values import LARGEST_SIZE

EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")

_NESTS = ("text_config", "language_config", "llm_config")
# Files of these families leave out the fields that equal the defaults of transformers' class.
_DEFAULTS = {"gemma3": {"vocab_size": 262208, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}}
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_DERIVED = {
    *EXPERT_COUNTS,
    *("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("n_shared_experts", "num_shared_experts", "moe_layer_freq", "moe_layers", "interleave_moe_layer_step"),
    *("q_lora_rank", "kv_lora_rank"),
}
_OTHER_LAYERS = re.compile(
    r"^(mamba|ssm|linear|hybrid|altup)_|^(state_size|block_configs|is_encoder_decoder|attn_type_list|ffn_config)$"
    r"|cross_attention|attn_layer|output_gate|kv_shared_layers|per_layer_input|lora_rank"
    r"|(intermediate|latent|ffn|expert)\w*_size|shared_expert|(moe|expert|dense)_layer|num_\w*experts$|expert_num"
)
"""A field that is set and has such a name changes the linear layers."""


@dataclass(frozen=True)
class Fields:
    """Those of the text model."""

    path: Path
    values: dict[str, Any]

    @property
    def family(self) -> str:
        return str(self.values.get("model_type", ""))

    def size(self, name: str) -> int:
        if size := self.optional(name):
            return size
        state = f"is {json.dumps(self.values[name])}" if name in self.values else "is missing"
        raise self.refusal(f"the field {name} {state}")

    def optional(self, name: str) -> int:
        """0 if the field is absent or null."""
        value = self.values.get(name)
        if value is None:
            return 0
        digits = re.fullmatch(r"([0-9]{1,10})(\.0)?", str(value))
        if not digits or int(digits[1]) > LARGEST_SIZE:
            raise self.refusal(f"{name} should be a whole number below 2^31, not {reprlib.repr(value)}")
        return int(digits[1])

    def listed(self, name: str, kind: type) -> list[Any] | None:
        value = self.values.get(name)
        if value is not None and not (isinstance(value, list) and all(type(item) is kind for item in value)):
            raise self.refusal(f"{name} should be a list of {kind.__name__}, not {reprlib.repr(value)}")
        return value

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.path}: cannot derive the layers: {problem}; model=csv takes any list of shapes")


def read_fields(path: Path) -> Fields:
    text = read_text(path, "config.json", most_mb=16)
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} has a number too long or values nested too deeply") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold one JSON object, as a model's config.json does")
    nest = next((values[name] for name in _NESTS if isinstance(values.get(name), dict)), values)
    values = {"model_type": values.get("model_type", "")} | nest
    defaults = _DEFAULTS.get(str(values["model_type"]).removesuffix("_text"), {})
    fields = Fields(path, defaults | values)
    _check_architecture(fields)
    return fields


def _check_architecture(fields: Fields) -> None:
    """Every block must be attention followed by a gated MLP or by gated experts."""
    for name, value in fields.values.items():
        if value and name not in _DERIVED and _OTHER_LAYERS.search(name):
            raise fields.refusal(f"the field {reprlib.repr(name)} describes layers of a kind that is not known")
    for kind in fields.listed("layer_types", str) or ():
        if kind not in _ATTENTION_LAYERS:
            raise fields.refusal(f"layer_types has {reprlib.repr(kind)}, a kind of layer that is not known")
    # No field says that an MLP is gated. SiLU implies it; of the families that use GELU, only Gemma has a gate.
    for name in ("hidden_act", "hidden_activation", "activation_function"):
        activation = fields.values.get(name)
        if activation and fold(str(activation)) not in _GATED_ACTIVATIONS and not fields.family.startswith("gemma"):
            raise fields.refusal(f"{name} is {reprlib.repr(activation)}, so the MLP may have no gate")

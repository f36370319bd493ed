"""The fields of a Hugging Face config.json, read with their types checked."""

import json
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmexp.spec.errors import InputError
from gemmexp.spec.values import LARGEST_SIZE

EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
MOST_BLOCKS = 10_000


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

    def for_each_block(self, name: str, *choices: str) -> list[str] | None:
        kinds, blocks = self.listed(name, str), self.size("num_hidden_layers")
        if kinds and (len(kinds) != blocks or set(kinds) - set(choices)):
            raise self.refusal(f"{name} should say {' or '.join(map(repr, choices))} for each of the {blocks} layers")
        return kinds

    def within_limits(self, layer: str, entry: dict[str, Any]) -> dict[str, Any]:
        if max(entry["n"], entry["k"]) > LARGEST_SIZE:
            raise self.refusal(f"layer {layer} would be {entry['n']} x {entry['k']}; sizes must be below 2^31")
        return entry

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.path}: cannot derive the layers: {problem}; model=csv takes any list of shapes")

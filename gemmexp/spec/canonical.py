"""The one form of stored settings, which a new field with a default does not change.

Settings are compared with every default filled in. They are written with the first release's fields, and with a later
field only where it is not at its default, so old and new rows hold the same text. A later field's default must
therefore never change: give it another value in the YAML files instead.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gemmexp.spec.recipe import RELEASED_LIMITS, RecipeConfig
from gemmexp.spec.timing import TimingPolicy
from gemmexp_kernels import Format

_ALWAYS_WRITTEN: Mapping[type, tuple[str, ...]] = {
    Format: ("block", "scale"),
    RecipeConfig: (
        *("dy", "fast_accumulation", "amax_history", "margin", "hadamard", "stochastic_rounding"),
        *RELEASED_LIMITS,
    ),
    TimingPolicy: (
        *("timer", "launch", "cache", "warmup_calls", "warmup_s", "calls_per_sample", "min_sample_s"),
        *("samples_per_turn", "min_samples", "max_samples", "precision", "max_time_s"),
    ),
}
"""The first release's fields that have defaults. Never add to them."""

OPTIONS_COLUMNS: Mapping[str, type[BaseModel]] = {"recipe_options": RecipeConfig, "timing_options": TimingPolicy}


canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


def finite(value: Any) -> Any:
    """With None for NaN and Infinity, which JSON proper lacks."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def canonical(kind: Any, stored: Any, complete: bool = False) -> Any:
    """`stored`, a `kind` as any release dumped it to JSON, as it is written today or, if `complete`, with all defaults.

    Keys that this release does not know are kept, so that a later one's settings never pass for other settings.
    """
    if isinstance(stored, list):
        return [canonical(kind, item, complete) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if get_origin(kind) is dict:
        return {key: canonical(get_args(kind)[1], item, complete) for key, item in stored.items()}
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))):
        return functools.reduce(lambda found, inner: canonical(inner, found, complete), get_args(kind), stored)
    kinds, defaults = _fields(kind)
    left_out = {} if complete else defaults.keys() - _ALWAYS_WRITTEN.get(kind, ())
    return {
        name: canonical(kinds.get(name), value, complete)
        for name, value in (defaults | stored).items()
        if name not in left_out or value != defaults[name]
    }


@functools.cache
def options_text(settings: RecipeConfig | TimingPolicy) -> str:
    """Every field but the name, for the column `recipe_options` or `timing_options`."""
    return canonical_json(canonical(type(settings), settings.model_dump(mode="json", exclude={"name"})))


@functools.lru_cache(1024)
def stored_options_text(column: str, text: str) -> str:
    """What `options_text` gives today for the settings of a stored row. Any other text is returned as it is."""
    try:
        stored = json.loads(text)
    except ValueError:
        return text
    return canonical_json(canonical(OPTIONS_COLUMNS[column], stored)) if stored else text


def is_shipped(target: str) -> bool:
    return target.startswith("gemmexp.providers.")


def provider_options(target: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A shipped provider's option is null unless it is set, so that adding one keeps the rows that lack it."""
    return {name: value for name, value in options.items() if value is not None or not is_shipped(target)}


@functools.cache
def _fields(kind: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each field's type, and the defaults as JSON has them."""
    if issubclass(kind, BaseModel):
        fields = kind.model_fields
        kinds = {name: field.annotation for name, field in fields.items()}
        optional = {name: field for name, field in fields.items() if not field.is_required()}
        defaults = {name: field.get_default(call_default_factory=True) for name, field in optional.items()}
    else:
        kinds, missing = get_type_hints(kind), dataclasses.MISSING
        defaults = {field.name: field.default for field in dataclasses.fields(kind) if field.default is not missing}
    return kinds, to_jsonable_python(defaults)

"""routing=FILE: how many tokens each expert got, as a serving engine or a training run recorded it."""

import csv
import functools
import json
import math
import reprlib
from pathlib import Path
from typing import Any

from gemmexp.models.loads_csv import index, loads_in_csv
from gemmexp.spec.errors import InputError, fold
from gemmexp.spec.text_file import read_text
from gemmexp.spec.values import MOST_GROUPS

Loads = tuple[float, ...]

_KEYS = ("counts", "logical_count", "expert_load", "expert_loads", "loads", "tokens_per_expert")


def routings_in(path: Path) -> list[str]:
    """PATH:LAYER for each layer of the file that has experts, or only the one that `path` names in that way."""
    file, _, layer = str(path).rpartition(":")
    if layer.isdecimal() and not path.exists():
        if not any(dict(enumerate(_read(Path(file)))).get(int(layer), ())):
            raise InputError(f"routing: {file} has no loads for layer {layer}; its layers count from 0")
        return [f"{file}:{int(layer)}"]
    return [f"{path}:{number}" for number, loads in enumerate(_read(path)) if any(loads)]


def loads_of(routing: str) -> Loads | None:
    """None unless `routing` is one that `routings_in` gave."""
    file, _, layer = routing.rpartition(":")
    return _read(Path(file))[int(layer)] if file.startswith("/") else None


def _read(path: Path) -> list[Loads]:
    try:
        return _layers(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"routing: cannot read {path}: {error.strerror}") from None


@functools.lru_cache(maxsize=16)
def _layers(path: Path, _modified_ns: int) -> list[Loads]:
    text = read_text(path, "JSON or CSV file", most_mb=16)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    try:
        layers = _layers_of(json.loads(text) if is_json else loads_in_csv(text))
        if len(widths := {len(loads) for loads in layers if any(loads)}) != 1:
            raise ValueError(f"its layers have {min(widths)} to {max(widths)} experts" if widths else "it has no loads")
        if max(widths) > MOST_GROUPS:
            raise ValueError(f"{max(widths)} experts are more than the limit of {MOST_GROUPS}")
    except json.JSONDecodeError as error:
        raise InputError(f"routing: {path}, line {error.lineno}: this is not JSON: {error.msg}") from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"routing: {path}: {error}; give each layer's tokens for each expert") from None
    return layers


def _layers_of(value: Any) -> list[Loads]:
    """[experts], [layers][experts] or [steps][layers][experts], bare or under a key. A mapping may number them."""
    if isinstance(value, dict):
        listed = [key for key, item in value.items() if isinstance(item, list | dict)]
        named = [key for key in listed if fold(key) in _KEYS] or (listed if len(listed) == 1 else [])
        if not named and not all(any(map(str.isdecimal, key)) for key in value):
            raise ValueError(f"none of its keys is {', '.join(_KEYS)}")
        value = value[named[0]] if named else value
    rows = _items(value)
    if not any(isinstance(row, list | dict) for row in rows):
        return [tuple(map(_load, rows))]
    layers = [_items(row or []) for row in rows]
    if not any(isinstance(item, list) for loads in layers for item in loads):
        return [tuple(map(_load, loads)) for loads in layers]
    steps = ([tuple(map(_load, _items(loads))) for loads in step] for step in layers)
    return [tuple(map(sum, zip(*layer, strict=True))) for layer in zip(*steps, strict=True)]


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        by_index = {index(key): item for key, item in value.items()}
        return [by_index.get(each, 0) for each in range(max(by_index, default=-1) + 1)]
    if not isinstance(value, list):
        raise ValueError(f"{reprlib.repr(value)} should be a list")
    return value


def _load(value: Any) -> float:
    try:
        load = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        load = math.nan
    if not 0 <= load < math.inf:
        raise ValueError(f"{reprlib.repr(value)} is not a number of tokens")
    return load

"""routing=FILE: how many tokens each expert got, as a serving engine or a training run recorded it."""

import csv
import functools
import math
import reprlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from gemmexp.models.hf_config import read_json
from gemmexp.spec.errors import InputError, fold
from gemmexp.spec.text_file import read_text
from gemmexp.spec.values import MOST_GROUPS

Loads = tuple[float, ...]

_KEYS = ("counts", "logical_count", "expert_load", "expert_loads", "loads", "tokens_per_expert")
_LAYER = ("layer", "layer_id", "layer_idx", "layer_index", "block", "index", "")
_EXPERT = ("expert", "expert_id", "expert_idx", "expert_index")
_COUNT = ("count", "counts", "load", "tokens", "num_tokens", "token_count", "rows")


def routings_in(path: Path) -> list[str]:
    """PATH:LAYER for each layer of the file that has experts, or only the one that `path` names in that way."""
    file, _, layer = str(path).rpartition(":")
    if layer.isdecimal() and not path.exists():
        if not any(dict(enumerate(_read(Path(file)))).get(int(layer), ())):
            raise InputError(f"routing: {file} has no loads for layer {layer}; its layers count from 0")
        return [f"{file}:{int(layer)}"]
    return [f"{path}:{index}" for index, loads in enumerate(_read(path)) if any(loads)]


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
    is_json = text.lstrip().startswith(("{", "["))
    try:
        layers = _from_json(read_json(path, "JSON file")) if is_json else _from_csv(text)
        if len(widths := {len(loads) for loads in layers if any(loads)}) != 1:
            raise ValueError(f"its layers have {min(widths)} to {max(widths)} experts" if widths else "it has no loads")
        if max(widths) > MOST_GROUPS:
            raise ValueError(f"{max(widths)} experts are more than the limit of {MOST_GROUPS}")
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(f"routing: {path}: {error}; give each layer's tokens for each expert") from None
    return layers


def _from_json(value: Any) -> list[Loads]:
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
        return _in_order({_index(key): item for key, item in value.items()})
    if not isinstance(value, list):
        raise ValueError(f"{reprlib.repr(value)} should be a list")
    return value


def _from_csv(text: str) -> list[Loads]:
    """A row for each layer, or with the columns expert and count, a row for each expert."""
    lines = [line for line in text.splitlines() if line.strip(",;\t ") and not line.lstrip().startswith("#")]
    delimiter = next((each for each in "\t;, " if lines and each in lines[-1].strip()), ",")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    rows = [row[: max(index for index, cell in enumerate(row) if cell) + 1] for row in rows if any(row)]
    start = next((index for index, row in enumerate(rows) if row[-1][0] in "0123456789-." and _is_data(row)), len(rows))
    header = [fold(cell).replace(" ", "_") for cell in rows[start - 1]] if start else []
    rows = [row for row in rows[start:] if not fold(row[0]).startswith("total")]
    layer, expert, count = (
        next((i for i, x in enumerate(header) if x in each), None) for each in (_LAYER, _EXPERT, _COUNT)
    )
    if expert is None or count is None:
        if all(len(row) == 1 for row in rows):
            return [tuple(_load(row[0]) for row in rows)]
        return [tuple(_load(cell) for index, cell in enumerate(row) if index != layer) for row in rows]
    found: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for row in rows:
        if len(row) != len(header):
            raise ValueError(f"the row {reprlib.repr(row)} does not have the header's {len(header)} columns")
        found[_index(row[layer]) if layer is not None and header[layer] else 0][_index(row[expert])] += _load(
            row[count]
        )
    experts = max((max(loads) for loads in found.values()), default=0) + 1
    return _in_order({index: tuple(loads[each] for each in range(experts)) for index, loads in found.items()}, ())


def _is_data(row: list[str]) -> bool:
    """A header may number the experts, after a column for the layer."""
    return fold(row[0]).replace(" ", "_") not in _LAYER and all(cell[:1] in "0123456789-." for cell in row[1:] or row)


def _in_order(by_index: dict[int, Any], absent: Any = 0) -> list[Any]:
    return [by_index.get(index, absent) for index in range(max(by_index, default=-1) + 1)]


def _index(key: str) -> int:
    """The number in 3, layer_3 or model.layers.3.mlp."""
    digits = "".join(char if char.isdecimal() else " " for char in key.removesuffix(".0")).split()
    if len(digits) != 1 or int(digits[0]) >= 4 * MOST_GROUPS:
        raise ValueError(f"{reprlib.repr(key)} is not the number of a layer or an expert")
    return int(digits[0])


def _load(value: Any) -> float:
    try:
        load = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        load = math.nan
    if not 0 <= load < math.inf:
        raise ValueError(f"{reprlib.repr(value)} is not a number of tokens")
    return load

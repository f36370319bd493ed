"""Bad input, explained in the user's terms."""

import dataclasses
import difflib
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, get_args, get_origin

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

_MOST_CHOICES_SHOWN = 30


class InputError(ValueError):
    """Something the user gave cannot be used. The message is complete without a traceback."""


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("-", "_")


def cause_of(error: Exception) -> str:
    """A library's message, on one line of bounded length."""
    return " ".join(re.sub(r"\((Request ID|Amz).*?\)", "", str(error)).split())[:400]


def unknown(kind: str, name: str, choices: Iterable[str]) -> str:
    """Say that `name` is not among `choices`, with the nearest one or else the list."""
    by_fold = {fold(choice): choice for choice in choices}
    message = f"unknown {kind} {reprlib.repr(name)}"
    if near := difflib.get_close_matches(fold(name), by_fold, n=1, cutoff=0.7):
        return f"{message}; did you mean {by_fold[near[0]]!r}?"
    if not by_fold:
        return f"{message}; there are none"
    shown = list(by_fold.values())[:_MOST_CHOICES_SHOWN]
    return f"{message}; choose from {', '.join(shown)}{', ...' if len(shown) < len(by_fold) else ''}"


def choose(kind: str, name: str, choices: Iterable[str]) -> str:
    """The choice that `name` means. Case is ignored unless that leaves several."""
    choices = list(choices)
    if name in choices:
        return name
    matches = [choice for choice in choices if fold(choice) == fold(name)]
    if len(matches) > 1:
        raise InputError(f"{kind} {name!r} could be {' or '.join(map(repr, matches))}; write it exactly")
    if not matches:
        raise InputError(unknown(kind, name, choices))
    return matches[0]


def explain(error: "ValidationError", model: "type[BaseModel]") -> tuple[str, str]:
    """The dotted key of the first thing wrong, and what is wrong with it."""
    # A misspelt key also leaves the right one missing; the misspelling is the cause.
    first = min(error.errors(), key=lambda found: found["type"] == "missing")
    path = [part for part in first["loc"] if isinstance(part, str) and part != "[key]"]
    key = ".".join(path)
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        problem = unknown("key", path[-1], _keys_at(model, path[:-1]))
        return key, f"{'.'.join(path[:-1])}: {problem}" if path[:-1] else problem
    if first["type"] == "missing" or (key and first["input"] is None):
        return key, f"{key} needs a value"
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] in ("model_type", "dataclass_type", "dict_type"):
        problem = f"should be a mapping of keys to values, not {reprlib.repr(first['input'])}"
    elif first["type"] == "int_parsing" and re.search(r"\d", str(first["input"])):
        several = re.search(r"\d[:, ]+\d", str(first["input"]))
        cure = "one whole number or, if the key takes several, [16, 32]" if several else "a whole number in decimal"
        problem = f"write {cure}, not {reprlib.repr(first['input'])}"
    else:
        problem = f"{first['msg'].removeprefix('Input ')}, not {reprlib.repr(first['input'])}"
    return key, f"{key}: {problem}" if key else problem


def _keys_at(kind: Any, path: Sequence[str]) -> list[str]:
    """The keys that the mapping at `path` inside `kind` accepts."""
    if get_origin(kind) is dict:
        return _keys_at(get_args(kind)[1], path[1:])
    if dataclasses.is_dataclass(kind):
        fields = {field.name: field.type for field in dataclasses.fields(kind)}
    else:
        fields = {name: field.annotation for name, field in getattr(kind, "model_fields", {}).items()}
    return _keys_at(fields.get(path[0]), path[1:]) if path else list(fields)

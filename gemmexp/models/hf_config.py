"""Read a model's config.json."""

import json
from pathlib import Path
from typing import Any

from gemmexp.spec.errors import InputError
from gemmexp.spec.text_file import read_text

_NESTS = ("text_config", "language_config", "llm_config")


def read_json(path: Path, kind: str) -> Any:
    text = read_text(path, kind, most_mb=16)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} has a number too long or values nested too deeply") from None


def read_config(path: Path) -> dict[str, Any]:
    if not isinstance(values := read_json(path, "config.json"), dict):
        raise InputError(f"{path} should hold one JSON object, as a model's config.json does")
    return values


def text_values(values: dict[str, Any]) -> dict[str, Any]:
    """The fields of the text model, which a multimodal config nests."""
    nest = next((values[name] for name in _NESTS if isinstance(values.get(name), dict)), values)
    return {"model_type": values.get("model_type", "")} | nest


def quantization_config(values: dict[str, Any]) -> Any:
    found = (
        each.get(key) for key in ("quantization_config", "compression_config") for each in (values, text_values(values))
    )
    return next(filter(None, found), None)

"""model=hf: a model's linear layers, from transformers' code for it or else from the fields of its config.json."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from gemmexp.models.catalog import Catalog, DerivedCatalog
from gemmexp.models.checkpoint import Checkpoint
from gemmexp.models.code_layers import catalog_from_code
from gemmexp.models.field_layers import catalog_from_fields
from gemmexp.models.hf_config import read_config, text_values
from gemmexp.models.hf_fields import MOST_BLOCKS, Fields
from gemmexp.models.modelling_code import ask_transformers, transformers_version
from gemmexp.models.quantization_config import with_stored_formats
from gemmexp.spec.errors import InputError


def read_hf(checkpoint: Checkpoint, name: str | None) -> DerivedCatalog:
    path, modelopt = checkpoint.config, checkpoint.modelopt_config
    configs = json.dumps([read_config(path), modelopt and read_config(modelopt)])
    return _catalog(path, configs, name or _name(path), transformers_version())


@functools.lru_cache(maxsize=16)
def _catalog(path: Path, configs: str, name: str, version: str | None) -> DerivedCatalog:
    """Cached, since each job of a sweep asks."""
    values, modelopt = json.loads(configs)
    catalog = _layers(path, values, name, version)
    catalog = catalog.model_copy(update={"activation": _activation(text_values(values), catalog)})
    return with_stored_formats(catalog, values, modelopt)


def _activation(values: dict[str, Any], catalog: Catalog) -> str:
    """Of those that op=moe has, the nearest to the experts' own."""
    if not any("gate" in layer for layer in catalog.routed):
        return "relu2"
    if values.get("swiglu_limit") or values["model_type"] == "gpt_oss":
        return "swiglu_clamped"
    return "geglu" if "gelu" in str(values.get("hidden_act") or values.get("hidden_activation")) else "swiglu"


def _layers(path: Path, values: dict[str, Any], name: str, version: str | None) -> DerivedCatalog:
    fields = Fields(path, text_values(values))
    for field, value in fields.values.items():
        if re.fullmatch(r"(num|n)_\w*layers?", field) and isinstance(value, int | float) and value > MOST_BLOCKS:
            raise fields.refusal(f"{field} is {value}, more than the limit of {MOST_BLOCKS:,}")
    if not fields.family:
        return catalog_from_fields(fields, name)
    if version is None:
        return _without_code(fields, name, "with pip install 'gemmexp[models]', the model's own code is read instead")
    answer = ask_transformers(values, version)
    if answer.structure:
        catalog = catalog_from_code(answer.structure, fields, name)
        return catalog.warning_of(*_other_code(values, fields, catalog))
    if answer.failure:
        failure = f"transformers {version} could not build the model ({answer.failure})"
        return _without_code(fields, name, failure, always_warn=True)
    return _without_code(fields, name, f"transformers {version} does not know {fields.family!r}")


def _without_code(fields: Fields, name: str, why: str, always_warn: bool = False) -> DerivedCatalog:
    try:
        catalog = catalog_from_fields(fields, name)
    except InputError as error:
        raise InputError(f"{error} ({why})") from None
    if always_warn or catalog.warnings:
        return catalog.warning_of(f"the layers come from the fields of config.json; {why}")
    return catalog


def _other_code(values: dict[str, Any], fields: Fields, catalog: Catalog) -> list[str]:
    """A checkpoint's own code may heed a field that transformers' class of the same name ignores."""
    if not values.get("auto_map"):
        return []
    try:
        other = catalog_from_fields(fields, catalog.name)
    except InputError:
        return []
    ours, theirs = ({(name, x.n, x.k, x.count) for name, x in each.layers.items()} for each in (catalog, other))
    differing = ", ".join(sorted({name for name, *_ in ours ^ theirs}))
    if other.warnings or not differing:
        return []
    return [f"the model has code of its own, which is never run, and its config.json suggests another {differing}"]


def _name(path: Path) -> str:
    """The hub's cache keeps a model in models--ORG--NAME/snapshots/HASH."""
    if cached := next((part for part in path.parts if part.startswith("models--")), None):
        return cached.rpartition("--")[2] or cached
    return (path.parent.name or path.stem) if path.stem == "config" else path.stem

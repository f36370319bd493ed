"""A catalog from the weights that a model's code builds."""

import re
from collections import defaultdict
from typing import Any

from gemmexp.models.catalog import DerivedCatalog, DerivedLayer, Layer, numbered
from gemmexp.models.fusion import fuse
from gemmexp.models.hf_fields import Fields
from gemmexp.models.weights import Structure, Weight


def catalog_from_code(structure: Structure, fields: Fields, name: str) -> DerivedCatalog:
    """A kind of layer that comes in several shapes is numbered, as in qkv and qkv_2."""
    found: dict[tuple[str, tuple[tuple[str, Any], ...]], list[tuple[Weight, ...]]] = defaultdict(list)
    for gemm in fuse(structure.weights):
        found[gemm.layer, tuple(gemm.fields.items())].append(gemm.parts)
    if not found:
        raise fields.refusal("the model has no linear layer")
    experts = next((count for _, entry in found if (count := dict(entry).get("experts"))), None)
    layers: dict[str, Layer] = {}
    for label, ((kind, items), places) in zip(numbered([kind for kind, _ in found]), found.items(), strict=True):
        entry = {key: value for key, value in items if (key, value) != ("experts", experts)}
        entry |= {"count": len(places), "kind": kind, "places": places, "field": _width_field(kind, entry, fields)}
        layers[label] = DerivedLayer.model_validate(fields.within_limits(label, entry))
    top_k = structure.top_k if experts else None
    return DerivedCatalog(name=name, experts=experts, top_k=top_k, layers=layers, warnings=tuple(structure.warnings))


def _width_field(kind: str, entry: dict[str, Any], fields: Fields) -> str | None:
    """The field of config.json that gave an MLP its width, for the message that tp does not divide it."""
    if not re.fullmatch(r"(experts_|shared_)?(gate_up|up|down)", kind):
        return None
    width = entry[entry["split"]] // (2 if "gate_up" in kind else 1)
    return next((name for name, value in fields.values.items() if "intermediate" in name and value == width), None)

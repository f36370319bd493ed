"""A catalog whose layers are divided where their occurrences differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable

from gemmexp.models.catalog import DerivedCatalog, DerivedLayer, Layer, numbered


def by_block(catalog: DerivedCatalog) -> DerivedCatalog:
    """Each occurrence is a layer, with its block's number after its name, as in down.11."""

    def block(layer: DerivedLayer) -> str:
        number = re.search(r"\.\d+(?=\.)", layer.places[0][0].name)
        return number[0] if number else ""

    parts = _divided(catalog, lambda layer, index: layer.places[index])
    return _with_layers(catalog, [(name + block(layer), layer) for name, layer in parts])


def by_stored_format(catalog: DerivedCatalog) -> DerivedCatalog:
    """A layer that is stored in several formats is numbered, as in qkv and qkv_2."""
    return _with_layers(catalog, _divided(catalog, lambda layer, index: layer.stored and layer.stored[index]))


def _divided(catalog: DerivedCatalog, key: Callable[[DerivedLayer, int], Hashable]) -> list[tuple[str, DerivedLayer]]:
    parts = []
    for name, layer in catalog.derived_layers.items():
        groups = defaultdict(list)
        for index in range(layer.count or 1):
            groups[key(layer, index)].append(index)
        for indices in groups.values():
            each = {"places": layer.places, "stored": layer.stored}
            chosen = {field: values and tuple(values[index] for index in indices) for field, values in each.items()}
            parts.append((name, layer.model_copy(update={"count": len(indices), **chosen})))
    return parts


def _with_layers(catalog: DerivedCatalog, parts: list[tuple[str, DerivedLayer]]) -> DerivedCatalog:
    names = numbered([name for name, _ in parts])
    layers: dict[str, Layer] = {name: layer for name, (_, layer) in zip(names, parts, strict=True)}
    return catalog.model_copy(update={"layers": layers})

"""The transformers modules that a layer stands for, as few fnmatch patterns."""

import re
from collections import defaultdict

from gemmexp.models.catalog import Catalog, DerivedLayer


def module_patterns(catalog: Catalog) -> dict[str, list[str]]:
    """By layer, where they are known. A block's number is a `*` wherever that takes in no other layer's module."""
    by_layer: dict[str, dict[str, dict[str, None]]] = {}
    everywhere: dict[str, set[str]] = defaultdict(set)
    for name, layer in catalog.layers.items():
        for place in layer.places if isinstance(layer, DerivedLayer) else ():
            for weight in place:
                pattern = re.sub(r"\.\d+(?=\.)", ".*", weight.module, count=1)
                by_layer.setdefault(name, {}).setdefault(pattern, {})[weight.module] = None
                everywhere[pattern].add(weight.module)
    return {
        name: [
            each
            for pattern, modules in patterns.items()
            for each in ([pattern] if 1 < len(modules) == len(everywhere[pattern]) else modules)
        ]
        for name, patterns in by_layer.items()
    }

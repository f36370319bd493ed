"""Match the lists of modules in a quantization config, which use the checkpoint's names, to a model's weights."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from gemmexp.models.weights import Weight

_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_OLDER_NAMES = (
    (".mlp.", ".block_sparse_moe."),
    (".block_sparse_moe.router", ".block_sparse_moe.router.layer"),
    (".block_sparse_moe.experts", ".block_sparse_moe.input_linear"),
)


class ModuleList:
    """An entry is a regular expression after `re:`, or else any run of a name's parts, with wildcards."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.unused = dict.fromkeys(entries)
        self._plain = {entry for entry in self.unused if not re.search(r"^re:|[*?]", entry)}
        self._patterns = {entry: _compiled(entry) for entry in self.unused if entry not in self._plain}

    def has(self, names: Iterable[str]) -> bool:
        found = set()
        for name in names:
            parts = name.split(".")
            runs = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
            found |= self._plain.intersection(runs)
            found |= {entry for entry, pattern in self._patterns.items() if pattern.match(name)}
        for entry in found:
            self.unused.pop(entry, None)
        return bool(found)


def stored_names(weight: Weight) -> list[str]:
    """What a checkpoint may call this weight's module. Its experts are stored one by one, and the first stands in."""
    names = [weight.name]
    if weight.routed:
        experts, _, leaf = weight.name.rpartition(".")
        leaves = {"gate_up_proj": ("gate_proj", "w1"), "down_proj": ("down_proj", "w2")}.get(leaf, (leaf,))
        names += [f"{experts}.0.{each}" for each in leaves]
    names += [name.replace(*change) for name in names for change in _OLDER_NAMES if change[0] in name]
    bare = [re.sub(r"^(model(\.language_model)?|backbone)\.", "", name) for name in names]
    prefixes = ("", "language_model.") if weight.is_lm_head else _PREFIXES
    return [prefix + name for name in bare for prefix in prefixes]


def _compiled(entry: str) -> re.Pattern[str]:
    if entry.startswith("re:"):
        return re.compile(entry.removeprefix("re:"))
    return re.compile("|".join(map(fnmatch.translate, (entry, f"{entry}.*"))))

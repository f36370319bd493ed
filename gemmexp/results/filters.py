"""The rows of some layers, recipes, providers or tags."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import polars as pl
from polars import col

from gemmexp.results.frames import among
from gemmexp.spec.errors import InputError, choose, fold

_COLUMNS = {
    "layer": ("layer", "layer_kind"),
    "recipe": ("recipe", "job_recipe"),
    "provider": ("provider",),
    "tag": ("tag",),
}
"""Where a row may have each kind of name. A layer that stays 16-bit belongs to its job's recipe."""


def filtered(frame: pl.DataFrame, wanted: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """The rows of an `annotated` frame that have one of the `wanted` names of each kind, and their baselines."""
    conditions = []
    for kind, texts in wanted.items():
        known = pl.concat(frame[name].unique(maintain_order=True) for name in _COLUMNS[kind]).drop_nulls().to_list()
        names = [name for text in texts for name in _meant(kind, text, list(dict.fromkeys(known)))]
        found = pl.any_horizontal(among(name, *names) for name in _COLUMNS[kind])
        conditions.append(found | col("is_baseline") if kind == "provider" else found)
    frame = frame.filter(conditions) if conditions else frame
    if frame.is_empty():
        asked = " and ".join(f"{kind} {', '.join(texts)}" for kind, texts in wanted.items())
        raise InputError(f"no row has {asked}")
    return frame


def _meant(kind: str, text: str, known: Sequence[str]) -> list[str]:
    """`text` is a name, a pattern with * or ?, or several of those with commas between."""
    if "," in text and fold(text) not in map(fold, known):
        return [name for part in text.split(",") for name in _meant(kind, part, known)]
    matching = [name for name in known if fnmatchcase(fold(name), fold(text))]
    return matching if matching and text not in known and {"*", "?"} & {*text} else [choose(kind, text, known)]

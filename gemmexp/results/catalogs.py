"""What rows record of their model's catalog: enough to tell two models of one name apart, and to name absent layers."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from gemmexp.results.frames import distinct, in_extra, mapped
from gemmexp.spec.canonical import canonical
from gemmexp.spec.identity import digest

if TYPE_CHECKING:
    from gemmexp.models.catalog import Catalog

_KEY = "model_layers"
_MOST_NAMED = 20
"""Every row repeats them, and a list of shapes can have thousands."""


@dataclass(frozen=True)
class Record:
    model: str
    run_id: str
    hash: str
    count: int
    names: list[str]
    kept: list[str]

    def absent(self, measured: Collection[str]) -> list[str]:
        """The layers of the sum that are not among `measured`. The last may only say how many more there are."""
        absent = [name for name in self.names if name not in measured]
        if (unnamed := self.count - len(measured) - len(absent)) > 0:
            absent.append(f"{unnamed:,} more" if absent else f"{unnamed:,} of its layers")
        return absent


def catalog_mark(catalog: "Catalog") -> dict[str, Any]:
    """For a row's `extra`. The count and the names are of the layers in the model's sum; `kept` has the others."""
    names = [name for name, layer in catalog.layers.items() if layer.count and not layer.keeps_16_bits]
    stored = catalog.model_dump(mode="json", exclude={"name": True, "layers": {"__all__": {"m"}}})
    shapes = canonical(type(catalog), stored)
    mark = {"hash": digest(shapes)[:6], "count": len(names), "names": names[:_MOST_NAMED]}
    kept = (getattr(layer, "kind", None) or name for name, layer in catalog.layers.items() if layer.keeps_16_bits)
    return {_KEY: mark | ({"kept": kinds} if (kinds := list(dict.fromkeys(kept))[:_MOST_NAMED]) else {})}


def model_names(frame: pl.DataFrame) -> pl.Series:
    """Where runs had different catalogs under one name, each name gets its catalog's hash."""
    hashes = {(record.model, record.run_id): record.hash for record in _records(frame)}
    catalogs = Counter(model for model, _ in {(model, mark) for (model, _), mark in hashes.items()})
    renamed = {key: f"{key[0]} #{mark}" for key, mark in hashes.items() if catalogs[key[0]] > 1}
    return mapped(frame, ("model", "run_id"), lambda *key: renamed.get(key, key[0])) if renamed else frame["model"]


def without_hash(model: str | None) -> str | None:
    """The name as it was run. recipe=checkpoint may cut a model into other layers, which gives it another hash."""
    return model and re.sub(r" #[0-9a-f]{6}$", "", model)


def never_run(results: pl.DataFrame, layers: pl.DataFrame) -> dict[str, str]:
    """For each model, the layers that `results` say it has, and that are not among `layers` at all."""
    measured = dict(distinct(layers, "model", "layer").group_by("model").agg("layer").iter_rows())
    # Where each block has layers of its own, the first names would all be of one kind.
    by_block = set(results["model"].filter(results["by_block"]).unique())
    records = (replace(each, names=[]) if name in by_block else each for name, each in catalog_records(results).items())
    absent = {record.model: record.absent(measured.get(record.model, ())) for record in records}
    return {model: ", ".join(f"{name} (not measured)" for name in names) for model, names in absent.items() if names}


def catalog_records(results: pl.DataFrame) -> dict[str, Record]:
    return {record.model: record for record in _records(results)}


def _records(frame: pl.DataFrame) -> Iterator[Record]:
    marked = distinct(frame, "model", "run_id", "extra")
    marked = marked.filter(pl.col("extra").cast(pl.String).str.contains(_KEY, literal=True))
    marked = marked.unique(["model", "run_id"], keep="first", maintain_order=True)
    for model, run_id, text in marked.with_columns(extra=in_extra(_KEY)).iter_rows():
        match {"kept": [], **json.loads(text)} if text and text.startswith("{") else None:
            case {"hash": str(mark), "count": int(count), "names": list(names), "kept": list(kept)}:
                yield Record(model, run_id, mark, count, list(map(str, names)), list(map(str, kept)))

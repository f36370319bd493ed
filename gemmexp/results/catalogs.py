"""What rows record of their model's catalog: enough to tell two models of one name apart, and to name absent layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gemmexp.results.columns import distinct_rows, firsts, group_ids, json_object, mentions, rows_of
from gemmexp.spec.canonical import canonical
from gemmexp.spec.identity import digest

if TYPE_CHECKING:
    from gemmexp.models.catalog import Catalog

_KEY = "model_layers"
_MOST_NAMED = 20
"""Every row repeats them, and a list of shapes can have thousands."""


@dataclass(frozen=True)
class _Record:
    model: str
    run_id: str
    hash: str
    count: int
    names: list[str]


def catalog_mark(catalog: "Catalog") -> dict[str, Any]:
    """For a row's `extra`. The count and the names are of the layers in the model's sum."""
    names = [name for name, layer in catalog.layers.items() if layer.count and not layer.keeps_16_bits]
    stored = catalog.model_dump(mode="json", exclude={"name": True, "layers": {"__all__": {"m"}}})
    shapes = canonical(type(catalog), stored)
    return {_KEY: {"hash": digest(shapes)[:6], "count": len(names), "names": names[:_MOST_NAMED]}}


def with_namesakes_told_apart(table: pa.Table) -> pa.Table:
    """Where runs had different catalogs under one name, each name gets its catalog's hash."""
    hashes = {(record.model, record.run_id): record.hash for record in _records(table)}
    catalogs = Counter(model for model, _ in {(model, mark) for (model, _), mark in hashes.items()})
    renamed = {key: f"{key[0]} #{mark}" for key, mark in hashes.items() if catalogs[key[0]] > 1}
    if not renamed:
        return table
    ids = group_ids(table, ["model", "run_id"])
    runs = rows_of(table.select(["model", "run_id"]).take(firsts(ids)))
    names = pa.array([renamed.get((run["model"], run["run_id"]), run["model"]) for run in runs], pa.string())
    column = names.dictionary_encode().take(ids).cast(table["model"].type)
    return table.set_column(table.column_names.index("model"), "model", column)


def never_run(results: pa.Table, layers: pa.Table) -> dict[str, str]:
    """For each model, the layers that `results` say it has, and that are not among `layers` at all."""
    measured: dict[str, set[str]] = defaultdict(set)
    for row in distinct_rows(layers, ["model", "layer"]):
        measured[row["model"]].add(row["layer"])
    texts = {}
    for model, record in {record.model: record for record in _records(results)}.items():
        absent = [name for name in record.names if name not in measured[model]]
        if (unnamed := record.count - len(measured[model]) - len(absent)) > 0:
            absent.append(f"{unnamed:,} more" if absent else f"{unnamed:,} of its layers")
        if absent:
            texts[model] = ", ".join(f"{name} (not measured)" for name in absent)
    return texts


def _records(table: pa.Table) -> Iterator[_Record]:
    marked = table.select(["model", "run_id", "extra"]).filter(mentions(table, "extra", _KEY))
    for row in rows_of(marked.take(firsts(group_ids(marked, ["model", "run_id"])))):
        match json_object(row["extra"], "extra").get(_KEY):
            case {"hash": str(mark), "count": int(count), "names": list(names)}:
                yield _Record(row["model"], row["run_id"], mark, count, list(map(str, names)))

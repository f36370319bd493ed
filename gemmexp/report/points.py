"""What the charts show: the standing measurements, in sets that may share a chart."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import polars as pl
from polars import col

from gemmexp.planning.ops import OPS
from gemmexp.report.document import Captions
from gemmexp.report.text import counted, listed, plain
from gemmexp.results.frames import KIND, ROW, first_of, lowest
from gemmexp.results.models import QUANTIZES, by_tokens
from gemmexp.results.ranking import AGE, CASE, SETTING, at
from gemmexp.results.schema import Row

MOST_SETS = 8
MOST_SHAPES = 24
MOST_POINTS = 6000
"""Of all sets together."""
MOST_OPTIONS = 4
"""A provider that ran with more sets of options is drawn with its fastest in each case."""

_CAPTIONED = ("model", "op", "variant", "tp", "microbatches", "bias", "grad_dtype", "seed")
_SHAPE = ("n", "k", "groups", "ep", "routing", "keeps_16_bits")
_SERIES = ("recipe", "formats", "out_dtype", "provider", "options")
_MEASURED = ("provider", "provider_options", "is_baseline", "emulated", "timestamp", "tied")
_FIGURES = ("median_us", "p20_us", "p80_us", "tflops", "gb_per_s", "speedup", "roofline_fraction")
_OF_TOKENS = [name for name, op in OPS.items() if op.tokens]
_MOST_LAYERS_NAMED = 2
_LONGEST_NAME_PART = 32


@dataclass(frozen=True)
class PointSet:
    name: str
    caption: str
    m_title: str
    points: list[Row]
    quantizes: bool


def point_sets(ranking: pl.DataFrame) -> tuple[list[PointSet], list[str]]:
    """The sets, and a sentence if some measurements were left out to keep the charts legible."""
    usable, captions = _measurements(ranking), Captions(ranking)
    places = ranking.select(
        *(*SETTING, *CASE, "formats", "keeps_16_bits", "layer_kind", "by_block", "comparison"),
        row="place",
        format_rel_l2=at("judged", "format_rel_l2"),
    )
    places = places.filter(ranking["is_place"]).join(usable, "comparison", "semi").sort("row")
    places = by_tokens(places).with_columns(set=first_of(*SETTING, *_CAPTIONED).rank("dense"), quantizes=QUANTIZES)
    dropped = len(
        places.filter(col("set") > MOST_SETS).select("comparison").join(usable.select("comparison"), "comparison")
    )
    sets: list[list[Row]] = []
    for labels in places.filter(col("set") <= MOST_SETS).partition_by("set"):
        chosen = _one_for_each_shape(labels, usable)
        kept = chosen.filter(col("shape") <= MOST_SHAPES).head(MOST_POINTS - sum(map(len, sets)))
        dropped += len(chosen) - len(kept)
        if len(kept):
            sets.append([captions.named(row) | {"bare_provider": row["provider"]} for row in kept.to_dicts()])
    found = [
        _point_set(name, rows, captions)
        for name, rows in zip(file_prefixes([rows[0] for rows in sets]), sets, strict=True)
    ]
    left_out = f"The charts leave out {counted(dropped, 'measurement')}; narrow the report to see them."
    return found, [left_out] if dropped else []


def _measurements(ranking: pl.DataFrame) -> pl.DataFrame:
    """`options` is null where a provider's fastest options stand for them all."""
    usable = ranking.select(
        *("row", "comparison", *_MEASURED, *_FIGURES), best="leads", share=at("leader", "time_us") / col("time_us")
    ).filter(ranking.select((col("standing") == ROW) & col("usable_us").is_not_null()).to_series())
    few = col("provider_options").n_unique().over("provider") <= MOST_OPTIONS
    usable = usable.with_columns(options=pl.when(few).then(col("provider_options").fill_null("{}")))
    if usable["options"].has_nulls():
        usable = usable.filter(lowest(col("median_us"), "comparison", "provider", "options") == ROW)
    return usable.with_columns(col("tied").any().over("comparison")).drop("row")


def _one_for_each_shape(labels: pl.DataFrame, usable: pl.DataFrame) -> pl.DataFrame:
    """Layers of equal shape become one, with all their names and the largest of their errors."""
    name = KIND.cast(pl.String).fill_null("")
    labels = labels.with_columns(
        col("format_rel_l2").max().over(*_SHAPE, "tokens", "recipe", "formats"),
        layers=name.unique(maintain_order=True).over(_SHAPE, mapping_strategy="join"),
        shape=first_of(*_SHAPE).rank("dense"),
    ).unique(["shape", "tokens", "recipe", "comparison"], keep="first", maintain_order=True)
    # Each place gets each measurement of its case, under whichever labels that was made.
    rows = labels.drop("row").join(usable, "comparison", maintain_order="left_right").with_row_index("row")
    # Each recipe has a baseline of its own, and one line stands for them all.
    rows = rows.with_columns(series=pl.when(~col("is_baseline")).then(first_of(*_SERIES, "is_baseline")))
    return rows.filter(lowest(AGE, "tokens", "shape", "series") == ROW).sort("shape", "row")


def file_prefixes(settings: Sequence[Row]) -> list[str]:
    """What tells each setting from the others, as the start of a file's name."""
    firsts = [row | {"data": PurePath((row["data"] or "").partition("#")[0]).stem} for row in settings]
    keys = [key for key in ("device", "timing", "data", *_CAPTIONED) if len({row.get(key) for row in firsts}) > 1]
    names, seen = [], Counter[str]()
    for row in firsts:
        parts = (row[key] if isinstance(row[key], str) else f"{key}{row[key]}" for key in keys if row[key] is not None)
        words = (re.sub(r"[^a-z0-9]+", "_", part.lower())[:_LONGEST_NAME_PART].strip("_") for part in parts)
        name = "".join(f"{word}-" for word in words if word)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}set{seen[name]}-")
    return names


def _point_set(name: str, rows: Sequence[Row], captions: Captions) -> PointSet:
    varying = [key for key in ("ep", "routing") if len({row[key] for row in rows} - {None}) > 1]
    typed = len({(row["recipe"], row["out_dtype"]) for row in rows}) > len({row["recipe"] for row in rows})
    points = [_point(row, varying, typed) for row in rows]
    recipes = {point["recipe"] for point in points if not point["keeps_16_bits"]} - {"baseline"}
    caption = captions.caption(rows[0], _CAPTIONED) + (f", recipe={recipes.pop()}" if len(recipes) == 1 else "")
    m_title = "M (tokens)" if rows[0]["op"] in _OF_TOKENS else "M (rows)"
    return PointSet(name, caption, m_title, points, rows[0]["quantizes"])


def _point(row: Row, varying: Sequence[str], typed: bool) -> Row:
    layers, sizes = listed(row["layers"], _MOST_LAYERS_NAMED), f"{row['n']}x{row['k']}"
    details = [counted(row["groups"], "expert")] if row["groups"] else []
    details += [f"{name}={row[name]}" for name in varying if row[name] is not None]
    details += ["stays 16-bit"] if row["keeps_16_bits"] else []
    recipe = f"{row['recipe']} to {row['out_dtype']}" if typed else row["recipe"]
    provider = row["provider"] if row["options"] else plain(f"{row['bare_provider']} (fastest options)")
    layers += "" if re.search(rf"(?<!\d){sizes}(?!\d)", layers) else f" {sizes}"
    figures = {name: row[name] for name in (*_FIGURES, "share", "format_rel_l2")}
    return {name: value if value is None or math.isfinite(value) else None for name, value in figures.items()} | {
        "shape": plain(", ".join([layers, *details])),
        "M": row["tokens"],
        "recipe": "baseline" if row["is_baseline"] else plain(recipe),
        "provider": provider + (" (emulated)" if row["emulated"] else ""),
        "candidate": row["provider"],
        "winner": row["provider"] if row["options"] else plain(row["bare_provider"]),
        **{name: row[name] for name in ("best", "tied", "keeps_16_bits")},
    }

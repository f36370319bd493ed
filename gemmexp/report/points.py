"""What the charts show: the standing measurements, in sets that may share a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
from polars import col

from gemmexp.report.document import Captions
from gemmexp.report.text import counted, plain
from gemmexp.results.frames import ROW, first_of, lowest
from gemmexp.results.models import QUANTIZES, by_tokens
from gemmexp.results.ranking import AGE, CASE, SETTING
from gemmexp.results.schema import Row

MOST_SETS = 8
MOST_SHAPES = 24
MOST_POINTS = 6000
"""Of all sets together."""

_CAPTIONED = ("model", "variant", "tp", "microbatches", "bias", "grad_dtype", "seed")
_SHAPE = ("layer", "n", "k", "groups", "ep", "routing")
_SERIES = ("recipe", "formats", "out_dtype", "provider", "provider_options")
_MEASURED = ("provider", "provider_options", "is_baseline", "emulated", "timestamp")
_FIGURES = ("median_us", "p20_us", "p80_us", "tflops", "gb_per_s", "speedup", "format_rel_l2", "roofline_fraction")


@dataclass(frozen=True)
class PointSet:
    caption: str
    points: list[Row]
    quantizes: bool


def point_sets(standings: pl.DataFrame) -> tuple[list[PointSet], list[str]]:
    """The sets, and a sentence if some measurements were left out to keep the charts legible."""
    usable = standings.select("contest", *_MEASURED, *_FIGURES, best="leads").filter(
        standings.select((col("standing") == ROW) & col("usable_us").is_not_null()).to_series()
    )
    places = standings.select(*SETTING, *CASE, "formats", "keeps_16_bits", "contest", row="place")
    places = places.filter(standings["is_place"]).join(usable, "contest", "semi").sort("row")
    places = by_tokens(places).with_columns(set=first_of(*SETTING, *_CAPTIONED).rank("dense"), quantizes=QUANTIZES)
    found: list[PointSet] = []
    captions = Captions(standings)
    dropped = len(places.filter(col("set") > MOST_SETS).select("contest").join(usable.select("contest"), "contest"))
    for labels in places.filter(col("set") <= MOST_SETS).partition_by("set"):
        # Each place gets each measurement of its case, under whichever labels that was made.
        rows = labels.drop("row").join(usable, "contest", maintain_order="left_right").with_row_index("row")
        # Each recipe has a baseline of its own, and one line stands for them all.
        series = pl.when(~col("is_baseline")).then(first_of(*_SERIES, "is_baseline"))
        rows = rows.with_columns(shape=first_of(*_SHAPE).rank("dense"), series=series)
        chosen = rows.filter(lowest(AGE, "tokens", "shape", "series") == ROW).sort("shape", "row")
        kept = chosen.filter(col("shape") <= MOST_SHAPES).head(MOST_POINTS - sum(len(each.points) for each in found))
        dropped += len(chosen) - len(kept)
        if not len(kept):
            continue
        named = [captions.named(row) for row in kept.to_dicts()]
        varying = [name for name in ("ep", "routing") if len({row[name] for row in named} - {None}) > 1]
        typed = len({(row["recipe"], row["out_dtype"]) for row in named}) > len({row["recipe"] for row in named})
        points = [_point(row, varying, typed) for row in named]
        found.append(PointSet(captions.caption(named[0], _CAPTIONED), points, named[0]["quantizes"]))
    left_out = f"The charts leave out {counted(dropped, 'measurement')}; report fewer runs at a time to see them."
    return found, [left_out] if dropped else []


def _point(row: Row, varying: Sequence[str], typed: bool) -> Row:
    experts = [counted(row["groups"], "expert")] if row["groups"] else []
    experts += [f"{name}={row[name]}" for name in varying if row[name] is not None]
    recipe = f"{row['recipe']} to {row['out_dtype']}" if typed else row["recipe"]
    return {name: row[name] if row[name] is None or math.isfinite(row[name]) else None for name in _FIGURES} | {
        "shape": plain(", ".join([f"{row['layer']} {row['n']}x{row['k']}", *experts])),
        "M": row["tokens"],
        "recipe": "baseline" if row["is_baseline"] else plain(recipe),
        "provider": row["provider"] + (" (emulated)" if row["emulated"] else ""),
        "best": row["best"],
        "keeps_16_bits": row["keeps_16_bits"],
    }

"""What the charts show: the standing measurements, in sets that may share a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gemmexp.report.document import Captions
from gemmexp.report.text import counted, plain
from gemmexp.results.columns import Indices, extra_is, flags, group_ids, least, pick, rows_of, tabulate
from gemmexp.results.models import by_tokens
from gemmexp.results.ranking import CASE, SETTING, Standings, ages, usable_times
from gemmexp.results.schema import Row

MOST_SETS = 8
MOST_SHAPES = 24
MOST_POINTS = 6000
"""Of all sets together."""

_CAPTIONED = ("model", "variant", "tp", "microbatches", "bias", "grad_dtype", "seed")
_SHAPE = ("layer", "n", "k", "groups", "ep", "routing")
_SERIES = ("recipe", "recipe_options", "out_dtype", "provider", "provider_options")
_MEASURED = ("provider", "provider_options", "is_baseline", "emulated", "timestamp")
_FIGURES = ("median_us", "p20_us", "p80_us", "tflops", "gb_per_s", "speedup", "format_rel_l2", "roofline_fraction")


@dataclass(frozen=True)
class PointSet:
    caption: str
    points: list[Row]
    quantizes: bool


def point_sets(standings: Standings) -> tuple[list[PointSet], list[str]]:
    """The sets, and a sentence if some measurements were left out to keep the charts legible."""
    table = standings.table
    usable = np.flatnonzero(standings.stands & ~np.isnan(usable_times(table)))
    measurements = np.bincount(standings.contest[usable], minlength=len(standings.leader))
    places = standings.places
    places = places[measurements[standings.contest[places]] > 0]
    marks = {"keeps_16_bits": extra_is(table, "keeps_16_bits")[places], "contest": standings.contest[places]}
    labels = by_tokens(tabulate(pick(table, (*SETTING, *CASE), places) | marks))
    sets = group_ids(labels, (*SETTING, *_CAPTIONED))
    found: list[PointSet] = []
    captions, dropped = Captions(table), int(measurements[standings.contest[places[sets >= MOST_SETS]]].sum())
    for number in range(min(sets.max(initial=-1) + 1, MOST_SETS)):
        rows = _measured_at(labels.filter(sets == number), standings, usable)
        shapes, is_baseline = group_ids(rows, _SHAPE), flags(rows, "is_baseline")
        # Each recipe has a baseline of its own, and one line stands for them all.
        series = np.where(is_baseline, 0, group_ids(rows, _SERIES) + 1)
        chosen = least(group_ids(rows, ["tokens"], shapes * (series.max() + 1) + series), ages(rows))
        kept = chosen[np.argsort(shapes[chosen], kind="stable")]
        kept = kept[shapes[kept] < MOST_SHAPES][: MOST_POINTS - sum(len(each.points) for each in found)]
        dropped += len(chosen) - len(kept)
        if not len(kept):
            continue
        named = [captions.named(row) for row in rows_of(rows.drop_columns("timestamp").take(kept))]
        varying = [name for name in ("ep", "routing") if len({row[name] for row in named} - {None}) > 1]
        typed = len({(row["recipe"], row["out_dtype"]) for row in named}) > len({row["recipe"] for row in named})
        points = [_point(row, varying, typed) for row in named]
        found.append(PointSet(captions.caption(named[0], _CAPTIONED), points, named[0]["op"] == "quantize"))
    left_out = f"The charts leave out {counted(dropped, 'measurement')}; report fewer runs at a time to see them."
    return found, [left_out] if dropped else []


def _measured_at(labels: pa.Table, standings: Standings, usable: Indices) -> pa.Table:
    """Each of these places with each measurement of its case, under whichever labels that was made."""
    places = pa.table({"place": np.arange(len(labels)), "contest": labels["contest"]})
    joined = places.join(pa.table({"row": usable, "contest": standings.contest[usable]}), "contest")
    joined = joined.sort_by([("place", "ascending"), ("row", "ascending")])
    place, row = joined["place"].to_numpy(), joined["row"].to_numpy()
    figures = pick(standings.table, (*_MEASURED, *_FIGURES), row)
    best = standings.leader[standings.contest[row]] == row
    return tabulate(pick(labels, labels.column_names, place) | figures | {"best": best})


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

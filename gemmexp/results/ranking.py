"""Who is fastest in each case, over any number of runs.

Baselines and profiled or failed rows never compete, and nothing is ranked across devices, timing policies or data.
"""

import zlib

import polars as pl
import pyarrow as pa
from polars import col

from gemmexp.results.catalogs import model_names
from gemmexp.results.frames import ROW, among, annotated, first_of, lowest, mapped
from gemmexp.results.schema import FAILURES, json_object
from gemmexp.results.statistics import DRIFT, clearly_faster
from gemmexp.results.store import frame_of
from gemmexp.spec.canonical import canonical_json

SETTING = ("device", "timing", "timing_options", "data")
"""Times are ranked and summed only where these columns agree."""

LABELS = ("model", "layer", "tp", "ep", "tokens", "routing", "recipe")
"""With the case, these tell one place in a model from another."""

CASE = (
    *("case_id", "op", "variant", "model", "layer", "layer_count", "tokens", "m", "n", "k", "groups", "tp", "ep"),
    *("routing", "microbatches", "bias", "out_dtype", "grad_dtype", "seed", "recipe", "recipe_options"),
)
CANDIDATE = ("provider", "provider_options")
FIGURES = (
    *("median_us", "p20_us", "p80_us", "tflops", "gb_per_s", "speedup", "speedup_low", "speedup_high"),
    *("kernel_rel_l2", "format_rel_l2", "format_max_abs"),
)
COLUMNS = (
    *(*SETTING, *CASE, *CANDIDATE, *FIGURES, "run_id", "timestamp", "experiment", "splits", "roofline_fraction"),
    *("provider_version", "is_baseline", "emulated", "status", "reason", "warnings", "extra", "samples_us"),
)
"""What a report reads."""

USABLE_US = pl.when(status="ok").then(
    pl.when(~col("profiled"), col("median_us") > 0, col("median_us").is_finite()).then("median_us")
)
"""The median, unless the row failed or ran under a profiler."""

AGE = -col("timestamp").fill_null(0)
PRECEDENCE = AGE - pl.when(among("status", "ok", *FAILURES), ~col("profiled")).then(1 << 62).otherwise(
    pl.when(among("status", "unavailable")).then(0).otherwise(1 << 61)
)
"""Lowest for the latest attempt. An environment that lacks a provider says nothing against one that measured it."""

FORMAT_ERRORS = ("format_rel_l2", "format_max_abs")

_CHECKED = among("status", "ok") & ~col("is_baseline")
_LAYER_MARKS = (
    *("format_token_median", "format_token_p99", "modules", "layer_kind", "model_layers", "checkpoint_recipes"),
    *("keeps_16_bits", "job_recipe", "shrunk"),
)
_LONGEST_SPLITS = 24
_PAIRS_AT_ONCE = 20_000


def best(table: pa.Table) -> pa.Table:
    """The fastest correct row of each case and layer, for each device model and timing policy.

    A provider's latest attempt at a case stands, under whichever layer's name. So one that has since failed is out.
    """
    places = _ranked(annotated(frame_of(table, COLUMNS[:-1]))).filter(col("is_place"), col("winner").is_not_null())
    places = places.sort("winner", maintain_order=True)
    rows, labels, judged = (table.take(places[name].to_arrow()) for name in ("winner", "row", "judged"))
    own = dict.fromkeys((*LABELS, "layer_count"), labels) | dict.fromkeys(FORMAT_ERRORS, judged)
    columns = {name: own.get(name, rows)[name] for name in table.column_names}
    if "extra" in columns and not places["judged"].equals(places["winner"]):
        merged = map(_with_own_marks, rows["extra"].to_pylist(), judged["extra"].to_pylist())
        columns["extra"] = pa.array(merged, table.field("extra").type)
    return pa.table(columns, schema=table.schema)


def _with_own_marks(winner: str | None, own: str | None) -> str | None:
    """The winner's `extra`, but for what that says of its layer."""
    if winner == own:
        return own
    marks = {key: value for key, value in json_object(winner, "extra").items() if key not in _LAYER_MARKS}
    return canonical_json(
        marks | {key: value for key, value in json_object(own, "extra").items() if key in _LAYER_MARKS}
    )


def _ranked(frame: pl.DataFrame) -> pl.DataFrame:
    """A `comparison` is a case in one setting, whatever its labels and runs, and a `place` is one under its labels.

    Of a candidate's rows in a comparison one is `standing`, and the fastest of those is the `leader`. A place's
    `winner` is its own row of the leader's measurement, if it has one. On a checkpoint's data each layer has its own
    format errors, so those come from `judged`: the winner if that is the place's own row, else its latest correct one.
    All six are row numbers.
    """
    frame = frame.with_row_index("row").with_columns(
        model=model_names(frame), routing=pl.coalesce("routing", mapped(frame, ["splits"], _splits_name))
    )
    return (
        frame.with_columns(comparison=first_of("work_id", *SETTING), order=PRECEDENCE, usable_us=USABLE_US)
        .with_columns(
            standing=lowest(col("order"), "comparison", *CANDIDATE, "is_baseline"),
            place=first_of("comparison", *LABELS),
        )
        .with_columns(competes=(col("standing") == ROW) & ~col("is_baseline"))
        .with_columns(time_us=pl.when("competes").then("usable_us"), current=_same_run("standing"))
        .with_columns(leader=lowest(col("time_us"), "comparison"), is_place=lowest(AGE, "place") == ROW)
        .with_columns(leads=col("current") & col("standing").eq_missing(col("leader")))
        .with_columns(own=pl.when("leads", col("usable_us").is_not_null()).then(ROW))
        .with_columns(col("own").max().over("place"), latest=lowest(pl.when(_CHECKED).then(AGE), "place"))
        .with_columns(winner=pl.coalesce("own", "leader"), judged=pl.coalesce("own", "latest", "leader"))
        .drop("order", "own", "latest")
    )


def ranking(frame: pl.DataFrame) -> pl.DataFrame:
    """An `annotated` frame, ranked. Each row has its comparison's `verdict` and `paired`, and says if it `tied`."""
    samples, frame = frame["samples_us"], _ranked(frame.drop("samples_us"))
    rival = col("time_us").is_not_null() & (col("leader") != ROW)
    pairs = frame.select("row", "leader", paired=rival & _interleaved("leader")).filter("paired")
    clear = pl.zeros(len(frame), pl.Boolean, eager=True)
    for some in pairs.iter_slices(_PAIRS_AT_ONCE):
        clear.scatter(some["row"], clearly_faster(*(_gathered(samples, some[side]) for side in ("leader", "row"))))
    # Samples of different runs do not pair up, so the lead must exceed both the drift and the samples' spread. The
    # baselines show whether one run had the slower machine.
    apart = pl.all_horizontal(
        col("time_us") > at("leader", "time_us") * (1 + DRIFT),
        col("p20_us") > at("leader", "p80_us"),
        at("leader", "speedup") > col("speedup") * (1 + DRIFT),
    ).fill_null(True)
    frame = frame.with_columns(
        rival=rival, same_run=_interleaved("leader"), rounds=samples.list.len().fill_null(0)
    ).with_columns(tied=col("rival") & ~pl.when("same_run").then(clear).otherwise(apart))
    unopposed = pl.when(col("leader").is_null()).then(0).when(~col("rival").any().over("comparison")).then(1)
    verdict = unopposed.when(col("tied").any().over("comparison")).then(2).otherwise(3)
    return frame.with_columns(
        verdict=pl.lit(pl.Series(["none", "only", "tie", "winner"], dtype=pl.Categorical)).gather(verdict),
        paired=~(col("rival") & ~col("same_run")).any().over("comparison"),
    ).drop("rival", "same_run")


def at(rows: str, name: str) -> pl.Expr:
    """The column `name` at the row numbers in the column `rows`. Only for the whole ranking."""
    return col(name).gather(col(rows))


OWN_VERDICT = pl.when(col("leads") | col("current") & at("standing", "tied")).then("verdict")
"""The comparison's verdict for its leader and those tied with it, and null for the rest."""


def _same_run(rows: str) -> pl.Expr:
    return col("run_id").eq_missing(at(rows, "run_id"))


def _interleaved(rows: str) -> pl.Expr:
    """Providers in different environments take turns case by case, so their samples do not pair up."""
    return _same_run(rows) & col("python").eq_missing(at(rows, "python"))


def _gathered(samples: pl.Series, rows: pl.Series) -> pl.Series:
    """A gather from the whole column would copy all of it."""
    start, end = rows.sort()[[0, -1]]
    return samples[start : end + 1].gather(rows - start)


def _splits_name(splits: str | None) -> str | None:
    """Recorded splits have no `routing`, which is what tells one spread of the rows from another in a summary."""
    if splits is None or len(splits) <= _LONGEST_SPLITS:
        return splits
    return f"{splits[: _LONGEST_SPLITS - 10].rpartition(',')[0]},... #{zlib.crc32(splits.encode()) >> 8:06x}"

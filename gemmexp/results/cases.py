"""The ranking as tables: every row with its verdict, and the best provider of each case and layer."""

import polars as pl
from polars import col

from gemmexp.results.frames import KIND, among, distinct, looked_up, mapped
from gemmexp.results.ranking import CANDIDATE, CASE, FIGURES, FORMAT_ERRORS, LABELS, OWN_VERDICT, SETTING
from gemmexp.results.schema import FAILURES, option_names
from gemmexp.results.statistics import FEWEST_ROUNDS

FAILED = among("status", "unsupported", *FAILURES)
"""The lines of `best_providers` whose case was tried, and that no provider could run."""

WORKING = ("row", "winner", "work_id", "formats", "job_recipe", "layer_kind", "by_block", "judged", "failed")
"""Columns that summaries pass on to each other, and that no report shows."""


def judged_rows(ranking: pl.DataFrame) -> pl.DataFrame:
    return ranking.select(
        *("run_id", *SETTING, *CASE, *CANDIDATE, "is_baseline", "emulated", "status", col("leads").alias("best")),
        *(OWN_VERDICT, "paired", *FIGURES, "reason", "warnings"),
    )


def best_providers(ranking: pl.DataFrame) -> pl.DataFrame:
    """A line for each case and layer. Where nothing was measured, the provider is null and `status` says why.

    A speedup from too few rounds has no interval here, so that no summary takes it for sure.
    """
    labels = (*SETTING, *CASE, "keeps_16_bits", col("shrinking").is_not_null().alias("shrunk"))
    marks = (*WORKING[:-1], "comparison", "verdict", "paired")
    places = ranking.select(*labels, *marks, "place", "is_place").filter("is_place").sort("place")
    won = ranking.select("status", *CANDIDATE, "emulated", *FIGURES, "run_id", "rounds")[places["winner"]]
    won = won.with_columns(ranking.select(FORMAT_ERRORS)[places["judged"]])
    others = ranking.select("comparison", "status", *CANDIDATE, "competes", "tied").filter("competes")
    nearness = pl.when(among("status", *FAILURES)).then(0).when(status="unsupported").then(1).otherwise(2)
    excuses = (
        others.filter(~among("status", "ok")).sort(nearness, maintain_order=True).unique("comparison", keep="first")
    )
    names, tied = option_names(distinct(ranking, *CANDIDATE).rows(), "provider_options"), others.filter("tied")
    tied = tied.with_columns(tied_with=mapped(tied, CANDIDATE, lambda *pair: names[pair]).cast(pl.String))
    tied = tied.group_by("comparison").agg("tied_with")
    places = looked_up(places.hstack(won), excuses.select("comparison", excuse="status"), "comparison")
    places = looked_up(places, tied.with_columns(col("tied_with").list.join(", ")), "comparison")
    return places.with_columns(
        pl.when(col("rounds") >= FEWEST_ROUNDS).then(col("speedup_low", "speedup_high")),
        status=pl.coalesce("status", "excuse"),
    ).select(
        *(*SETTING, *CASE, "keeps_16_bits", "shrunk", "status", *CANDIDATE, "verdict", "tied_with", "paired"),
        *("emulated", *FIGURES, "run_id", *WORKING[:-1]),
    )


def kept_16_bit(best: pl.DataFrame) -> pl.DataFrame:
    """The blocks' layers of one kind share a line."""
    kept, keys = best.filter("keeps_16_bits").with_columns(layer=KIND), ("work_id", *SETTING, *LABELS)
    count = pl.when("by_block").then(col("layer_count").sum().over(keys)).otherwise("layer_count")
    return kept.with_columns(layer_count=count).unique(keys, keep="first", maintain_order=True)

"""How each provider did over an experiment, and how one did against all the others. Equal shapes count once."""

import polars as pl
from polars import col

from gemmexp.results.frames import ROW, among, first_of, looked_up
from gemmexp.results.ranking import CANDIDATE, CASE, SETTING, at

_SHOWN = (*SETTING, "experiment", "op", "variant", "routing", "recipe", "recipe_options")
_SCOPE = (*_SHOWN[:-1], "formats")
"""A mean is taken over the cases that agree in these columns."""


def provider_summary(ranking: pl.DataFrame) -> pl.DataFrame:
    """A provider that was unavailable throughout has no line."""
    own = [at("standing", name) for name in ("time_us", "speedup", "emulated", "tied", "status")]
    rows = ranking.select(
        col("row", "comparison", *CANDIDATE, "is_baseline", "verdict", "paired"),
        *own,
        scope=first_of(*_SCOPE),
        leads=col("standing").eq_missing(col("leader")),
        best_us=at("leader", "time_us"),
    )
    cases = rows.group_by("scope").agg(cases=col("comparison").n_unique())
    rows = rows.filter(~col("is_baseline"), pl.struct("scope", "comparison", *CANDIDATE).is_first_distinct())
    timed = col("time_us").is_not_null()
    lines = rows.with_columns(
        measured=timed,
        wins=col("leads") & among("verdict", "winner"),
        ties=col("leads") & among("verdict", "tie") | col("tied"),
        speedup=_log(pl.when(timed).then("speedup")),
        of_best=_log(col("best_us") / col("time_us")),
        paired=col("paired") | ~timed,
        emulated=col("emulated") & timed,
        available=~among("status", "unavailable"),
    ).group_by("scope", *CANDIDATE, maintain_order=True)
    summary = lines.agg(
        *(ROW.first(), col("measured", "wins", "ties").sum(), col("speedup", "of_best").mean().exp()),
        *(col("paired").all(), col("emulated", "available").any()),
    )
    summary = looked_up(summary.filter("available").sort("scope", "row"), cases, "scope")
    figures = ("cases", "measured", "wins", "ties", "speedup", "of_best", "paired", "emulated")
    return ranking.select(_SHOWN)[summary["row"]].hstack(summary.select(*CANDIDATE, *figures))


def versus_cases(ranking: pl.DataFrame, provider: str) -> pl.DataFrame:
    """`provider` against the fastest other one, in each case that it was asked. A ratio above 1 is in its favour."""
    ranked = ranking.select("comparison", *CANDIDATE, "status", "emulated", "time_us", "run_id", "competes")
    ranked = ranked.filter("competes").sort("time_us", nulls_last=True, maintain_order=True)
    own = among("provider", provider)
    mine = ranked.filter(own).unique("comparison", keep="first")
    rivals = ranked.filter(~own, col("time_us").is_not_null()).unique("comparison", keep="first")
    rivals = rivals.select("comparison", rival="provider", rival_us="time_us", rival_run="run_id")
    firsts = ranking.select(pl.struct(*_SCOPE, "comparison").is_first_distinct()).to_series()
    cases = ranking.select(*SETTING, "experiment", *CASE, "formats", "comparison").filter(firsts)
    cases = looked_up(looked_up(cases, mine, "comparison").filter("competes"), rivals, "comparison")
    ratio = col("rival_us") / col("time_us")
    return cases.select(
        *(*SETTING, "experiment", *CASE, *CANDIDATE, "status", "emulated", col("time_us").alias("median_us")),
        *("rival", "rival_us", "formats"),
        ratio=ratio,
        paired=col("run_id").eq_missing(col("rival_run")) | ratio.is_null(),
    )


def versus_summary(cases: pl.DataFrame) -> pl.DataFrame:
    """From `versus_cases`: the geometric mean of the ratios, and the case with the lowest."""
    worst = col("ratio", "layer", "m", "n", "k", "groups", "rival", "case_id").get(col("ratio").arg_min())
    return cases.group_by(_SCOPE, maintain_order=True).agg(
        col("recipe_options", "provider").first(),
        pl.len().alias("cases"),
        col("ratio").count().alias("compared"),
        _log(col("ratio")).mean().exp().alias("ratio"),
        worst.name.prefix("worst_"),
        col("paired").all(),
        col("emulated").any(),
    )


def _log(values: pl.Expr) -> pl.Expr:
    return pl.when(values > 0).then(values.log())

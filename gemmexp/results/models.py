"""A model's linear layers, summed for each token count and recipe."""

import polars as pl
from polars import col

from gemmexp.planning.ops import ON_TOKENS, OPS
from gemmexp.results.cases import FAILED
from gemmexp.results.catalogs import never_run
from gemmexp.results.frames import KIND, ROW, among, first_of, looked_up, mapped
from gemmexp.results.ranking import SETTING
from gemmexp.spec.values import CHECKPOINT, SYNTHETIC_DATA

QUANTIZES = among("op", *(name for name, op in OPS.items() if op.quantizer))
_ROUTED = among("op", *(name for name, op in OPS.items() if op.experts and op.linear)) & col("tokens").is_not_null()
IN_A_SUM = among("op", *(name for name, op in OPS.items() if op.linear))

_DENSE_OP = next(name for name, op in OPS.items() if op.tokens and op.linear)
MODEL_SETTING = (*SETTING, "model", "variant", "tp", "microbatches", "bias", "grad_dtype", "seed")
_QUESTION = (*MODEL_SETTING, "tokens")
_RECIPE = ("recipe", "formats", "out_dtype")
EXPERTS = ("ep", "groups", "routing")


def by_tokens(frame: pl.DataFrame) -> pl.DataFrame:
    """`tokens` falls back on m, and routed experts are labelled like their model's dense layers."""
    dense = mapped(frame, ["variant"], lambda name: ON_TOKENS.get(name, name))
    return frame.with_columns(
        variant=pl.when(_ROUTED).then(dense).otherwise("variant"),
        op=pl.when(_ROUTED).then(pl.lit(_DENSE_OP, pl.Categorical)).otherwise("op"),
        tokens=pl.coalesce("tokens", "m"),
        microbatches=pl.when(~_ROUTED).then("microbatches"),
        routed=_ROUTED,
    )


def with_experts(lines: pl.DataFrame) -> pl.DataFrame:
    """`by_tokens`, with `routed` for all layers that have experts. Under op=grouped a dense layer is one group."""
    return by_tokens(lines).with_columns(routed=col("routed") | (col("groups") > 1).fill_null(False))


def model_layers(best: pl.DataFrame) -> pl.DataFrame:
    """The lines of `best_providers` that are part of a model's step. A training run of one layer is no model."""
    in_model = IN_A_SUM & col("model").is_not_null() & col("layer_count").is_not_null()
    lines = with_experts(best.filter(in_model))
    return lines.filter(among("op", _DENSE_OP) | (col("layer").n_unique().over("model") > 1))


def model_totals(best: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """From `best_providers` of `results`. With a layer missing there is no total, which would flatter the recipe.

    `failed` says that a layer was tried in vain, and not merely left out.
    """
    parts = _terms(model_layers(_by_job(best.filter(~col("keeps_16_bits")), results)))
    # Results from shrunk and full sizes must not be added up.
    parts = parts.with_columns(ambiguous=pl.len().over("sum", "layer") > 1, failed=FAILED)
    parts = parts.with_columns(spent_us=pl.when(~col("ambiguous")).then(col("median_us") * col("layer_count")))
    timed = col("spent_us").is_not_null()
    # Each layer's speedup is over the baseline that ran beside it, so the drift between jobs cancels.
    speedups = col("speedup", "speedup_low")
    parts = parts.with_columns(speedups * col("spent_us"), name=pl.when(timed).then(col("kind").cast(pl.String)))
    totals = parts.group_by("sum", maintain_order=True).agg(
        *(col(*_QUESTION, *_RECIPE, "recipe_options", *EXPERTS).first(), col("format_rel_l2").max()),
        pl.when(speedups.count() == pl.len()).then(speedups.sum()),
        col("name").unique(maintain_order=True).alias("layers"),
        *(col("paired").all(), col("failed", "emulated", "shrunk").any()),
        spent_us=pl.when(timed.any()).then(col("spent_us").sum()),
    )
    totals = looked_up(totals, _gaps(parts), "sum")
    absent = mapped(totals, ["model"], never_run(results, parts).get).cast(pl.String)
    totals = totals.with_columns(
        missing=pl.concat_str("gaps", absent, separator=", ", ignore_nulls=True), layers=col("layers").list.join(", ")
    ).with_columns(col("missing", "layers").replace("", None))
    whole = col("missing").is_null()
    totals = _with_errors_on_other_data(totals, best).with_row_index("row")
    return (
        totals.with_columns(
            pl.when(whole).then(speedups / col("spent_us")).name.keep(),
            time_us=pl.when(whole).then("spent_us"),
            partial_us=pl.when(~whole).then("spent_us"),
            synthetic=among("data", *SYNTHETIC_DATA),
        )
        .sort(first_of(*MODEL_SETTING), "tokens", -col("speedup"), "time_us", nulls_last=True, maintain_order=True)
        .select(
            *(*_QUESTION, "recipe", "recipe_options", "out_dtype", *EXPERTS, "time_us", speedups, "format_rel_l2"),
            *("synthetic", "outliers_rel_l2", "real_rel_l2", "layers", "missing", "partial_us", "paired"),
            *("emulated", "shrunk", "failed", "formats"),
        )
    )


def _by_job(best: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """A job with recipe=checkpoint has a sum of its own, whatever its layers' formats. Another may share its cases."""
    if not (stored := results.select(among("job_recipe", CHECKPOINT)).to_series()).any():
        return best
    places = results["place"][best["row"]]
    named, own = (best.filter(places.is_in(results["place"].filter(each).implode())) for each in (~stored, stored))
    names = {"recipe": CHECKPOINT, "recipe_options": "{}", "formats": "{}"}
    return pl.concat([named, own.with_columns(**{key: pl.lit(names[key], pl.Categorical) for key in names})])


def _terms(layers: pl.DataFrame) -> pl.DataFrame:
    """The terms of all sums, each with its `sum` and that sum's experts.

    Dense layers are the same however the experts are shared out and routed, so they go into each such sum.
    """
    figures = ("layer", "layer_count", "median_us", "speedup", "speedup_low", "format_rel_l2", "status")
    layers = layers.select(
        *(*_QUESTION, *_RECIPE, "recipe_options", *figures, "paired", "emulated", "shrunk", "routed", "work_id"),
        pl.when("routed").then(col(EXPERTS)),
        kind=KIND,
    ).with_row_index("row")
    layers = layers.with_columns(job=first_of(*_QUESTION, *_RECIPE))
    # Under one ep, layers may still differ in their experts or batches.
    most_groups = col("groups").max().over("job", "ep", "routing")
    layers = layers.with_columns(groups=pl.when(col("ep").is_null()).then("groups").otherwise(most_groups))
    layers = layers.filter(pl.struct("job", "routed", *EXPERTS, "layer", "work_id").is_first_distinct())
    routed = layers.filter("routed")
    setups = routed.select("job", *EXPERTS).unique(maintain_order=True)
    dense = layers.filter(~col("routed")).drop(EXPERTS).join(setups, "job", "left", maintain_order="left_right")
    terms = pl.concat([dense, routed], how="diagonal").sort(ROW, maintain_order=True).drop("row").with_row_index("row")
    return terms.with_columns(sum=first_of("job", *EXPERTS))


def _gaps(parts: pl.DataFrame) -> pl.DataFrame:
    """For each sum, the layers that its model has anywhere in these results but that it lacks, each with the cause."""
    sums, known = (parts.select("model", name).unique(maintain_order=True) for name in ("sum", "layer"))
    found = parts.select("sum", "layer", "ambiguous", "status", "spent_us").unique(["sum", "layer"], keep="first")
    gaps = looked_up(sums.join(known, "model", maintain_order="left_right"), found, "sum", "layer")
    status = col("status").cast(pl.String).fill_null("not measured")
    cause = pl.when("ambiguous").then(pl.lit("several shapes")).otherwise(status)
    gaps = gaps.filter(col("spent_us").is_null())
    gaps = gaps.select("sum", gaps=pl.format("{} ({})", col("layer").cast(pl.String).fill_null(""), cause))
    return gaps.group_by("sum").agg("gaps").with_columns(col("gaps").list.join(", "))


def _with_errors_on_other_data(totals: pl.DataFrame, best: pl.DataFrame) -> pl.DataFrame:
    """The recipe's largest error on each kind of data: on this model's layers, or else on any that were run."""
    keys, real = ("recipe", "formats", "model"), ~among("data", *SYNTHETIC_DATA) & col("data").is_not_null()
    for name, data in {"outliers_rel_l2": among("data", "outliers"), "real_rel_l2": real}.items():
        errors = best.filter(data, ~QUANTIZES, ~col("keeps_16_bits"))
        totals = looked_up(totals, errors.group_by(keys).agg(near=col("format_rel_l2").max()), *keys)
        totals = looked_up(totals, errors.group_by(keys[:2]).agg(far=col("format_rel_l2").max()), *keys[:2])
        totals = totals.with_columns(pl.coalesce("near", "far").alias(name))
    return totals

"""A model's linear layers, summed for each token count and recipe."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gemmexp.planning.ops import ON_TOKENS
from gemmexp.results.cases import failed
from gemmexp.results.catalogs import never_run
from gemmexp.results.columns import (
    Floats,
    Indices,
    among,
    count,
    firsts,
    flags,
    group_ids,
    largest,
    listed,
    mapped,
    numbers,
    pick,
    tabulate,
)
from gemmexp.results.ranking import SETTING
from gemmexp.spec.values import SYNTHETIC_DATA

_QUESTION = (*SETTING, "model", "variant", "tp", "bias", "seed", "tokens")
_RECIPE = ("recipe", "recipe_options", "out_dtype")
_EXPERTS = ("ep", "groups", "routing")


def by_tokens(table: pa.Table) -> pa.Table:
    """`tokens` falls back on m, and routed experts are labelled like their model's dense layers."""
    routed = among(table, "op", "grouped") & ~np.isnan(numbers(table, "tokens"))
    twins = mapped(table["variant"], lambda name: ON_TOKENS.get(name, name))
    changed = {
        "variant": pc.if_else(routed, twins.cast(pa.string()), table["variant"].cast(pa.string())),
        "tokens": pc.coalesce(table["tokens"], table["m"]),
        "microbatches": pc.if_else(routed, None, table["microbatches"]),
        "routed": routed,
    }
    return tabulate(dict(zip(table.column_names, table.columns, strict=True)) | changed)


def model_totals(best: pa.Table, results: pa.Table) -> pa.Table:
    """From `best_providers` of `results`. With a layer missing there is no total, which would flatter the recipe.

    `failed` says that a layer was tried in vain, and not merely left out.
    """
    layers = by_tokens(best)
    in_model = (among(layers, "op", "gemm") | flags(layers, "routed")) & layers["model"].is_valid().to_numpy()
    layers = layers.filter(in_model & ~flags(layers, "keeps_16_bits") & ~np.isnan(numbers(layers, "layer_count")))
    rows, experts, ids = _members(layers)
    parts, heads = layers.take(rows), firsts(ids)
    names = group_ids(parts, ["layer"], ids)
    # Results from shrunk and full sizes must not be added up.
    ambiguous = np.bincount(names)[names] > 1
    spent_us = np.where(ambiguous, np.nan, numbers(parts, "median_us") * numbers(parts, "layer_count"))
    timed = ~np.isnan(spent_us)
    gaps = _missing(parts, ids, names, np.where(ambiguous, 2, ~timed))
    absent = mapped(parts["model"].take(heads), never_run(results, parts).get).cast(pa.string())
    missing = pc.coalesce(pc.binary_join_element_wise(gaps, absent, ", "), gaps, absent)
    whole = missing.is_null().to_numpy(zero_copy_only=False)

    def total(values: Floats) -> Floats:
        return np.where(count(ids, timed) > 0, np.bincount(ids[timed], values[timed], minlength=len(heads)), np.nan)

    time_us = np.where(whole, total(spent_us), np.nan)
    # Each layer's speedup is over the baseline that ran beside it, so the drift between jobs cancels.
    speedups = {name: total(spent_us * numbers(parts, name)) / time_us for name in ("speedup", "speedup_low")}
    totals = tabulate(
        pick(parts, (*_QUESTION, *_RECIPE), heads)
        | pick(layers, _EXPERTS, experts[heads])
        | {"time_us": time_us, **speedups, "format_rel_l2": largest(ids, numbers(parts, "format_rel_l2"))}
        | {"synthetic": among(parts, "data", *SYNTHETIC_DATA)[heads]}
        | _errors_on_other_data(best, parts.take(heads))
        | {"layers": listed(ids[timed], parts["layer"].filter(timed), len(heads)), "missing": missing}
        | {"partial_us": np.where(whole, np.nan, total(spent_us))}
        | {"paired": count(ids, ~flags(parts, "paired")) == 0, "failed": count(ids, failed(parts)) > 0}
        | {name: count(ids, flags(parts, name)) > 0 for name in ("emulated", "shrunk")}
    )
    question = group_ids(totals, [name for name in _QUESTION if name != "tokens"])
    return totals.take(np.lexsort((time_us, -speedups["speedup"], numbers(totals, "tokens"), question)))


def _members(layers: pa.Table) -> tuple[Indices, Indices, Indices]:
    """The terms of all sums: each one's row, the row that describes its sum's experts, and its sum's number.

    Dense layers are the same however the experts are shared out and routed, so they go into each such sum.
    """
    jobs, routed = group_ids(layers, (*_QUESTION, *_RECIPE)), flags(layers, "routed")
    setups = group_ids(layers, _EXPERTS, jobs * 2 + routed)
    setup_rows = firsts(setups)
    experts = setup_rows[routed[setup_rows]]
    terms = firsts(group_ids(layers, ("layer", "case_id"), np.where(routed, setups * 2 + 1, jobs * 2)))
    dense, sparse = terms[~routed[terms]], terms[routed[terms]]
    spread = pa.table({"job": jobs[dense], "row": dense}).join(pa.table({"job": jobs[experts], "of": experts}), "job")
    rows = np.append(spread["row"].to_numpy(), sparse)
    of = np.append(spread["of"].fill_null(-1).to_numpy(), setup_rows[setups[sparse]])
    order = np.lexsort((of, rows))
    rows, of = rows[order], of[order]
    return rows, of, group_ids(pa.table({"job": jobs[rows], "of": of}), ("job", "of"))


def _missing(parts: pa.Table, ids: Indices, names: Indices, faults: Indices) -> pa.Array:
    """For each sum, the layers that its model has anywhere in these results but that it lacks, each with the cause."""
    models, layer_ids = group_ids(parts, ["model"]), group_ids(parts, ["layer"])
    heads, known, present = firsts(ids), firsts(group_ids(parts, ["layer"], models)), firsts(names)
    sums = pa.table({"sum": np.arange(len(heads)), "model": models[heads]})
    wanted = sums.join(pa.table({"model": models[known], "layer": layer_ids[known], "known": known}), "model")
    found = pa.table({"sum": ids[present], "layer": layer_ids[present], "row": present, "fault": faults[present]})
    gaps = wanted.join(found, ["sum", "layer"]).filter(pc.field("fault").is_null() | (pc.field("fault") > 0))
    gaps = gaps.sort_by("known")
    status = parts["status"].take(gaps["row"]).cast(pa.string()).fill_null("not measured")
    causes = pc.if_else(pc.equal(gaps["fault"].fill_null(0), 2), "several shapes", status)
    layer = parts["layer"].take(gaps["known"]).cast(pa.string()).fill_null("")
    return listed(gaps["sum"].to_numpy(), pc.binary_join_element_wise(layer, " (", causes, ")", ""), len(heads))


def _errors_on_other_data(best: pa.Table, sums: pa.Table) -> dict[str, Floats]:
    """The recipe's largest error on each kind of data: on this model's layers, or else on any that were run."""
    keys = ("recipe", "recipe_options", "model")
    both = pa.concat_tables([best.select(keys), sums.select(keys)])
    own, any_model = group_ids(both, keys), group_ids(both, keys[:2])
    products = ~among(best, "op", "quantize") & ~flags(best, "keeps_16_bits")
    real = ~among(best, "data", *SYNTHETIC_DATA) & best["data"].is_valid().to_numpy()
    columns = {}
    for name, data in {"outliers_rel_l2": among(best, "data", "outliers"), "real_rel_l2": real}.items():
        errors = np.append(np.where(products & data, numbers(best, "format_rel_l2"), np.nan), [np.nan] * len(sums))
        near, far = (largest(ids, errors)[ids[len(best) :]] for ids in (own, any_model))
        columns[name] = np.where(np.isnan(near), far, near)
    return columns

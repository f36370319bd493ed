"""From the ranking to a study of each model in each setting."""

import glob
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl
from polars import col

from gemmexp.advice.study import UNCHANGED, Candidate, Layer, Option, Study
from gemmexp.advice.whole_layers import WHOLE_OP, whole_setting, with_whole_layers
from gemmexp.planning.ops import OPS
from gemmexp.report.document import Captions
from gemmexp.results.catalogs import Record, catalog_records
from gemmexp.results.crossovers import FROM_16_BITS
from gemmexp.results.frames import ROW, among, first_of, looked_up
from gemmexp.results.models import EXPERTS, IN_A_SUM, MODEL_SETTING, with_experts
from gemmexp.results.ranking import SETTING
from gemmexp.results.schema import Row, json_object
from gemmexp.spec.values import CHECKPOINT

_WITH_QUANTIZATION = {
    gemm: name
    for op in OPS.values()
    for name, each in reversed(list(op.variants.items()))
    if each.layer
    for gemm in each.gemms or ()
}
_USUAL_MODULES = {
    "qkv": ("q_proj", "k_proj", "v_proj"),
    "qkv_a": ("q_a_proj", "kv_a_proj_with_mqa"),
    "kv_a": ("kv_a_proj_with_mqa",),
    **{name: (f"{name}_proj",) for name in ("q", "q_b", "kv_b", "o")},
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "shared_gate_up": ("shared_expert*.gate_proj", "shared_expert*.up_proj"),
    "shared_down": ("shared_expert*.down_proj",),
}
"""For a catalog that was not read from modelling code."""


def studies(ranking: pl.DataFrame, best: pl.DataFrame, most_tokens: int | None = None) -> Iterator[Study]:
    """From `best_providers` of the ranking. Those may have the column `command`.

    `most_tokens` keeps that many token counts of each study, evenly spread.
    """
    lines, captions = _lines(best), Captions(ranking)
    records = catalog_records(ranking)
    commands = _provider_commands(ranking)
    whole_lines = best.filter(op=WHOLE_OP).with_columns(routed=True, listed=True, bare=False)
    wholes = list(map(captions.named, _with_details(whole_lines, ranking).sort("timestamp").to_dicts()))
    for question in lines.partition_by("question"):
        counts = question["tokens"].unique().sort()
        if most_tokens and len(counts) > most_tokens:
            kept = counts[[round(step * (len(counts) - 1) / (most_tokens - 1)) for step in range(most_tokens)]]
            question = question.filter(col("tokens").is_in(kept.implode()))
        rows = [row | {"own_name": row["recipe"]} for row in _with_details(question, ranking).to_dicts()]
        for part in _by_routing([captions.named(row) for row in rows]):
            setting = {name: part[0][name] for name in MODEL_SETTING} | _experts(part)
            caption = captions.caption(setting, (*MODEL_SETTING[len(SETTING) :], *EXPERTS))
            study = _study(setting, caption, part, records.get(setting["model"]), commands)
            yield with_whole_layers(study, _whole_layers(whole_setting(setting), wholes))


def _whole_layers(setting: Row, rows: Sequence[Row]) -> list[Layer]:
    layers: dict[tuple[str, int, int], list[Row]] = {}
    for row in rows:
        if (row | {"groups": _setup(row)[1]}).items() >= setting.items():
            layers.setdefault((row["layer"], row["n"], row["k"]), []).append(row)
    return [_layer(name, found) for (name, _, _), found in layers.items()]


def _absent(record: Record | None, rows: Sequence[Row]) -> list[str]:
    if not record:
        return []
    kinds = {row["layer_kind"] or row["layer"] for row in rows}
    summed = {row["layer"] for row in rows if not row["keeps_16_bits"]}
    return [*(kind for kind in record.kept if kind not in kinds), *record.absent(summed)]


def _provider_commands(ranking: pl.DataFrame) -> list[str]:
    if "command" not in ranking.columns:
        return []
    tried = ranking.filter(~col("is_baseline"), ~among("status", "unavailable")).sort("timestamp")
    return tried.unique("provider", keep="last", maintain_order=True)["command"].drop_nulls().to_list()


def _lines(best: pl.DataFrame) -> pl.DataFrame:
    """Times without the activations' quantization would flatter a recipe, so such rows only say what the layers are."""
    lines = with_experts(best.filter(IN_A_SUM, col("tokens").is_not_null() | col("m").is_not_null()))
    lines = lines.with_columns(bare=~FROM_16_BITS, listed=col("layer_count").is_not_null())
    lines = lines.filter(
        ~col("bare") | col("bare").all().over(*SETTING, "model", "tp"),
        col("listed") | ~col("listed").any().over("model"),
    ).with_columns(
        pl.when(~col("bare")).then(col("microbatches", "grad_dtype")),
        col("variant").cast(pl.String).replace(_WITH_QUANTIZATION),
    )
    return lines.with_columns(question=first_of(*MODEL_SETTING))


def _with_details(lines: pl.DataFrame, ranking: pl.DataFrame) -> pl.DataFrame:
    own = ranking.select("comparison", "timestamp", "shrinking", "extra", pl.selectors.matches("^command$"))
    lines = lines.hstack(own[lines["row"]]).with_columns(errors=ranking["extra"][lines["judged"]])
    baselines = ranking.select("comparison", "is_baseline", "standing", "row", baseline_us="usable_us")
    baselines = baselines.filter("is_baseline", col("standing") == ROW).unique("comparison")
    return looked_up(lines, baselines.select("comparison", "baseline_us"), "comparison")


def _by_routing(rows: Sequence[Row]) -> list[list[Row]]:
    """The dense layers go with each way of sharing out and routing the experts. Uniform routing yields to any other."""
    setups = dict.fromkeys(_setup(row) for row in rows if row["routed"])
    routed = {(ep, groups) for ep, groups, routing in setups if routing != "uniform"}
    kept = [setup for setup in setups if setup[2] != "uniform" or setup[:2] not in routed]
    return [[row for row in rows if not row["routed"] or _setup(row) == setup] for setup in kept] or [list(rows)]


def _setup(row: Row) -> tuple[int | None, int | None, str | None]:
    return row["ep"], None if row["ep"] else row["groups"], row["routing"]


def _experts(rows: Sequence[Row]) -> Row:
    return dict(zip(EXPERTS, next((_setup(row) for row in rows if row["routed"]), (None, None, None)), strict=True))


def _study(setting: Row, caption: str, rows: Sequence[Row], record: Record | None, commands: Sequence[str]) -> Study:
    absent = _absent(record, rows)
    by_age = sorted(rows, key=lambda row: row["timestamp"] or 0)
    latest = {row["layer"]: row for row in by_age}
    shapes: dict[tuple[str, int, int], list[Row]] = {(row["layer"], row["n"], row["k"]): [] for row in rows}
    for row in by_age:
        # A model's layer has one shape. If it ran both shrunk and whole, the later stands.
        if not row["listed"] or all(row[size] == latest[row["layer"]][size] for size in ("n", "k")):
            shapes[row["layer"], row["n"], row["k"]].append(row)
    shapes_of_name = Counter(name for (name, _, _), found in shapes.items() if found)
    layers = [
        _layer(f"{name} {n}x{k}" if shapes_of_name[name] > 1 else str(name), found)
        for (name, n, k), found in shapes.items()
        if found
    ]
    quantized = [row for row in by_age if not row["keeps_16_bits"]]
    swept = {row["recipe"] for row in quantized if row["job_recipe"] != CHECKPOINT}
    recipes = {
        row["recipe"]: Candidate(
            row["own_name"], json_object(row["formats"], "recipe_options"), row["recipe"] in swept, row.get("command")
        )
        for row in quantized
    }
    remarks = {
        "shrunk": any(row["shrunk"] for row in rows),
        "data_fit": any('"data_fit"' in (row["errors"] or "") for row in rows),
        # Where every expert gets every token, as in a batched GEMM, an even spread is the true one.
        "uniform": setting["routing"] == "uniform"
        and any(row["routed"] and row["m"] != row["tokens"] * row["groups"] for row in rows),
        "unnamed": record and not {*absent} <= {*record.names, *record.kept},
        "bare": rows[0]["bare"],
        "unlisted": not rows[0]["listed"],
    }
    tokens, noted = sorted({row["tokens"] for row in rows}), frozenset(name for name in remarks if remarks[name])
    return Study(setting, caption, tokens, layers, recipes, absent, noted, commands)


def _layer(name: str, rows: Sequence[Row]) -> Layer:
    """`rows` has the latest last."""
    last, marks = rows[-1], json_object(rows[-1]["extra"], "extra")
    asked = last | {size: pair[0] for size, pair in json_object(last["shrinking"], "extra").items()}
    kind = last["layer_kind"] or name
    usual = ("experts",) if last["routed"] and last["listed"] else _USUAL_MODULES.get(kind, ())
    by_tokens: dict[int, list[Row]] = {}
    for row in rows:
        by_tokens.setdefault(row["tokens"], []).append(row)
    return Layer(
        name=name,
        kind=kind,
        count=last["layer_count"] or 1,
        n=asked["n"],
        k=asked["k"],
        experts=asked["groups"] if last["routed"] else 0,
        keeps_16_bits=any(row["keeps_16_bits"] for row in rows),
        modules=tuple(marks.get("modules") or [f"*.{end}" for end in usual] or [glob.escape(name)]),
        stored=marks.get("checkpoint_recipes") or {},
        options={tokens: {} if last["bare"] else _options(found) for tokens, found in by_tokens.items()},
    )


def _options(rows: Sequence[Row]) -> dict[str, Option]:
    options = {}
    for row in rows:
        marks = json_object(row["errors"], "extra")
        # A row stores an infinite error as null.
        median, p99 = (
            math.inf if marks.get(name, 0) is None else marks.get(name)
            for name in ("format_token_median", "format_token_p99")
        )
        timed = Option("ok", row["provider"], row["median_us"], median, p99, bool(row["emulated"]))
        options[row["recipe"]] = timed if row["median_us"] else Option(row["status"] or "not measured")
    # Each recipe's job timed the baseline again.
    if baselines := [row["baseline_us"] for row in rows if row["baseline_us"]]:
        options[UNCHANGED] = Option("ok", "baseline", statistics.median(baselines), 0, 0)
    elif wide := [options[name] for name in ("bf16", "fp16") if name in options and options[name].time_us]:
        options[UNCHANGED] = Option("ok", wide[0].provider, wide[0].time_us, 0, 0)
    return options

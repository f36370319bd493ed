"""Two sets of results, joined on case and provider."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from polars import col

from gemmexp.results.change import Change, Timing, baseline_ratio, cpu_drift, judge
from gemmexp.results.frames import ROW, annotated, distinct, lowest
from gemmexp.results.ranking import CANDIDATE, PRECEDENCE, USABLE_US, at
from gemmexp.results.schema import SCHEMA, Row, json_object
from gemmexp.results.store import frame_of
from gemmexp.results.work_ids import WORK
from gemmexp.spec.errors import InputError
from gemmexp.spec.recipe import RecipeConfig

_UNMIXABLE = {"GPUs": ("device",), "timing policies": ("timing", "timing_options"), "data": ("data",)}
_WORK = (*(name for name in WORK if name not in ("data", "recipe_options")), "formats")
_MACHINE = ("host", "device", "device_uuid", "power_limit_w", "driver_version", "cuda_version", "torch_version")
_ENVIRONMENT = (*_MACHINE, "compute_capability", "triton_version", "gemmexp_version", "timing", "timer", "data")


@dataclass(frozen=True)
class Pair:
    before: Row
    after: Row
    change: Change


@dataclass(frozen=True)
class Loss:
    """A row that was `ok` and no longer is, or that is newly `wrong`. None is a row that its run does not have."""

    before: Row | None
    after: Row | None

    @property
    def row(self) -> Row:
        return self.after or self.before or {}


@dataclass(frozen=True)
class Difference:
    name: str
    before: list[str]
    after: list[str]


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    losses: list[Loss]
    gained: int
    """Rows that are `ok` only in the later results."""
    environment: list[Difference]
    baseline_ratios: list[float]
    swept: set[str]

    def fails(self, percent: float) -> bool:
        return bool(self.losses or self.regressions(percent))

    def regressions(self, percent: float) -> list[Pair]:
        slower = (pair for pair in self.pairs if pair.change.verdict == "slower")
        return [pair for pair in slower if pair.change.ratio > 1 + percent / 100]


def compare(before: pa.Table, after: pa.Table, allow_mixed: bool = False) -> Comparison:
    """Layers of equal shape count once, and of repeated measurements the latest. Profiled rows are left out."""
    frame = annotated(frame_of(pa.concat_tables([before, after]), SCHEMA.names))
    sides = [side.filter(~col("profiled")) for side in _apart(frame[: len(before)], frame[len(before) :])]
    if not all(map(len, sides)):
        raise InputError(f"RUN_{'B' if len(sides[0]) else 'A'} has only profiled rows, whose times do not count")
    key = _join_key(sides[0], sides[1], allow_mixed)
    swept = _swept(sides)
    old, new = (_timings(table, key, swept) for table in sides)
    if not {name[: len(key)] for name in old} & {name[: len(key)] for name in new}:
        raise InputError(
            "the two runs have no provider's case in common: their sizes, recipes, variants or seeds differ"
        )
    both = [(old[name], new[name]) for name in old if name in new and _ok(old[name]) and _ok(new[name])]
    by_case = {tuple(first.row[name] for name in key): baseline_ratio(first, second) for first, second in both}
    ratios = [ratio for ratio in by_case.values() if ratio]
    drift = cpu_drift(ratios)
    pairs = [
        Pair(a.row, b.row, judge(a, b, drift, all(a.row[name] == b.row[name] for name in _MACHINE))) for a, b in both
    ]
    losses = [
        Loss(*(side[name].row if name in side else None for side in (old, new)))
        for name in old | new
        if (_ok(old.get(name)) and not _ok(new.get(name))) or (_wrong(new.get(name)) and not _wrong(old.get(name)))
    ]
    gained = sum(_ok(timing) and not _ok(old.get(name)) for name, timing in new.items())
    return Comparison(pairs, losses, gained, _differences(*sides), ratios, swept)


def _apart(before: pl.DataFrame, after: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A run on both sides, as when a folder holds it, would vouch for itself. It stays in A unless it is all of B."""
    if len(later := after.join(before, "run_id", "anti", nulls_equal=True, maintain_order="left")):
        return before, later
    if len(earlier := before.join(after, "run_id", "anti", nulls_equal=True, maintain_order="left")):
        return earlier, after
    raise InputError(f"RUN_A and RUN_B are the same results ({before['run_id'][0]}); name two different runs")


def _ok(timing: Timing | None) -> bool:
    return timing is not None and timing.row["status"] == "ok" and (timing.row["median_us"] or 0) > 0


def _wrong(timing: Timing | None) -> bool:
    return timing is not None and timing.row["status"] == "wrong"


def _join_key(before: pl.DataFrame, after: pl.DataFrame, allow_mixed: bool) -> list[str]:
    """Where one side merely has more GPUs, policies or data than the other, like is joined with like."""
    key: list[str] = []
    for what, names in _UNMIXABLE.items():
        old, new = (set(distinct(table, *names).rows()) for table in (before, after))
        if old <= new or new <= old:
            key += names
            continue
        found = [each for each in _differences(before, after) if each.name.split(".")[0] == names[0]]
        details = "; ".join(f"{d.name} is {', '.join(d.before)} in A and {', '.join(d.after)} in B" for d in found[:3])
        if not allow_mixed:
            raise InputError(f"the runs differ in their {what}: {details}. To compare them anyway, add --allow-mixed")
        if len(old) > 1 or len(new) > 1:
            raise InputError(f"cannot tell which {what} to pair ({details}); name runs that have one each")
    return [*key, *(["work_id"] if "data" in key else _WORK)]


def _swept(sides: Sequence[pl.DataFrame]) -> set[str]:
    """The providers that one side ran with several options. For the others, new options are the change to judge."""
    names = (distinct(table, *CANDIDATE)["provider"] for table in sides)
    return {name for side in names for name in side.filter(side.is_duplicated())}


def _timings(table: pl.DataFrame, key: Sequence[str], swept: set[str]) -> dict[tuple[object, ...], Timing]:
    table = table.with_row_index("row").with_columns(order=PRECEDENCE, us=pl.when("is_baseline").then(USABLE_US))
    table = table.with_columns(baseline=lowest(col("us"), "run_id", "case_id", "python"))
    beside = pl.struct(at("baseline", name) for name in ("median_us", "samples_us", "kernels"))
    table = table.with_columns(beside=pl.when(col("baseline").is_not_null()).then(beside))
    timings = {}
    for row in table.filter(lowest(col("order"), *key, *CANDIDATE) == ROW, ~col("is_baseline")).to_dicts():
        candidate = row["provider"], row["provider_options"] if row["provider"] in swept else None
        timings[(*(row[name] for name in key), *candidate)] = Timing(row, row["beside"])
    return timings


def _differences(before: pl.DataFrame, after: pl.DataFrame) -> list[Difference]:
    old, new = _environment(before), _environment(after)
    return [
        Difference(name, sorted(old.get(name, ["unset"])), sorted(new.get(name, ["unset"])))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _environment(table: pl.DataFrame) -> dict[str, set[str]]:
    facts = [(name, value) for name in _ENVIRONMENT for value in table[name].unique()]
    for text in table["timing_options"].unique(maintain_order=True):
        facts += [(f"timing.{name}", value) for name, value in json_object(text, "timing_options").items()]
    for text in table["recipe_options"].unique(maintain_order=True):
        options = json_object(text, "recipe_options")
        facts += [(f"recipe.{name}", value) for name, value in options.items() if RecipeConfig.is_limit(name)]
    for provider, text, version in distinct(table.filter(~col("is_baseline")), *CANDIDATE, "provider_version").rows():
        options = json_object(text, "provider_options")
        facts.append((f"{provider} (version)", version))
        facts += [(f"provider.{provider}.{name}", value) for name, value in options.items()]
    found: dict[str, set[str]] = {}
    for name, value in facts:
        if value is not None:
            found.setdefault(name, set()).add(str(value))
    return found

"""Two sets of results, joined on case and provider."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gemmexp.results.change import Change, Timing, baseline_ratio, cpu_drift, judge
from gemmexp.results.columns import distinct_rows, extra_is, flags, group_ids, json_object, least
from gemmexp.results.data_names import with_copies_named_alike
from gemmexp.results.ranking import standing_rows, usable_times
from gemmexp.results.schema import Row
from gemmexp.spec.errors import InputError

_UNMIXABLE = {"cards": ("device",), "timing policies": ("timing", "timing_options"), "data": ("data",)}
_WORK = (
    *("op", "variant", "m", "n", "k", "splits", "microbatches", "bias", "out_dtype", "grad_dtype"),
    *("seed", "recipe_options"),
)
"""What `case_id` hashes, less the data."""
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
    sides = [table.filter(~extra_is(table, "profiled")) for table in with_copies_named_alike(*_apart(before, after))]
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


def _apart(before: pa.Table, after: pa.Table) -> tuple[pa.Table, pa.Table]:
    """A run on both sides, as when a folder holds it, would vouch for itself. It stays in A unless it is all of B."""
    old, new = (table["run_id"] for table in (before, after))
    if len(later := after.filter(pc.invert(pc.is_in(new, old.unique())))):
        return before, later
    if len(earlier := before.filter(pc.invert(pc.is_in(old, new.unique())))):
        return earlier, after
    raise InputError(f"RUN_A and RUN_B are the same results ({old[0]}); name two different runs")


def _ok(timing: Timing | None) -> bool:
    return timing is not None and timing.row["status"] == "ok" and (timing.row["median_us"] or 0) > 0


def _wrong(timing: Timing | None) -> bool:
    return timing is not None and timing.row["status"] == "wrong"


def _join_key(before: pa.Table, after: pa.Table, allow_mixed: bool) -> list[str]:
    """Where one side merely has more cards, policies or data than the other, like is joined with like."""
    key: list[str] = []
    for what, names in _UNMIXABLE.items():
        old, new = ({tuple(row.values()) for row in distinct_rows(table, names)} for table in (before, after))
        if old <= new or new <= old:
            key += names
            continue
        found = [each for each in _differences(before, after) if each.name.split(".")[0] == names[0]]
        details = "; ".join(f"{d.name} is {', '.join(d.before)} in A and {', '.join(d.after)} in B" for d in found[:3])
        if not allow_mixed:
            raise InputError(f"the runs differ in their {what}: {details}. To compare them anyway, add --allow-mixed")
        if len(old) > 1 or len(new) > 1:
            raise InputError(f"cannot tell which {what} to pair ({details}); name runs that have one each")
    return [*key, *(["case_id"] if "data" in key else _WORK)]


def _swept(sides: Sequence[pa.Table]) -> set[str]:
    """The providers that one side ran with several options. For the others, new options are the change to judge."""
    swept = set()
    for table in sides:
        names = [row["provider"] for row in distinct_rows(table, ("provider", "provider_options"))]
        swept |= {name for name in names if names.count(name) > 1}
    return swept


def _timings(table: pa.Table, key: Sequence[str], swept: set[str]) -> dict[tuple[object, ...], Timing]:
    is_baseline = flags(table, "is_baseline")
    cases = group_ids(table, ("run_id", "case_id"))
    baselines = least(cases, np.where(is_baseline, usable_times(table), np.nan))[cases]
    standing = standing_rows(table, group_ids(table, (*key, "provider", "provider_options")))
    standing = standing[~is_baseline[standing]]
    rows = table.take(standing).to_pylist()
    beside = table.select(["median_us", "samples_us", "kernels"]).take(baselines[standing].clip(0)).to_pylist()
    timings = {}
    for row, baseline, index in zip(rows, beside, baselines[standing], strict=True):
        entrant = row["provider"], row["provider_options"] if row["provider"] in swept else None
        timings[(*(row[name] for name in key), *entrant)] = Timing(row, baseline if index >= 0 else None)
    return timings


def _differences(before: pa.Table, after: pa.Table) -> list[Difference]:
    old, new = _environment(before), _environment(after)
    return [
        Difference(name, sorted(old.get(name, ["unset"])), sorted(new.get(name, ["unset"])))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _environment(table: pa.Table) -> dict[str, set[str]]:
    facts = [(name, row[name]) for row in distinct_rows(table, _ENVIRONMENT) for name in _ENVIRONMENT]
    for row in distinct_rows(table, ["timing_options"]):
        options = json_object(row["timing_options"], "timing_options")
        facts += [(f"timing.{name}", value) for name, value in options.items()]
    for row in distinct_rows(
        table.filter(~flags(table, "is_baseline")), ("provider", "provider_version", "provider_options")
    ):
        options = json_object(row["provider_options"], "provider_options")
        facts.append((f"{row['provider']} (version)", row["provider_version"]))
        facts += [(f"provider.{row['provider']}.{name}", value) for name, value in options.items()]
    found: dict[str, set[str]] = {}
    for name, value in facts:
        if value is not None:
            found.setdefault(name, set()).add(str(value))
    return found

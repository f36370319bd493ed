"""Whether a time changed between two runs, by more than two runs of the same code differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gemmexp.results.schema import Row
from gemmexp.results.statistics import DRIFT, Floats, median_interval

PAIRED_DRIFT = 0.02
"""On a GPU, a kernel's ratio to the baseline that ran beside it holds this well between runs."""

CPU_DRIFT = 0.2
"""The least that is allowed for on a CPU. The baselines usually show more."""
CPU_BLIND_DRIFT = 1.0
"""On a CPU, when no baseline shows how busy the machine was."""

_FEWEST_SAMPLES = 3
_WIDEST_SAME = 0.2


@dataclass(frozen=True)
class Timing:
    """A provider's row, and the baseline that was timed in turns with it."""

    row: Row
    baseline: Row | None


@dataclass(frozen=True)
class Change:
    """`ratio` is the later time over the earlier. It could be off by a factor of `1 + margin`."""

    verdict: str
    ratio: float
    margin: float


@dataclass(frozen=True)
class _Estimate:
    """A logarithm, and the half width of its interval."""

    value: float
    error: float

    def __sub__(self, other: "_Estimate") -> "_Estimate":
        return _Estimate(self.value - other.value, math.hypot(self.error, other.error))

    def judged(self, drift: float) -> Change:
        allowed = math.log1p(drift)
        verdict = "same" if max(abs(self.value), self.error) <= math.log1p(min(drift, _WIDEST_SAME)) else "unsure"
        if abs(self.value) > allowed + self.error:
            verdict = "slower" if self.value > 0 else "faster"
        return Change(verdict, math.exp(self.value), math.expm1(allowed + self.error))


def baseline_ratio(before: Timing, after: Timing) -> float | None:
    """The later baseline's time over the earlier one's."""
    return after.baseline["median_us"] / before.baseline["median_us"] if before.baseline and after.baseline else None


def cpu_drift(baseline_ratios: Sequence[float]) -> float:
    """A CPU is shared, so what the baselines did between the two runs is taken as what any call could have done."""
    if not baseline_ratios:
        return CPU_BLIND_DRIFT
    return CPU_DRIFT + math.expm1(np.percentile(np.abs(np.log(baseline_ratios)), 90))


def judge(before: Timing, after: Timing, drift_on_cpu: float, same_machine: bool) -> Change:
    """`same_machine` says that the host, the GPU and all that lies under the providers were unchanged."""
    on_gpu = all(timing.row["compute_capability"] for timing in (before, after))
    drift = DRIFT if on_gpu else drift_on_cpu
    absolute = (_level(after.row) - _level(before.row)).judged(drift)
    if not (before.baseline and after.baseline) or before.baseline["kernels"] != after.baseline["kernels"]:
        return absolute
    paired = _relative(after.row, after.baseline) - _relative(before.row, before.baseline)
    relative = paired.judged(PAIRED_DRIFT if on_gpu else drift)
    if on_gpu and abs(math.log(baseline_ratio(before, after) or 1)) <= math.log1p(DRIFT):
        # Another PyTorch can change the baseline under the same kernel names, so the time itself must have moved too.
        upgraded = any(before.row[name] != after.row[name] for name in ("torch_version", "cuda_version"))
        moved = math.log(absolute.ratio if relative.ratio > 1 else 1 / absolute.ratio) > math.log1p(PAIRED_DRIFT)
        doubtful = upgraded and not moved and relative.verdict != "same"
        return replace(relative, verdict="unsure") if doubtful else relative
    if on_gpu and not same_machine:
        return absolute  # An upgrade can slow the baseline too, and must not hide behind it.
    agreed = absolute.verdict if absolute.verdict == relative.verdict else "unsure"
    nearer = min(absolute, relative, key=lambda change: abs(math.log(change.ratio)))
    return Change(agreed, nearer.ratio, max(absolute.margin, relative.margin))


def _level(row: Row) -> _Estimate:
    return _Estimate(math.log(row["median_us"]), _error(_samples(row)))


def _relative(row: Row, baseline: Row) -> _Estimate:
    own, other = _samples(row), _samples(baseline)
    unpaired = _level(row) - _level(baseline)
    if len(own) != len(other) or len(own) < _FEWEST_SAMPLES:
        return unpaired
    return _Estimate(math.log(np.median(own / other)), _error(own / other))


def _samples(row: Row) -> Floats:
    samples = np.array(row["samples_us"] or (), np.float64)
    return samples if (samples > 0).all() else samples[:0]


def _error(values: Floats) -> float:
    if len(values) < _FEWEST_SAMPLES:
        return math.inf
    interval = median_interval(values)
    return math.log(max(interval.high / interval.value, interval.value / interval.low))

"""The one sampling loop, for every timing policy. Candidates take turns in the order A B C C B A."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from gemmexp.measure.launcher import Launcher
from gemmexp.measure.telemetry import Telemetry
from gemmexp.measure.timers import Timer, synchronize
from gemmexp.spec.timing import TimingPolicy
from gemmexp_kernels import backends

_DIRTY_BYTES = 256 << 20
_CPU_CACHE_BYTES = 4 << 20
_BURST_S = 0.01
_SHORTEST_POWER_READING_S = 0.5


@dataclass(frozen=True)
class Timed:
    launcher: Launcher
    turn: Callable[[bool], AbstractContextManager[object]]
    """Surrounds all that runs on the candidate's behalf. It is told whether another turn follows at once."""
    before: Callable[[Timer], object] = lambda timer: None
    after: Callable[[Any, Timer], object] = lambda returned, timer: None
    """These begin and end a turn, untimed. The second gets what the last launch returned."""


@dataclass
class Samples:
    """Times are for one call, or one microbatch."""

    times_us: list[float] = field(default_factory=list)
    kernels: tuple[str, ...] = ()
    sm_mhz: list[int] = field(default_factory=list)
    throttles: set[str] = field(default_factory=set)
    watts: float | None = None
    shared_gpu: bool = False

    @property
    def imprecision(self) -> float:
        """The standard error of the mean, over the mean."""
        if len(self.times_us) < 2 or not (mean := statistics.fmean(self.times_us)):
            return math.inf
        return statistics.stdev(self.times_us) / math.sqrt(len(self.times_us)) / mean


def cache_bytes(device: torch.device) -> int:
    return backends.l2_bytes(device) or _CPU_CACHE_BYTES


class Sampler:
    def __init__(self, device: torch.device, telemetry: Telemetry) -> None:
        self.device, self.telemetry = device, telemetry

    def sample(self, candidates: Sequence[Timed], policy: TimingPolicy, timer: Timer) -> list[Samples]:
        """Sample i of every candidate comes from round i."""
        results = [Samples() for _ in candidates]
        launches = [self._warm_up(each, policy, samples) for each, samples in zip(candidates, results, strict=True)]
        done, rounds, spent_s = 0, policy.min_samples, 0.0
        orders = itertools.cycle((range(len(candidates)), range(len(candidates))[::-1]))
        while rounds > 0:
            takers: list[int] = []
            with timer.window() as readings:
                started = time.perf_counter()
                for left in range(rounds, 0, -policy.samples_per_turn):
                    count = min(left, policy.samples_per_turn)
                    for i in next(orders):
                        takers += [i] * count
                        record = results[i] if count == left else None
                        with candidates[i].turn(len(takers) < rounds * len(candidates)):
                            self._take(candidates[i], count, launches[i], policy, timer, record)
                spent_s += time.perf_counter() - started
            done += rounds
            shared_gpu = self.telemetry.is_shared()
            for i, reading in zip(takers, readings, strict=True):
                results[i].times_us.append(reading.duration_us / (launches[i] * candidates[i].launcher.steps))
                results[i].kernels = reading.kernels
                results[i].shared_gpu |= shared_gpu
            if all(samples.imprecision <= policy.precision for samples in results) and policy.precision:
                break
            affordable = math.ceil((policy.max_time_s * len(candidates) - spent_s) / (spent_s / done))
            rounds = min(done, policy.max_samples - done, affordable)
        return results

    def _take(
        self, who: Timed, count: int, launches: int, policy: TimingPolicy, timer: Timer, record: Samples | None
    ) -> None:
        last: list[Any] = []
        who.before(timer)
        for _ in range(count):
            last.clear()
            self._set_caches(who, policy)
            timer.time(lambda: last.append(_repeat(who.launcher, launches)))
        if record is not None:
            record.throttles |= self.telemetry.throttles()
            if (clock := self.telemetry.sm_mhz()) is not None:
                record.sm_mhz.append(clock)
        who.after(last.pop(), timer)
        synchronize(self.device)

    def _set_caches(self, who: Timed, policy: TimingPolicy) -> None:
        if policy.cache == "cold":
            self._scrub_buffer.amax()
        elif policy.cache == "dirty":
            self._dirty_buffer.zero_()
        elif policy.calls_per_sample == 1 and not policy.min_sample_s:
            # The candidate before this one had operands and code of its own in the caches.
            who.launcher()
            if policy.launch == "eager":
                synchronize(self.device)

    def _warm_up(self, who: Timed, policy: TimingPolicy, samples: Samples) -> int:
        """Returns the launches that make a sample."""
        with who.turn(False):
            _repeat(who.launcher, policy.warmup_calls)
            synchronize(self.device)
            if not (policy.warmup_s or policy.min_sample_s):
                return policy.calls_per_sample
            meter, burst, started = _PowerMeter(self.telemetry), 1, time.perf_counter()
            while True:
                burst_started = time.perf_counter()
                _repeat(who.launcher, burst)
                if burst_started - started > policy.warmup_s / 2 > _SHORTEST_POWER_READING_S:
                    meter.read()
                synchronize(self.device)
                now = time.perf_counter()
                if now - burst_started < _BURST_S:
                    burst *= 2
                elif now - started >= policy.warmup_s:
                    break
            samples.watts = meter.watts()
            return max(policy.calls_per_sample, math.ceil(policy.min_sample_s * burst / (now - burst_started)))

    @functools.cached_property
    def _scrub_buffer(self) -> torch.Tensor:
        """Reading it empties the cache and, unlike writing, leaves nothing for the timed call to write back."""
        return torch.ones(cache_bytes(self.device), dtype=torch.int32, device=self.device)

    @functools.cached_property
    def _dirty_buffer(self) -> torch.Tensor:
        return torch.empty(_DIRTY_BYTES // 4, dtype=torch.int32, device=self.device)


class _PowerMeter:
    """The energy counter moves in steps, so power is taken between the moments when it is seen to move."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._steps: list[tuple[float, float]] = []

    def read(self) -> None:
        joules = self._telemetry.energy_j()
        if joules is not None and not (self._steps and self._steps[-1][1] == joules):
            self._steps.append((time.perf_counter(), joules))

    def watts(self) -> float | None:
        if len(self._steps) < 3:
            return None
        (start_s, start_j), (end_s, end_j) = self._steps[1], self._steps[-1]
        return (end_j - start_j) / (end_s - start_s)


def _repeat(launcher: Launcher, times: int) -> Any:
    """What the last launch returned. No other is kept, so each can reuse the memory of the one before."""
    for _ in range(times - 1):
        launcher()
    return launcher() if times else None

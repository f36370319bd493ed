"""Times the candidates that have passed the gate, side by side, and checks them again afterwards."""

import contextlib
import functools
import itertools
import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmexp.measure.candidate import Candidate, Dropped
from gemmexp.measure.fresh import Checker, Fresh
from gemmexp.measure.gate import Admitted, Gate, start
from gemmexp.measure.launcher import Launcher, NotCapturable
from gemmexp.measure.sampling import Sampler, Samples, Timed, cache_bytes
from gemmexp.measure.timers import TIMERS, TimerFailed, synchronize
from gemmexp.measure.untimed import require_cheap_kernels
from gemmexp.ops.workload import Wrong
from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.spec.timing import TimingPolicy

_PRESELECTION_SAMPLES = 4
_MOST_COPIES = 256
_HOST_CALLS = 5
_NOISY = 0.02


@dataclass(frozen=True)
class _Lane:
    """One of a candidate's ways of doing the work."""

    candidate: Candidate
    gate: Gate
    admitted: Admitted
    name: str
    launcher: Launcher
    reload: Launcher

    @property
    def way(self) -> Prepared:
        return self.admitted.ways[self.name]

    @contextlib.contextmanager
    def turn(self, check_values: bool, hand_over: bool) -> Iterator[None]:
        with self.candidate.turn(hand_over):
            yield
            self.gate.operands.require_intact(check_values)

    def capture(self) -> None:
        """A reload may put the activations in new memory. In a graph of its own, that is always what the call reads."""
        if self.way.reload is not None:
            with contextlib.suppress(NotCapturable):
                self.reload.capture(self.way.reload)
            self.reload()
        self.launcher.capture(self.rehearse)

    def release(self) -> None:
        self.launcher.release()
        self.reload.release()

    def rehearse(self) -> Any:
        return self.gate.workload.run(self.way.call, self.gate.steps)


class Interleaved:
    def __init__(self, sampler: Sampler, policy: TimingPolicy) -> None:
        self._sampler, self._policy, self._device = sampler, policy, sampler.device
        limits = {"min_samples": _PRESELECTION_SAMPLES, "max_samples": _PRESELECTION_SAMPLES, "warmup_s": 0}
        self._preselection = policy.model_copy(update=limits)
        on_gpu = self._device.type == "cuda"
        self._timer: str = policy.timer if on_gpu else "wall_clock"
        self._graphs = on_gpu and policy.launch == "graph"
        self._lanes: list[_Lane] = []
        self._warnings: list[str] = []
        self._why_eager: dict[tuple[Candidate, str], str] = {}
        self._copies: dict[Gate, list[Any]] = {}
        self._checkers: dict[Candidate, Checker] = {}

    def enter(self, candidate: Candidate, gate: Gate, admitted: Admitted) -> None:
        """To be called within the candidate's turn."""
        workload, steps = gate.workload, gate.workload.case.microbatches or 1
        rotation = [admitted.ways, *map(candidate.prepare, self._more_inputs(gate))]
        for name in admitted.ways:
            calls = [functools.partial(workload.run, ways[name].call, steps) for ways in rotation]
            for ways, call in zip(rotation[1:], calls[1:], strict=True):
                start(workload, ways[name])
                call()
            reload = Launcher([admitted.ways[name].reload or (lambda: None)], 1)
            lane = _Lane(candidate, gate, admitted, name, Launcher(calls, steps), reload)
            self._lanes.append(lane)
            if self._graphs:
                try:
                    lane.capture()
                except NotCapturable as why:
                    lane.release()
                    self._why_eager[candidate, name] = str(why)

    def profile(self) -> None:
        """Runs each candidate once between the profiler's start and stop, under NVTX ranges. To precede `run`."""
        self._timer = "events" if self._timer == "cupti" else self._timer
        self._keep_fastest_ways()
        for lane in [lane for lane in self._lanes if lane.candidate.alive]:
            case = lane.candidate.case
            name = f"{lane.candidate.spec.label} {case.variant} {case.recipe.name} {case.m}x{case.n}x{case.k}"
            call = _in_ranges(lane.way.call) if case.microbatches else lane.way.call
            with contextlib.suppress(Dropped), lane.candidate.turn(), torch.cuda.profiler.profile(), _range(name):
                lane.gate.workload.run(call, case.microbatches or 1)
                synchronize(self._device)

    def run(self) -> None:
        """Completes the outcome of every candidate."""
        self._keep_fastest_ways()
        timed = self._sample(lambda lane: True, self._policy, checked=True)
        trusted = True
        if self._clobbered(timed):
            # Checking after each turn names a provider that does it again, but disturbs the caches.
            self._sample(lambda lane: True, self._preselection, suspicious=True)
            suspects, timed = len(timed), self._sample(lambda lane: True, self._policy, checked=True)
            if self._clobbered(timed):
                self._warnings.append("a provider modified the inputs during the timing")
                trusted = False  # Any of the timed calls may have been given clobbered inputs.
                self._restore()
            elif len(timed) == suspects:
                self._warnings.append("timed again, since a provider modified the inputs the first time")
        for lane, samples in timed:
            with contextlib.suppress(Dropped), lane.candidate.turn():
                checker = self._checkers[lane.candidate]
                if trusted:
                    checker.require_right()
                if not all(samples.times_us):
                    raise Wrong("a call launched no kernel on the current stream")
                for name, readings in checker.hook_readings.items():
                    kernels_us = sum(reading.custom_us for reading in readings)
                    require_cheap_kernels(lane.gate, name, kernels_us, statistics.median(samples.times_us))
                lane.candidate.stage = "after timing: "
                lane.reload()
                lane.gate.check(lane.way, lane.launcher, [lane.launcher()], lane.candidate.case.microbatches or 1)
                self._record(lane, samples)
            if not lane.candidate.alive:
                self._restore()

    @staticmethod
    def _clobbered(timed: list[tuple[_Lane, Samples]]) -> bool:
        return any(gate.operands.modified() for gate in {lane.gate for lane, _ in timed})

    def _restore(self) -> None:
        for gate in {lane.gate for lane in self._lanes}:
            gate.operands.restore()

    def _more_inputs(self, gate: Gate) -> list[Any]:
        if self._policy.cache == "rotate" and gate not in self._copies:
            copies = math.ceil(2 * cache_bytes(self._device) / gate.operands.nbytes)
            if copies > _MOST_COPIES:
                self._warnings.append(f"{_MOST_COPIES} copies of such small operands may stay in the cache")
            self._copies[gate] = [gate.workload.make_inputs() for _ in range(min(copies, _MOST_COPIES) - 1)]
            gate.workload.forget()
        return self._copies.get(gate, [])

    def _keep_fastest_ways(self) -> None:
        """A short pre-selection of its own, so that the samples that chose a way are not those that are reported."""
        lanes_of = Counter(lane.candidate for lane in self._lanes)
        timer, warnings = self._timer, list(self._warnings)
        brief = self._sample(lambda lane: lanes_of[lane.candidate] > 1, self._preselection)
        self._timer, self._warnings = timer, warnings  # It may have failed only for those who took part.
        slowest_first = sorted(brief, key=lambda result: -statistics.median(result[1].times_us))
        best = {lane.candidate: lane for lane, _ in slowest_first}
        self._lanes = [lane for lane in self._lanes if best.get(lane.candidate, lane) is lane]

    def _sample(
        self, takes_part: Callable[[_Lane], bool], policy: TimingPolicy, suspicious: bool = False, checked: bool = False
    ) -> list[tuple[_Lane, Samples]]:
        """Starts over when a candidate or the timer fails, so that all samples are paired and from one timer."""
        while lanes := [lane for lane in self._lanes if lane.candidate.alive and takes_part(lane)]:
            self._restore()  # A candidate that failed may have left them in any state.
            for lane in lanes:
                lane.candidate.stage = "while timed: "
            candidates = [Timed(lane.launcher, functools.partial(lane.turn, suspicious)) for lane in lanes]
            sample = functools.partial(self._sampler.sample, policy=policy, timer=TIMERS[self._timer](self._device))
            try:
                samples = self._sample_afresh(lanes, candidates, sample) if checked else sample(candidates)
                return list(zip(lanes, samples, strict=True))
            except Dropped:
                continue
            except TimerFailed as why:
                self._timer = "events"
                self._warnings.append(f"timed with CUDA events, since {why}")
        return []

    def _sample_afresh(
        self, lanes: list[_Lane], candidates: list[Timed], sample: Callable[[list[Timed]], list[Samples]]
    ) -> list[Samples]:
        """Each turn has new activations, and its result goes to the lane's checker."""
        fresh = {gate: Fresh(gate) for gate in {lane.gate for lane in lanes}}
        self._checkers = {
            lane.candidate: Checker(fresh[lane.gate], lane.way, lane.launcher, lane.reload) for lane in lanes
        }
        pairs = list(zip(candidates, self._checkers.values(), strict=True))
        samples = sample([replace(each, before=checker.before, after=checker.after) for each, checker in pairs])
        for each, checker in pairs:
            with each.turn(False):
                checker.check_more()
        for activations in fresh.values():
            activations.undo()
        return samples

    def _record(self, lane: _Lane, samples: Samples) -> None:
        candidate, way, verdict = lane.candidate, lane.way, lane.admitted.verdicts[lane.name]
        why_eager = self._why_eager.get((candidate, lane.name))
        json.dumps(dict(way.extra))
        candidate.note(
            emulated=way.emulated,
            kernels=samples.kernels,
            extra=({"way": lane.name} if lane.name else {})
            | dict(way.extra)
            | dict(verdict.notes)
            | self._memory(lane),
            timer=self._timer + ("" if why_eager is None else "_eager"),
            samples_us=tuple(samples.times_us),
            host_us=self._host_us(lane),
            accuracy=verdict.accuracy,
            sm_mhz=round(statistics.median(samples.sm_mhz)) if samples.sm_mhz else None,
            throttle=",".join(sorted(samples.throttles)) or None,
            joules=samples.watts and samples.watts * statistics.median(samples.times_us) / 1e6,
        )
        if why_eager is not None:
            candidate.warn(f"no CUDA graph, since {candidate.spec.label} cannot be captured: {why_eager}")
        for hook, operator in candidate.timed_hooks.get(lane.name, {}).items():
            candidate.warn(f"its {hook} is in the time, since it does more than move data: {operator}")
        for warning in self._warnings:
            candidate.warn(warning)
        if fit := verdict.notes.get("data_fit"):
            candidate.warn(f"its format error is not that of the file's own layer: {fit}")
        if _NOISY < samples.imprecision < math.inf:
            candidate.warn(f"noisy: the standard error is over {_NOISY:.0%} of the time")
        if len(samples.times_us) == 1:
            candidate.warn("a single sample, so its spread is unknown")
        if samples.throttles:
            candidate.warn(f"the GPU was throttled: {candidate.outcome.throttle}")
        if samples.shared_gpu:
            candidate.warn("another process was using the GPU")

    def _memory(self, lane: _Lane) -> dict[str, int]:
        """The most that a microbatch allocates through PyTorch, when its weights are quantized already."""
        if self._device.type != "cuda" or not OPS[lane.candidate.case.op].whole_layers:
            return {}
        lane.rehearse()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device)
        lane.way.call(False)
        return {"peak_activation_bytes": torch.cuda.max_memory_allocated(self._device) - before}

    def _host_us(self, lane: _Lane) -> float | None:
        """How long an eager call keeps Python busy."""
        if self._device.type != "cuda":
            return None
        times_s = []
        for _ in range(_HOST_CALLS):
            synchronize(self._device)
            started = time.perf_counter()
            lane.rehearse()
            times_s.append(time.perf_counter() - started)
        return statistics.median(times_s) * 1e6 / lane.gate.steps


def _range(name: str) -> contextlib.AbstractContextManager[None]:
    # PyTorch takes the name for a format string.
    return torch.cuda.nvtx.range("{}", name)


def _in_ranges(step: Callable[[bool], Any]) -> Callable[[bool], Any]:
    numbers = itertools.count()

    def call(is_first: bool) -> Any:
        with _range(f"microbatch {next(numbers)}"):
            return step(is_first)

    return call

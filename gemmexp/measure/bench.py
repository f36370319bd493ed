"""What a worker does with a request: loads the providers, gates them, times them, and says what became of each."""

import contextlib
import functools
import gc
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from gemmexp.measure.candidate import Candidate, Dropped, Watch, status_of
from gemmexp.measure.ceilings import IMPLAUSIBLE, Ceilings, load_ceilings
from gemmexp.measure.gate import CHECKED_STEPS, Gate, start
from gemmexp.measure.interleaved import Interleaved
from gemmexp.measure.machine import describe_machine, memory_bytes, open_device
from gemmexp.measure.probe import Probe
from gemmexp.measure.sampling import Sampler, cache_bytes
from gemmexp.measure.switches import Switches
from gemmexp.measure.telemetry import Telemetry
from gemmexp.ops.data import PROBE
from gemmexp.planning.ops import least_memory
from gemmexp.spec.case import Case
from gemmexp.spec.messages import BASELINE, Occupancy, Outcome, ProviderSpec, Request
from gemmexp_kernels.disk_cache import cache_dir

_CACHES = {"TRITON_CACHE_DIR": "triton", "DG_JIT_CACHE_DIR": "deep_gemm", "HUMMING_CACHE_DIR": "humming"}
_CACHED_SHARE = 1 / 8
_G = TypeVar("_G", bound=Gate)


class Bench:
    import_module = staticmethod(Switches.import_module)

    def __init__(self, device: str) -> None:
        self.device = open_device(device)
        if self.device.type == "cuda":
            _share_the_cache()
        telemetry = Telemetry(self.device)
        self.machine = describe_machine(self.device, telemetry)
        self._memory_bytes = memory_bytes(self.device)
        self._sampler = Sampler(self.device, telemetry)
        self._modules = 0
        self._freeze_imports()

    @functools.cached_property
    def ceilings(self) -> Ceilings | None:
        return load_ceilings(self._sampler, self.machine)

    def measure(self, request: Request, watch: Watch) -> list[Outcome]:
        """One outcome for each provider, then the baseline's. `watch` hears whose code is running, or None."""
        self._freeze_imports()
        candidates = [Candidate(spec, request.case, self.device, watch) for spec in request.candidates]
        self._sampler.telemetry.own_processes = request.workers
        # Before any provider has heated the GPU, and not under a profiler, where wrong ones would be cached.
        if not request.profile:
            _ = self.ceilings
        if least_memory(request.case) > _CACHED_SHARE * self._memory_bytes:
            self._free_memory()  # What is cached could fragment the memory that this case needs.
        self._load(candidates, request.case)
        self._allocating_for(candidates, lambda: self._probe(candidates), lambda: self._time(candidates, request))
        self._free_memory(keep_some=request.workers == 1)
        return [candidate.outcome for candidate in candidates]

    def compile(self, request: Request, watch: Watch) -> list[Outcome]:
        """Makes the calls that the gate would begin with, for the kernels that they leave in the disk caches."""
        candidates = [Candidate(spec, request.case, self.device, watch) for spec in request.providers]
        self._load(candidates, request.case)
        # On a GPU that is shared, a provider that picks its kernel by timing would store a bad choice.
        if willing := [candidate for candidate in candidates if candidate.alive and not candidate.tunes_by_timing]:
            self._allocating_for(willing, lambda: self._call(willing, request.case))
            self._free_memory()
        return [candidate.outcome for candidate in candidates]

    def screen(self, provider: ProviderSpec, case: Case, watch: Watch) -> Outcome:
        """Only asks the provider whether it would take the case, and what its options of `all` stand for."""
        candidate = Candidate(provider, case, self.device, watch)
        with contextlib.suppress(Dropped), candidate.turn():
            candidate.load(listing=True)
        return candidate.outcome

    def occupancy(self) -> Occupancy:
        self._free_memory()
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else None
        return Occupancy(free_bytes, self._sampler.telemetry.processes())

    def _load(self, candidates: list[Candidate], case: Case) -> None:
        for candidate in candidates:
            with contextlib.suppress(Dropped), candidate.turn():
                candidate.load()
            if candidate.alive and (needed := least_memory(case)) > self._memory_bytes:
                have = f"{self.machine.device} has {self._memory_bytes / 2**30:.1f}"
                candidate.fail("oom", f"the case needs at least {needed / 2**30:.1f} GiB, and {have}")

    def _allocating_for(self, candidates: list[Candidate], *steps: Callable[[], None]) -> None:
        try:
            for step in steps:
                step()
        except (MemoryError, RuntimeError) as error:
            if status_of(error) != "oom":
                raise
            traceback.print_exc()
            for candidate in candidates:
                if candidate.alive and not candidate.outcome.samples_us:
                    candidate.fail("oom", f"the case's operands and reference results do not fit: {error}")

    def _call(self, candidates: list[Candidate], case: Case) -> None:
        workload = candidates[0].workload(case, "normal", self.device)
        inputs = workload.make_inputs()
        for candidate in candidates:
            with contextlib.suppress(Dropped), candidate.turn():
                for way in candidate.prepare(inputs).values():
                    start(workload, way)
                    workload.run(way.call, min(case.microbatches or 1, CHECKED_STEPS))

    def _probe(self, candidates: list[Candidate]) -> None:
        for candidate, probe in self._with_gates(candidates, Probe, PROBE):
            with contextlib.suppress(Dropped), candidate.turn():
                prepare_s, candidate.timed_hooks = probe.audit(candidate.prepare)
                candidate.note(prepare_s=prepare_s)

    def _time(self, candidates: list[Candidate], request: Request) -> None:
        timing = Interleaved(self._sampler, request.timing)
        for candidate, gate in self._with_gates(candidates, Gate, request.case.data):
            with contextlib.suppress(Dropped), candidate.turn():
                timing.enter(candidate, gate, gate.admit(candidate.prepare))
            if request.workers > 1:
                candidate.note(fingerprint=gate.fingerprint)
        if request.profile and self.device.type == "cuda":
            timing.profile()
        timing.run()
        for candidate in candidates:
            if candidate.alive and not request.profile and self.ceilings:
                self._hold_to(self.ceilings, candidate, request)

    def _hold_to(self, ceilings: Ceilings, candidate: Candidate, request: Request) -> None:
        case, is_baseline = request.case, candidate.spec.name == BASELINE
        median_us = statistics.median(candidate.outcome.samples_us)
        least_us = ceilings.least_us(case, is_baseline, request.timing, cache_bytes(self.device))
        if median_us < least_us:
            candidate.fail("wrong", f"it took {median_us:.3g} us, and this GPU needs at least {least_us:.3g} us")
            return
        candidate.note(roofline_fraction=(fraction := ceilings.floor_us(case, is_baseline) / median_us))
        if fraction > IMPLAUSIBLE:
            candidate.warn("faster than the GPU's measured ceilings allow, unless the data stays in the cache")

    def _with_gates(self, candidates: list[Candidate], kind: type[_G], data: str) -> Iterator[tuple[Candidate, _G]]:
        """Candidates with the same formats share one gate, and so the very same operands."""
        gate = None
        for candidate in candidates:
            if not candidate.alive:
                continue
            case, last = candidate.case, gate and (type(gate.workload), gate.workload.formats)
            if gate is None or last != (candidate.workload, case.recipe.formats):
                gate = None
                gate = kind(candidate.workload(case, data, self.device))
            yield candidate, gate

    def _freeze_imports(self) -> None:
        """Each case ends with a collection, which need not visit all that torch and the providers have imported."""
        if len(sys.modules) != self._modules:
            if self._modules:
                gc.collect()
            self._modules = len(sys.modules)
            gc.freeze()

    def _free_memory(self, keep_some: bool = False) -> None:
        """The driver is slow to take memory back and to hand it out, so some may stay cached for the next case."""
        gc.collect()
        if self.device.type == "cuda":
            with contextlib.suppress(RuntimeError):
                if not keep_some or torch.cuda.memory_reserved(self.device) > _CACHED_SHARE * self._memory_bytes:
                    torch.cuda.empty_cache()


def _share_the_cache() -> None:
    """Other compilers default to the home folder too, which on a cluster may be read-only."""
    if os.environ.get("GEMMEXP_CACHE_DIR") or not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111
        for variable, folder in _CACHES.items():
            os.environ.setdefault(variable, str(cache_dir() / folder))

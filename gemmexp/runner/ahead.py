"""Compile upcoming cases' kernels into the disk caches, in extra workers, while no case is being timed.

Only a real call makes a library compile, so these workers use the GPU. They are gone before the next sample.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from gemmexp.config.job import Settings
from gemmexp.planning.ops import nbytes
from gemmexp.planning.plan import PlannedCase
from gemmexp.runner import host
from gemmexp.runner.blame import settle
from gemmexp.runner.forecast import Forecast
from gemmexp.runner.handle import Stopped, WorkerHandle
from gemmexp.runner.progress import ProgressDisplay
from gemmexp.runner.protocol import Compiling
from gemmexp.runner.sweep import expand
from gemmexp.spec.case import Case
from gemmexp.spec.messages import DeviceError, Outcome, ProviderSpec

_MOST_PROCESSES = 32
_CASES_PER_PROCESS = 16
_SCHEDULING_S = 180.0
"""No case is begun later than this into a pause."""
_LEAVING_S = 30.0
_HOST_BYTES = 3 << 30
"""Of a worker and its nvcc."""
_CONTEXT_BYTES = 700 << 20
_SHARE_OF_FREE = 0.85


class CompileAhead:
    """For one run. Nothing that happens in its workers reaches a row."""

    def __init__(
        self, settings: Settings, providers: tuple[ProviderSpec, ...], on_gpu: bool, forecast: Forecast
    ) -> None:
        self._settings, self._providers, self._forecast = settings, providers, forecast
        if settings.compile_ahead != "auto":
            self._processes = settings.compile_ahead
        elif on_gpu and not settings.profile:
            self._processes = min(host.usable_cores(), host.free_memory_bytes() // _HOST_BYTES, _MOST_PROCESSES)
        else:
            self._processes = 0
        swept = sum(self._processes if spec.open_options else bool(spec.swept) for spec in providers)
        self._most_shares = max(swept, 1)
        """The most processes that one case can keep busy, each with a share of its swept candidates."""
        self._covered: dict[str, bool] = {}
        """The cases that a pause has dealt with, and whether it tried to compile them or had no room to."""
        self._left_out: dict[str, Outcome] = {}
        """Candidates that would cost a worker, or `timeout_s`, again and again."""

    def observe(self, planned: PlannedCase, device: str, outcomes: Sequence[Outcome]) -> None:
        self._forecast.observe(device, outcomes, self._covered.get(planned.case_id, False))
        self._left_out |= {outcome.label: outcome for outcome in outcomes if outcome.status == "timeout"}

    def due(self, waiting: Iterable[PlannedCase], devices: int) -> list[PlannedCase]:
        """The cases to compile before another is measured; usually none."""
        upcoming = list(itertools.islice(waiting, self._processes * _CASES_PER_PROCESS))
        if not upcoming or upcoming[0].case_id in self._covered:
            return []
        if all(spec.label in self._left_out for spec in self._providers):
            return []
        batch = [planned for planned in upcoming if planned.case_id not in self._covered]
        processes = min(self._processes, len(batch) * self._most_shares)
        asked_for = self._settings.compile_ahead != "auto"
        return batch if asked_for or self._forecast.pays(len(batch), processes, devices) else []

    def compile(self, batch: Sequence[PlannedCase], worker: WorkerHandle, progress: ProgressDisplay) -> bytes:
        """On the device of `worker`. No worker may be measuring. Returns what the extra workers printed."""
        started_s, output = time.monotonic(), b""
        self._forecast.start_over()
        self._covered |= {planned.case_id: False for planned in batch}
        with contextlib.suppress(Stopped, DeviceError):
            before = worker.occupancy()
            host_bytes = host.free_memory_bytes()
            free_bytes = int(_SHARE_OF_FREE * (host_bytes if before.free_bytes is None else before.free_bytes))
            smallest = min(_working_bytes(planned.case) for planned in batch)
            room = min(host_bytes // _HOST_BYTES, free_bytes // (_CONTEXT_BYTES + smallest))
            processes = min(self._processes, len(batch) * self._most_shares, room)
            if processes < (2 if self._settings.compile_ahead == "auto" else 1):
                return output
            # Also those that will fail, so that the forecast learns if pauses are in vain.
            self._covered |= {planned.case_id: True for planned in batch}
            progress.compiling_started(len(batch), processes)
            extras = [worker.extra_worker() for _ in range(processes)]
            with ThreadPoolExecutor(processes) as threads:
                try:
                    done = self._schedule(batch, extras, free_bytes - processes * _CONTEXT_BYTES, threads, progress)
                finally:
                    output = b"".join(threads.map(_dismiss, extras))
            # The driver can list a process for a moment after its death, and rows would be marked as sharing the GPU.
            deadline_s = time.monotonic() + _LEAVING_S
            while worker.occupancy().processes > before.processes and time.monotonic() < deadline_s:
                time.sleep(0.1)
            progress.compiling_finished(done, time.monotonic() - started_s)
        return output

    def _schedule(
        self,
        batch: Sequence[PlannedCase],
        extras: Sequence[WorkerHandle],
        free_bytes: int,
        threads: ThreadPoolExecutor,
        progress: ProgressDisplay,
    ) -> int:
        """Returns how many cases were done. Every extra worker is at rest when this ends, however it ends."""
        # Neighbours in the plan often share a kernel, so they should not be compiled at the same moment.
        stride = -(-len(batch) // len(extras))
        shares = -(-len(extras) // len(batch))
        in_order = [planned for first in range(stride) for planned in batch[first::stride]]
        waiting = [(planned, share) for planned in in_order for share in range(shares)]
        idle, done, deadline_s = list(extras), 0, time.monotonic() + _SCHEDULING_S
        busy: dict[Future[list[Outcome]], tuple[WorkerHandle, int]] = {}
        try:
            while True:
                while idle and waiting and (not done or time.monotonic() < deadline_s):
                    room = free_bytes - sum(needed for _, needed in busy.values())
                    task = next((each for each in waiting if not busy or _working_bytes(each[0].case) <= room), None)
                    if task is None:
                        break
                    waiting.remove(task)
                    (planned, share), extra = task, idle.pop()
                    start = extras.index(extra) / len(extras)
                    work = (extra, planned.case, slice(share, None, shares), start, dict(self._left_out))
                    busy[threads.submit(self._compile_share, *work)] = extra, _working_bytes(planned.case)
                if not busy:
                    break
                for future in wait(busy, timeout=0.2, return_when=FIRST_COMPLETED).done:
                    extra, _ = busy.pop(future)
                    with contextlib.suppress(DeviceError):
                        fatal = [each for each in future.result() if each.status in ("crashed", "timeout")]
                        self._left_out |= {each.label: each for each in fatal}
                        idle.append(extra)
                        done += 1
                        progress.compiling_advanced(done // shares, len(batch))
        finally:
            wait(busy)
        if idle:  # Time ran out, not workers: another pause can take the rest.
            for planned, _ in waiting:
                self._covered.pop(planned.case_id, None)
        return done // shares

    def _compile_share(
        self, extra: WorkerHandle, case: Case, share: slice, start: float, left_out: dict[str, Outcome]
    ) -> list[Outcome]:
        """Each worker begins at its own `start`, a fraction of the candidates, since cases share their kernels."""
        request, timeout_s = Compiling(case, self._providers, False, self._settings.timing), self._settings.timeout_s
        specs, settled = expand(extra, request, timeout_s, left_out)
        first = int(start * len(specs := specs[share]))
        return settle(extra, replace(request, providers=specs[first:] + specs[:first]), timeout_s, left_out, settled)


def _working_bytes(case: Case) -> int:
    """Operands in 16 bits, quantized, and in a provider's layout; and the fp32 temporaries of quantizing a matrix."""
    wide = max(nbytes(case, baseline=True), 2 * case.groups * case.n * case.k)
    return 2 * wide + 12 * max(case.n * case.k, case.m * case.k, case.m * case.n)


def _dismiss(extra: WorkerHandle) -> bytes:
    extra.close()
    return extra.take_output()

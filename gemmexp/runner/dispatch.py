"""Measure one run's missing cases, each whole on one of its devices, and keep the rows as they arrive."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gemmexp.planning.plan import PlannedCase, plan
from gemmexp.results.layout import UNFINISHED
from gemmexp.results.rows import RowMaker
from gemmexp.runner.ahead import CompileAhead
from gemmexp.runner.capturing import capture
from gemmexp.runner.forecast import Forecast
from gemmexp.runner.handle import Stopped, WorkerHandle
from gemmexp.runner.journal import Journal
from gemmexp.runner.progress import ProgressDisplay
from gemmexp.runner.runs import Run
from gemmexp.runner.sweep import provider_specs, settle_all
from gemmexp.spec.identity import work_id
from gemmexp.spec.messages import DeviceError, Machine, Outcome, Request

_PUBLISH_EVERY_S = 10.0
_PUBLISH_SHARE = 0.02
"""The most of a run's time that goes on rewriting its Parquet file."""
_SIGNAL_SPREAD_S = 0.1


class Dispatcher:
    def __init__(
        self,
        run: Run,
        journal: Journal,
        workers: Sequence[WorkerHandle],
        stop: threading.Event,
        progress: ProgressDisplay,
        forecast: Forecast,
    ) -> None:
        self._run, self._journal, self._workers, self._stop, self._progress = run, journal, workers, stop, progress
        self._settings = run.job.settings
        self._on_gpu = workers[0].machine.on_gpu
        self._providers = provider_specs(self._settings, workers[0].machine)
        self._rows = RowMaker(run.job, run.manifest.run_id, run.manifest.sweep_id)
        self._unimportable: dict[str, Outcome] = {}
        local = tuple(spec for spec in self._providers if spec.python is None)
        self._ahead = CompileAhead(self._settings, local, self._on_gpu, forecast)
        self._next_publish_s, self._unpublished = 0.0, False

    def measure_missing(self) -> list[str]:
        """Returns what kept cases from being measured. Raises OSError if rows cannot be kept."""
        finished = self._journal.recover()
        capture([self._run.job])
        cases = plan(self._run.job, shrunk=not self._on_gpu)
        waiting = deque(planned for planned in cases if work_id(planned.case) not in finished)
        self._left = len(waiting)
        self._progress.cases_planned(len(cases) - len(waiting), len(cases))
        try:
            losses = self._schedule(waiting)
            if not waiting or self._stop.is_set():
                return []
            lost = Outcome(provider="", status="error", reason=losses[-1])
            for planned in waiting:
                outcomes = [spec.owning(lost) for spec in self._request(planned).candidates]
                self._keep(planned, outcomes, self._workers[0].machine, placeholder=True)
            return [f"{len(waiting)} case(s) of {self._run.manifest.run_id} were not measured: {losses[-1]}"]
        finally:
            self._publish()
            if not self._left:
                (self._run.folder / UNFINISHED).unlink(missing_ok=True)

    def _schedule(self, waiting: deque[PlannedCase]) -> list[str]:
        """Until no case waits or no device is left. Returns why each lost device was lost."""
        idle = list(self._workers)
        losses: list[str] = []
        busy: dict[Future[list[Outcome]], tuple[WorkerHandle, PlannedCase]] = {}
        with ThreadPoolExecutor(len(idle)) as threads:
            while True:
                while idle and waiting and not self._stop.is_set():
                    if batch := self._ahead.due(waiting, len(idle) + len(busy)):
                        if busy:
                            break  # Compilers would take the cores that the other devices' workers launch from.
                        self._log("compiling ahead", idle[0], self._ahead.compile(batch, idle[0], self._progress))
                        continue
                    worker, planned = idle.pop(0), waiting.popleft()
                    self._progress.case_started(planned)
                    work = (worker, self._request(planned), self._settings.timeout_s, self._unimportable)
                    busy[threads.submit(settle_all, *work)] = worker, planned
                if not busy:
                    return losses
                self._publish_if_due()
                # The timeout lets Python run its signal handlers, whichever thread the signal went to.
                for future in wait(busy, timeout=0.2, return_when=FIRST_COMPLETED).done:
                    worker, planned = busy.pop(future)
                    self._log(f"case {planned.case_id}", worker, worker.take_output())
                    try:
                        if not self._cut_short(outcomes := future.result()):
                            self._keep(planned, outcomes, worker.machine)
                            self._ahead.observe(planned, worker.device, outcomes)
                        idle.append(worker)
                    except Stopped:
                        pass
                    except DeviceError as error:
                        losses.append(f"device {worker.device} was lost: {error}")
                        waiting.appendleft(planned)

    def _cut_short(self, outcomes: Sequence[Outcome]) -> bool:
        """A scheduler signals every process of a job, so a failure at that moment may be no provider's fault."""
        statuses = {outcome.status for outcome in outcomes}
        if "crashed" in statuses:
            time.sleep(_SIGNAL_SPREAD_S)
        return self._stop.is_set() and bool(statuses & {"crashed", "error"})

    def _request(self, planned: PlannedCase) -> Request:
        settings = self._settings
        return Request(planned.case, self._providers, settings.baseline, settings.timing, settings.profile)

    def _keep(self, planned: PlannedCase, outcomes: list[Outcome], machine: Machine, placeholder: bool = False) -> None:
        if outcomes:
            self._journal.append(self._rows.rows(planned, outcomes, machine), placeholder)
        self._left -= not placeholder
        self._unpublished = True
        self._publish_if_due()
        self._progress.case_finished(planned, outcomes)

    def _publish_if_due(self) -> None:
        if self._unpublished and time.monotonic() >= self._next_publish_s:
            self._publish()

    def _publish(self) -> None:
        start_s = time.monotonic()
        self._journal.publish(self._run.results_file)
        end_s, self._unpublished = time.monotonic(), False
        self._next_publish_s = end_s + max(_PUBLISH_EVERY_S, (end_s - start_s) / _PUBLISH_SHARE)

    def _log(self, what: str, worker: WorkerHandle, output: bytes) -> None:
        if output:
            # A log that cannot be written must not cost the rows.
            with contextlib.suppress(OSError), (self._run.folder / "worker.log").open("ab") as log:
                log.write(f"--- {what} on {worker.device}\n".encode() + output.rstrip(b"\n") + b"\n")

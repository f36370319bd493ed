"""Measure runs from this process, on workers that they share, each whatever became of the one before."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from gemmexp.runner.dispatch import Dispatcher
from gemmexp.runner.forecast import Forecast
from gemmexp.runner.journal import Journal
from gemmexp.runner.opening import open_workers
from gemmexp.runner.progress import ProgressDisplay
from gemmexp.runner.resume import on_devices
from gemmexp.runner.runs import JOURNAL, Run, record_runs
from gemmexp.spec.errors import InputError


@dataclass
class Summary:
    """`problems` are what kept a run from finishing, other than an interrupt. A resume needs `resume_with` too."""

    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    interrupted: bool = False
    resume_with: tuple[str, ...] = ()


class Supervisor(ExitStack):
    """Its workers end with it. Setting `stop` is an interrupt, on which a method returns early or raises `Stopped`."""

    def __init__(self, summary: Summary, progress: ProgressDisplay, stop: threading.Event | None = None) -> None:
        super().__init__()
        self.summary, self.stop = summary, stop or threading.Event()
        self._progress, self._forecast = progress, Forecast()
        self._serves: set[Any] = set()

    def open(self, runs: Sequence[Run]) -> None:
        """Start workers, unless those that there are will do: Hydra can give each job its own folder and variables."""
        jobs = [run.job for run in runs]
        place = (Path.cwd(), *jobs[0].environment.items())
        needs: set[Any] = {(place, device) for job in jobs for device in job.settings.device}
        needs |= {(place, entry.python) for job in jobs for entry in job.settings.provider.values()}
        if not needs <= self._serves:
            self.close()
            self._serves = set()
            with env_override(jobs[0].environment):
                self._workers = open_workers(jobs, self.stop, self, [run.manifest.working_dir for run in runs])
            self._serves = needs

    def begin(self, runs: Sequence[Run]) -> None:
        """Record `runs`. Raises InputError if one cannot be measured here, before anything is written."""
        self.open(runs)
        models = {device: worker.machine.device for device, worker in self._workers.items()}
        runs = [on_devices(run, [models[device] for device in run.job.settings.device]) for run in runs]
        record_runs(runs)
        self.summary.runs += runs

    def measure(self, run: Run, searching: bool = False) -> None:
        """In a search, how many runs are still to come is not known."""
        runs = self.summary.runs
        index = [each.manifest.run_id for each in runs].index(run.manifest.run_id)
        self._progress.run_started(run, index, None if searching else len(runs))
        try:
            self.open([run])
            with env_override(run.job.environment), closing(Journal(run.folder / JOURNAL)) as journal:
                own = [self._workers[device] for device in run.job.settings.device]
                dispatcher = Dispatcher(runs[index], journal, own, self.stop, self._progress, self._forecast)
                self.summary.problems += dispatcher.measure_missing()
        except OSError as error:
            cause = error.strerror or error
            self.summary.problems.append(f"cannot write the results of {run.manifest.run_id}: {cause}")
        except InputError as error:
            self.summary.problems.append(str(error))

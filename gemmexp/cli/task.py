"""Hydra's task function: measure one job, in the command's own process or wherever a launcher has sent it."""

import contextlib
import logging
import math
import pickle
import signal
import statistics
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import pyarrow.parquet as pq
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from gemmexp.cli import EXIT_INTERRUPTED
from gemmexp.config.library import Library
from gemmexp.config.validation import job_of
from gemmexp.planning.plan import checked
from gemmexp.runner.handle import Stopped
from gemmexp.runner.interrupts import stop_on_signal
from gemmexp.runner.progress import say, showing_progress
from gemmexp.runner.resume import run_named
from gemmexp.runner.runs import Run
from gemmexp.runner.supervisor import Summary, Supervisor
from gemmexp.spec.errors import InputError
from gemmexp.spec.messages import BASELINE

WANTED = "wanted"
"""A file among the notes, for as long as the command has not cancelled its jobs."""


@dataclass
class Task:
    """`run_ids` are the runs that were recorded beforehand, by job number; a search has none.

    In the command's process there is a `supervisor`. Elsewhere a job has its own, and leaves its summary in `notes`.
    """

    library: Library
    config_dir: Path | None
    typed: list[str]
    run_ids: list[str]
    sweep_id: str | None
    supervisor: Supervisor | None = None
    notes: Path | None = None
    device: str | None = None
    requeues: bool = False

    def __call__(self, config: DictConfig) -> float:
        if not self.supervisor:
            return self._launched(config, cast(Path, self.notes))
        with stop_on_signal(self.supervisor.stop):
            objective = self._measure(config, self.supervisor)
        if self.supervisor.stop.is_set():
            raise KeyboardInterrupt
        return objective

    def _launched(self, config: DictConfig, notes: Path) -> float:
        """Slurm pre-empts with SIGTERM, which the workers die of, and only later signals submitit to requeue."""
        summary, stop = Summary(), threading.Event()
        with stop_on_signal(stop, self.requeues) as caught, showing_progress(bar=False) as progress:
            with Supervisor(summary, progress, stop) as supervisor:
                objective = self._measure(config, supervisor)
            with contextlib.suppress(OSError):
                (notes / f"{_number():06}.pickle").write_bytes(pickle.dumps(summary))
        if self.requeues and caught == {signal.SIGTERM} and (notes / WANTED).exists():
            say("SIGTERM: the finished cases are kept, and measuring goes on until the job is requeued or killed")
            return self._launched(config, notes)
        if caught:
            # Returning would report the job as finished, though Slurm may yet requeue it.
            raise SystemExit(EXIT_INTERRUPTED) if self.requeues else KeyboardInterrupt
        return objective

    def _measure(self, config: DictConfig, supervisor: Supervisor) -> float:
        try:
            if self.supervisor and self.run_ids:
                run = supervisor.summary.runs[_number()]  # It was composed from the same overrides, and checked.
            else:
                supervisor.begin([run := self._run_of(config)])
            logging.getLogger(__name__).debug("Run %s:\n%s", run.manifest.run_id, run.job.composed_yaml)
            supervisor.measure(run, searching=bool(self.supervisor and not self.run_ids))
            return _objective(run)
        except InputError as error:
            if not supervisor.stop.is_set():
                say(f"gemmexp: job {_number()}: {error}")
                supervisor.summary.problems.append(str(error))
        except Stopped:
            pass
        return math.inf

    def _run_of(self, config: DictConfig) -> Run:
        hydra, number = HydraConfig.get(), _number()
        run_id = self.run_ids[number] if self.run_ids else f"r{str(self.sweep_id)[1:]}-{number:04}"
        with contextlib.chdir(hydra.runtime.cwd):
            (job,) = checked([job_of(config, hydra, self.library, self.config_dir, self.typed)])
            run = run_named(job, run_id, self.sweep_id)
        if self.device and run.job.settings.device == ("auto",) and "device" not in run.job.typed:
            return replace(run, job=run.job.with_settings(device=(self.device,)))
        return run


def _number() -> int:
    return OmegaConf.select(cast(DictConfig, HydraConfig.get()), "job.num", default=0)


def _objective(run: Run) -> float:
    """The geometric mean of the first provider's times, in µs. It is infinite unless every case has one."""
    provider = next(iter(run.job.settings.provider), BASELINE)
    if not run.results_file.exists():
        return math.inf
    times_us: dict[str, float] = {}
    for row in pq.read_table(run.results_file, columns=["case_id", "provider", "status", "median_us"]).to_pylist():
        time_us = row["median_us"] if (row["provider"], row["status"]) == (provider, "ok") else None
        times_us[row["case_id"]] = min(times_us.get(row["case_id"], math.inf), time_us or math.inf)
    return round(statistics.geometric_mean(times_us.values() or [math.inf]), 6)

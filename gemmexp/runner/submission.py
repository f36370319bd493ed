"""Hand runs to hydra-submitit-launcher and wait for them.

Every run is recorded first and each job is a resume of one, so a job that is requeued goes on where it stopped.
"""

import contextlib
import os
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import submitit
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from submitit.core.utils import FailedJobError, UncompletedJobError

from gemmexp.config.job import Job
from gemmexp.config.launcher import LOCAL, SLURM, Launcher
from gemmexp.config.overrides import literal
from gemmexp.runner.interrupts import raise_on_sigterm
from gemmexp.runner.journal import Journal
from gemmexp.runner.resume import resumed_runs
from gemmexp.runner.runs import JOURNAL, Run, check_output, new_runs, record_runs
from gemmexp.runner.slurm_queue import watching_the_queue
from gemmexp.runner.supervisor import Summary
from gemmexp.spec.errors import InputError

_STOP_WAIT_S = 30

Task = Callable[[Sequence[str]], list[str]]
"""Runs in the job, given the overrides that resume a run. Returns what kept it from finishing."""


def submit(jobs: Sequence[Job], sweep: bool, launcher: Launcher, task: Task, say: Callable[[str], None]) -> Summary:
    """Raises InputError only before anything has been submitted. An interrupt cancels the jobs."""
    if launcher.kind == SLURM and not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH; submit from a Slurm login node")
    resuming = any(job.settings.resume for job in jobs)
    runs = resumed_runs(jobs) if resuming else new_runs(jobs, [()] * len(jobs), sweep)
    for output in dict.fromkeys(run.job.settings.output_path for run in runs):
        check_output(output)
    name = runs[0].manifest.sweep_id or runs[0].manifest.run_id
    folder = runs[0].job.settings.output_path / "launches" / f"{name}-{secrets.token_hex(2)}"
    plugin = _plugin(launcher, folder, task)
    record_runs(runs)
    own_files = ("--config-dir", str(jobs[0].config_dir)) if jobs[0].config_dir else ()
    summary, queue = Summary(runs, resume_with=(*launcher.overrides, *own_files)), _Queue(launcher.kind, folder)
    size = launcher.batch_size or len(runs)
    say(f"Submitting {name} with {launcher.kind}; the jobs' logs are in {folder}")
    try:
        with raise_on_sigterm(), watching_the_queue():
            for first in range(0, len(runs), size):
                batch = [[f"+arguments={_arguments(run, launcher)}"] for run in runs[first : first + size]]
                summary.problems += queue.launch(plugin, batch, first)
                say(f"[{first + len(batch)}/{len(runs)}] jobs ended")
    except KeyboardInterrupt:
        summary.interrupted = True
        queue.cancel()
        _wait_until_closed(runs)
    return summary


def _arguments(run: Run, launcher: Launcher) -> str:
    """A list in Hydra's grammar. The job gets the controls that hold now, not those that the run began with."""
    settings = run.job.settings
    devices = list(settings.device)
    if launcher.device and devices == ["auto"] and "device" not in run.job.typed:
        devices = [launcher.device]
    overrides = [
        f"resume={run.manifest.run_id}",
        f"output_dir={literal(str(settings.output_path))}",
        f"device=[{','.join(devices)}]",
        f"timeout_s={settings.timeout_s}",
        f"compile_ahead={settings.compile_ahead}",
    ]
    return f"[{','.join(map(literal, overrides))}]"


def _plugin(launcher: Launcher, folder: Path, task: Task) -> Any:
    """The launcher, under a Hydra config that holds nothing of a job but the arguments of its task."""
    loader = ConfigLoaderImpl(create_config_search_path(None))
    overrides = [f"hydra/launcher={launcher.kind}", f"hydra.sweep.dir={literal(str(folder / 'hydra'))}"]
    overrides += ["hydra.job.name=gemmexp", "hydra.job.chdir=false", "hydra.output_subdir=null"]
    overrides += ["hydra/job_logging=none", "hydra.sweep.subdir=."]

    def run_task(config: DictConfig) -> list[str]:
        return task(list(config.arguments))

    try:
        config = loader.load_configuration(None, overrides, RunMode.MULTIRUN)
        config.hydra.launcher.submitit_folder = "${hydra.sweep.dir}/../%j"
        for name, value in launcher.options.items():
            OmegaConf.update(config.hydra.launcher, name, value, force_add=True)
        context = HydraContext(config_loader=loader, callbacks=Callbacks())
        return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=run_task, config=config)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"hydra.launcher: {str(error).splitlines()[0]}") from None


class _Queue:
    """The plugin keeps its jobs to itself and gives up at the first that fails, so they are found by their folders."""

    def __init__(self, kind: str, folder: Path) -> None:
        self._kind, self._folder = kind, folder
        self._ended: set[str] = set()

    def launch(self, plugin: Any, batch: Sequence[Sequence[str]], first: int) -> list[str]:
        """Waits for all of `batch`, and returns its problems."""
        failure = None
        try:
            plugin.launch(batch, first)
        except (FailedJobError, UncompletedJobError, OSError, ValueError) as error:
            failure = " ".join(str(error).split())
        jobs = self._unended()
        if not jobs:
            return [f"the jobs could not be submitted: {failure}"]
        return [problem for job in jobs for problem in self._problems(job)]

    def cancel(self) -> None:
        for job in self._unended():
            if self._kind == SLURM:
                job.cancel(check=False)
                continue
            # A local job's id is the id of a child process, which passes the signal on.
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(int(job.job_id), os.WNOHANG) == (0, 0):
                    os.kill(int(job.job_id), signal.SIGTERM)

    def _unended(self) -> list[submitit.Job[Any]]:
        kind = submitit.LocalJob if self._kind == LOCAL else submitit.SlurmJob
        ids = sorted({file.parent.name for file in self._folder.glob("[0-9]*/*_submitted.pkl")} - self._ended)
        return [kind(self._folder / "%j", job_id) for job_id in ids]

    def _problems(self, job: submitit.Job[Any]) -> Iterator[str]:
        if self._kind == LOCAL:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(int(job.job_id), 0)
        job.wait()
        self._ended.add(job.job_id)
        try:
            yield from job.result().return_value
        except Exception as error:  # noqa: BLE001 (whatever the job raised; it must not end the other jobs)
            cause = str(error).strip().partition("\n")[0]
            if not job.paths.result_pickle.exists():
                cause = "it was killed or cancelled"
            yield f"job {job.job_id} did not finish: {cause} (see {job.paths.folder})"


def _wait_until_closed(runs: Sequence[Run]) -> None:
    """A job that was told to stop holds its journal until it has published its rows."""
    deadline_s = time.monotonic() + _STOP_WAIT_S
    for run in runs:
        while time.monotonic() < deadline_s:
            with contextlib.suppress(InputError):
                Journal(run.folder / JOURNAL).close()
                break
            time.sleep(0.1)

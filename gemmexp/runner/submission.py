"""What hydra-submitit-launcher leaves undone: outlasting a job that is killed, and cancelling on an interrupt."""

import contextlib
import functools
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import submitit
from hydra.core.utils import JobReturn, JobStatus
from submitit.core.utils import FailedJobError

from gemmexp.config.hydra_state import patched
from gemmexp.runner.slurm_queue import QueueWatcher


@contextlib.contextmanager
def through_submitit(problems: list[str], wanted: Path) -> Iterator[None]:
    """The plugin keeps its jobs to itself, so they are taken from its executor. Cancelling removes `wanted`."""
    submit = submitit.AutoExecutor.map_array
    jobs: list[submitit.Job[Any]] = []

    def map_array(*arguments: Any) -> list[Any]:
        jobs.extend(submitted := submit(*arguments))
        return [SimpleNamespace(results=functools.partial(_results, job, problems)) for job in submitted]

    watcher = QueueWatcher(delay_s=60)
    with patched(submitit.AutoExecutor, "map_array", map_array), patched(submitit.SlurmJob, "watcher", watcher):
        try:
            yield
        except FailedJobError as error:
            problems.append(f"the jobs could not be submitted: {' '.join(str(error).split())}")
        except KeyboardInterrupt:
            wanted.unlink()
            for job in jobs:
                if isinstance(job, submitit.SlurmJob):
                    job.cancel(check=False)
                elif not job.done():  # A local job's id is the id of a child process, which passes the signal on.
                    os.kill(int(job.job_id), signal.SIGTERM)
            raise


def _results(job: submitit.Job[Any], problems: list[str]) -> list[JobReturn]:
    try:
        (ended := job.result()).return_value  # noqa: B018 (raises what the job raised)
        return [ended]
    except Exception as error:  # noqa: BLE001 (it must not end the other jobs)
        cause = str(error).strip().partition("\n")[0] if job.paths.result_pickle.exists() else "killed or cancelled"
        problems.append(f"job {job.job_id} did not finish: {cause} (see {job.paths.folder})")
        lost = JobReturn(status=JobStatus.COMPLETED)
        lost.return_value = math.inf
        return [lost]

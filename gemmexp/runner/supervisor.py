"""Run jobs: start a worker per device, open the runs, and measure each run whatever became of the one before."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from gemmexp.config.job import Job
from gemmexp.runner.dispatch import Dispatcher
from gemmexp.runner.forecast import Forecast
from gemmexp.runner.handle import Stopped, open_workers
from gemmexp.runner.interrupts import stop_on_signal
from gemmexp.runner.journal import Journal
from gemmexp.runner.observer import Observer
from gemmexp.runner.resume import on_devices, resumed_runs
from gemmexp.runner.runs import JOURNAL, Run, check_output, new_runs, record_runs
from gemmexp.spec.errors import InputError


@dataclass
class Summary:
    """`problems` are what kept a run from finishing, other than an interrupt. A resume needs `resume_with` too."""

    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    interrupted: bool = False
    resume_with: tuple[str, ...] = ()


def supervise(jobs: Sequence[Job], sweep: bool, observer: Observer, stop: threading.Event | None = None) -> Summary:
    """Raises InputError only before anything has been measured. Setting `stop` is an interrupt."""
    resumed = resumed_runs(jobs) if any(job.settings.resume for job in jobs) else []
    jobs = [run.job for run in resumed] or jobs
    for output in dict.fromkeys(job.settings.output_path for job in jobs):
        check_output(output)
    summary, forecast, stop = Summary(), Forecast(), stop or threading.Event()
    with stop_on_signal(stop), ExitStack() as cleanup:
        try:
            workers = open_workers(jobs, stop, cleanup, [run.manifest.working_dir for run in resumed])
        except Stopped:
            return Summary(interrupted=True)
        models = [[workers[device].machine.device for device in job.settings.device] for job in jobs]
        resumed = [on_devices(run, found) for run, found in zip(resumed, models, strict=False)]
        summary.runs = resumed or new_runs(jobs, models, sweep)
        record_runs(summary.runs)
        for index, run in enumerate(summary.runs):
            if stop.is_set():
                break
            observer.run_started(run, index, len(summary.runs))
            try:
                with closing(Journal(run.folder / JOURNAL)) as journal:
                    own = [workers[device] for device in run.job.settings.device]
                    summary.problems += Dispatcher(run, journal, own, stop, observer, forecast).measure_missing()
            except OSError as error:
                summary.problems.append(f"cannot write the results of {run.manifest.run_id}: {error.strerror or error}")
            except InputError as error:
                summary.problems.append(str(error))
    summary.interrupted = stop.is_set()
    return summary

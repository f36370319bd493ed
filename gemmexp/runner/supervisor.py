"""Run jobs: start a worker per device, open the runs, and measure each run whatever became of the one before."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from gemmexp.config.errors import InputError
from gemmexp.config.job import Job
from gemmexp.measure.messages import DeviceError
from gemmexp.runner.dispatch import Dispatcher, Observer
from gemmexp.runner.interrupts import stop_on_signal
from gemmexp.runner.journal import Journal
from gemmexp.runner.resume import check_devices, resumed_runs
from gemmexp.runner.runs import Run, check_output, new_runs
from gemmexp.runner.station import Station, Stopped


@dataclass
class Summary:
    """`problems` are what kept a run from finishing, other than an interrupt."""

    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    interrupted: bool = False


def supervise(jobs: Sequence[Job], sweep: bool, observer: Observer) -> Summary:
    """Raises InputError only before anything has been measured."""
    resumed = resumed_runs(jobs) if any(job.settings.resume for job in jobs) else []
    jobs = [run.job for run in resumed] or jobs
    for output in dict.fromkeys(job.settings.output_path for job in jobs):
        check_output(output)
    summary, stop = Summary(), threading.Event()
    with stop_on_signal(stop), ExitStack() as cleanup:
        try:
            stations = open_stations(jobs, stop, cleanup)
        except Stopped:
            return Summary(interrupted=True)
        models = [[stations[device].machine.device for device in job.settings.device] for job in jobs]
        for run, found in zip(resumed, models, strict=False):
            check_devices(run, found)
        summary.runs = resumed or new_runs(jobs, models, sweep)
        _record(summary.runs)
        for index, run in enumerate(summary.runs):
            if stop.is_set():
                break
            observer.run_started(run, index, len(summary.runs))
            try:
                with closing(Journal(run.folder / "journal.jsonl")) as journal:
                    own = [stations[device] for device in run.job.settings.device]
                    summary.problems += Dispatcher(run, journal, own, stop, observer).measure_missing()
            except OSError as error:
                summary.problems.append(f"cannot write the results of {run.manifest.run_id}: {error.strerror or error}")
            except InputError as error:
                summary.problems.append(str(error))
    summary.interrupted = stop.is_set()
    return summary


def open_stations(jobs: Sequence[Job], stop: threading.Event, cleanup: ExitStack) -> dict[str, Station]:
    """One for each device that any job names. The workers load torch at the same time, and serve every job."""
    folders = [*dict.fromkeys(job.config_dir for job in jobs if job.config_dir), Path.cwd()]
    devices = dict.fromkeys(device for job in jobs for device in job.settings.device)
    stations = {device: cleanup.enter_context(closing(Station(device, folders, stop))) for device in devices}
    for step in (Station.launch, Station.connect):
        for device, station in stations.items():
            try:
                step(station)
            except DeviceError as error:
                raise InputError(f"device={device}: {error}") from None
    return stations


def _record(runs: Sequence[Run]) -> None:
    """All at the start, so that a sweep can be resumed with the jobs that it never reached."""
    try:
        for run in runs:
            if run.folder.exists():
                Journal(run.folder / "journal.jsonl").close()  # refuses a run that is still going
        for run in runs:
            run.record()
    except OSError as error:
        raise InputError(f"output_dir: cannot write {error.filename or run.folder}: {error.strerror}") from None

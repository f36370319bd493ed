"""Start the workers that jobs need, and refuse what only a worker can find fault with."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from gemmexp.config.job import Job, ProviderConfig
from gemmexp.runner.handle import Fault, WorkerHandle
from gemmexp.runner.options import ProviderRefused
from gemmexp.runner.protocol import OptionsQuery
from gemmexp.spec.errors import InputError
from gemmexp.spec.messages import DeviceError, ProviderSpec


def open_workers(
    jobs: Sequence[Job], stop: threading.Event, cleanup: contextlib.ExitStack, begun_in: Sequence[Path | None] = ()
) -> dict[str, WorkerHandle]:
    """One for each device that any job names. The workers load torch at the same time, and serve every job.

    They also import from `begun_in`, the working folders of the runs that are resumed. Raises InputError if a device or
    a provider's environment is unusable, or if a provider does not take one of its options.
    """
    folders = list(
        dict.fromkeys(filter(None, [*(each for job in jobs for each in job.folders), *begun_in, Path.cwd()]))
    )
    devices = dict.fromkeys(device for job in jobs for device in job.settings.device)
    workers = {device: WorkerHandle(device, folders, stop) for device in devices}
    for worker in workers.values():
        cleanup.callback(worker.close)
    for step in (WorkerHandle.launch, WorkerHandle.connect):
        for device, worker in workers.items():
            try:
                step(worker)
            except DeviceError as error:
                raise InputError(f"device={device}: {error}") from None
    _open_guests(jobs, workers, cleanup)
    _check_options(jobs, workers)
    return workers


def _entries(job: Job, worker: WorkerHandle) -> dict[str, ProviderConfig]:
    left_out = job.settings.cpu_only if worker.machine.on_gpu else ()
    return {name: entry for name, entry in job.settings.provider.items() if name not in left_out}


def _open_guests(jobs: Sequence[Job], workers: Mapping[str, WorkerHandle], cleanup: contextlib.ExitStack) -> None:
    guests = {
        worker.within(entry.python): (name, entry.python)
        for job in jobs
        for worker in map(workers.__getitem__, job.settings.device)
        for name, entry in _entries(job, worker).items()
        if entry.python
    }
    for guest in guests:
        cleanup.callback(guest.close)
    for step in (WorkerHandle.launch, WorkerHandle.connect):
        for guest, (name, python) in guests.items():
            try:
                step(guest)
            except DeviceError as error:
                needs = "Python 3.11 or later and torch, and pydantic if its Python is not this one's version"
                raise ProviderRefused(f"provider.{name}.python={python}: {error}. It needs {needs}") from None


def _check_options(jobs: Sequence[Job], workers: Mapping[str, WorkerHandle]) -> None:
    asked = set()
    for job in jobs:
        worker = workers[job.settings.device[0]]
        for name, entry in _entries(job, worker).items():
            options = dict.fromkeys((*entry.options, *entry.sweep))
            if options and (question := (entry.target, entry.python, *options)) not in asked:
                asked.add(question)
                query = OptionsQuery(ProviderSpec(name, entry.target, options))
                # A module that costs a worker does so again in the first case, whose row then says how.
                with contextlib.suppress(Fault, DeviceError):
                    if reason := worker.within(entry.python).attempt(query, job.settings.timeout_s)[0].reason:
                        raise ProviderRefused(reason)

"""Start the workers that jobs need, and refuse what only a worker can find fault with."""

import contextlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from gemmexp.config.job import Job
from gemmexp.runner.handle import Fault, WorkerHandle
from gemmexp.runner.options import ProviderRefused
from gemmexp.runner.protocol import OptionsQuery
from gemmexp.runner.sweep import provider_specs
from gemmexp.spec.errors import InputError
from gemmexp.spec.messages import DeviceError

_GUEST_NEEDS = "Python 3.11 or later and torch, and pydantic if its Python is not this one's version"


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
    _start(workers.values(), cleanup, lambda worker, error: InputError(f"device={worker.device}: {error}"))
    guests = {
        worker.within(spec.python): f"provider.{spec.name}.python={spec.python}"
        for job in jobs
        for worker in map(workers.__getitem__, job.settings.device)
        for spec in provider_specs(job.settings, worker.machine)
        if spec.python
    }
    _start(guests, cleanup, lambda guest, error: ProviderRefused(f"{guests[guest]}: {error}. It needs {_GUEST_NEEDS}"))
    _check_options(jobs, workers)
    return workers


def _start(workers: Collection[WorkerHandle], cleanup: contextlib.ExitStack, refusal: Callable[..., Exception]) -> None:
    try:
        for worker in workers:
            cleanup.callback(worker.close)
            worker.launch()
        for worker in workers:
            worker.connect()
    except DeviceError as error:
        raise refusal(worker, error) from None


def _check_options(jobs: Sequence[Job], workers: Mapping[str, WorkerHandle]) -> None:
    asked = set()
    for job in jobs:
        worker = workers[job.settings.device[0]]
        for spec in provider_specs(job.settings, worker.machine):
            if spec.options and (question := (spec.target, spec.python, *spec.options)) not in asked:
                asked.add(question)
                # A module that costs a worker does so again in the first case, whose row then says how.
                with contextlib.suppress(Fault, DeviceError):
                    (answer,) = worker.within(spec.python).attempt(OptionsQuery(spec), job.settings.timeout_s)
                    if answer.reason:
                        raise ProviderRefused(answer.reason)

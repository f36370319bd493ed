"""Ask the providers which cases they would skip on this machine, without making an operand."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from gemmexp.config.job import Job
from gemmexp.planning.plan import PlannedCase
from gemmexp.runner.opening import open_workers
from gemmexp.runner.protocol import Screening
from gemmexp.runner.sweep import provider_specs, settle_all
from gemmexp.spec.messages import Machine, Outcome


def check_providers(jobs: Sequence[Job]) -> None:
    """Raises InputError if a provider's entry is at fault. That needs none of the jobs' devices."""
    with ExitStack() as cleanup:
        open_workers([job.with_settings(device=("cpu",)) for job in jobs], threading.Event(), cleanup)


def screen(plans: Sequence[tuple[Job, Sequence[PlannedCase]]]) -> Iterator[tuple[Machine, PlannedCase, Outcome]]:
    """An `ok` outcome means that the provider would try. Raises InputError if a job's device is absent."""
    with ExitStack() as cleanup:
        workers = open_workers([job for job, _ in plans], threading.Event(), cleanup)
        for job, cases in plans:
            settings, worker = job.settings, workers[job.settings.device[0]]
            providers = provider_specs(settings, worker.machine)
            unimportable: dict[str, Outcome] = {}
            for planned in cases:
                request = Screening(planned.case, providers, baseline=False, timing=settings.timing)
                for outcome in settle_all(worker, request, settings.timeout_s, unimportable):
                    yield worker.machine, planned, outcome

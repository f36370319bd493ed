"""Get an outcome for every candidate of a case, whatever some of them do to the worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gemmexp.runner.handle import Fault, WorkerHandle
from gemmexp.spec.messages import BASELINE, Outcome, Request


def settle(
    worker: WorkerHandle,
    request: Request,
    timeout_s: float,
    skipped: dict[str, Outcome],
    known: Mapping[str, Outcome] = {},
) -> list[Outcome]:
    """Repeat the case without each candidate that costs a worker, so that the others are still timed together.

    Those in `skipped`, by label or by provider, are not tried, and a provider whose import costs a worker is added.
    `known` has the outcomes that some labels already have in this case.
    """
    everyone = {spec.label: spec for spec in request.candidates}
    settled = dict(known)
    retried = False
    while True:
        for label, spec in everyone.items():
            if outcome := skipped.get(label) or skipped.get(spec.name):
                settled.setdefault(label, outcome)
        if not (left := [label for label in everyone if label not in settled]):
            return [spec.owning(settled[label]) for label, spec in everyone.items()]
        try:
            settled |= zip(left, worker.attempt(_only(request, left), timeout_s), strict=True)
        except Fault as fault:
            if fault.culprit in left:
                settled[fault.culprit] = fault.outcome
                if fault.importing:
                    skipped[everyone[fault.culprit].name] = fault.outcome
            elif not fault.innocent and not retried:
                retried = True  # An earlier case may have done the damage.
            else:
                culprits = {} if fault.innocent or len(left) == 1 else _failing_alone(worker, request, left, timeout_s)
                settled |= culprits or dict.fromkeys(left, _unblamed(fault))


def _failing_alone(
    worker: WorkerHandle, request: Request, suspects: Sequence[str], timeout_s: float
) -> dict[str, Outcome]:
    """Damage can show after its provider has returned: a corrupt heap, a stray thread. Try each one by itself."""
    outcomes = {}
    for label in suspects:
        try:
            worker.attempt(_only(request, [label]), timeout_s)
        except Fault as fault:
            outcomes[label] = fault.outcome if fault.culprit == label else _unblamed(fault)
    return outcomes


def _unblamed(fault: Fault) -> Outcome:
    when = "before any provider ran" if fault.innocent else "between this provider's calls"
    return replace(fault.outcome, reason=f"{when}: {fault.outcome.reason}")


def _only(request: Request, kept: Collection[str]) -> Request:
    providers = tuple(spec for spec in request.providers if spec.label in kept)
    return replace(request, providers=providers, baseline=BASELINE in kept)

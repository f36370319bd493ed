"""Get an outcome for every provider of a case, whatever some of them do to the worker."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gemmexp.runner.handle import Fault, WorkerHandle
from gemmexp.spec.messages import BASELINE, Outcome, Request


def names(request: Request) -> list[str]:
    """Who gets a row, in the order of the rows."""
    return [provider.name for provider in request.providers] + [BASELINE] * request.baseline


def settle(worker: WorkerHandle, request: Request, timeout_s: float, unimportable: dict[str, Outcome]) -> list[Outcome]:
    """Repeat the case without each provider that costs a worker, so that the others are still timed together.

    `unimportable` holds the providers whose import cost a worker. They are not tried again, and new ones are added.
    """
    everyone = names(request)
    settled = dict(unimportable)
    retried = False
    while left := [name for name in everyone if name not in settled]:
        try:
            found = {outcome.provider: outcome for outcome in worker.attempt(_only(request, left), timeout_s)}
            silent = Outcome(provider="", status="error", reason="the worker gave no outcome")
            settled |= {name: found.get(name) or replace(silent, provider=name) for name in left}
        except Fault as fault:
            culprit = fault.outcome.provider
            if culprit in left:
                settled[culprit] = fault.outcome
                if fault.importing:
                    unimportable[culprit] = fault.outcome
            elif not fault.innocent and not retried:
                retried = True  # An earlier case may have done the damage.
            else:
                culprits = [] if fault.innocent or len(left) == 1 else _failing_alone(worker, request, left, timeout_s)
                settled |= {each.provider: each for each in culprits or [_unblamed(fault, name) for name in left]}
    options = {provider.name: provider.options for provider in request.providers}
    return [replace(settled[name], options=options.get(name, {})) for name in everyone]


def _failing_alone(worker: WorkerHandle, request: Request, suspects: Sequence[str], timeout_s: float) -> list[Outcome]:
    """Damage can show after its provider has returned: a corrupt heap, a stray thread. Try each one by itself."""
    outcomes = []
    for name in suspects:
        try:
            worker.attempt(_only(request, [name]), timeout_s)
        except Fault as fault:
            outcomes.append(fault.outcome if fault.outcome.provider == name else _unblamed(fault, name))
    return outcomes


def _unblamed(fault: Fault, name: str) -> Outcome:
    when = "before any provider ran" if fault.innocent else "between this provider's calls"
    return replace(fault.outcome, provider=name, reason=f"{when}: {fault.outcome.reason}")


def _only(request: Request, kept: Collection[str]) -> Request:
    providers = tuple(provider for provider in request.providers if provider.name in kept)
    return replace(request, providers=providers, baseline=BASELINE in kept)

"""From a job's providers to a case's candidates: one for each combination of the options that are swept."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemmexp.config.job import Settings
from gemmexp.runner.blame import settle
from gemmexp.runner.handle import WorkerHandle
from gemmexp.runner.protocol import Screening
from gemmexp.spec.messages import BASELINE, DeviceError, Machine, Outcome, ProviderSpec, Request

_SAME_OPERANDS = 1e-3


def provider_specs(settings: Settings, machine: Machine) -> tuple[ProviderSpec, ...]:
    """Each `_sweep_` is expanded. What `all` stands for depends on the case: see `expand`."""
    return tuple(
        spec
        for name, provider in settings.provider.items()
        if not (machine.on_gpu and name in settings.cpu_only)
        for spec in _combinations(
            ProviderSpec(name, provider.target, provider.options, python=provider.python), provider.sweep
        )
    )


def expand(
    worker: WorkerHandle, request: Request, timeout_s: float, skipped: dict[str, Outcome]
) -> tuple[tuple[ProviderSpec, ...], dict[str, Outcome]]:
    """The case's candidates, with the providers' own values for `all`; and the outcomes of those that gave none."""
    if not (asking := tuple(spec for spec in request.providers if spec.open_options)):
        return request.providers, {}
    answers = settle(worker, Screening(request.case, asking, False, request.timing), timeout_s, skipped)
    listed = {answer.label: answer.listed for answer in answers if answer.status == "ok"}
    specs = {each.label: each for spec in request.providers for each in _combinations(spec, listed.get(spec.label, {}))}
    return tuple(specs.values()), {answer.label: answer for answer in answers if answer.status != "ok"}


def settle_all(worker: WorkerHandle, request: Request, timeout_s: float, skipped: dict[str, Outcome]) -> list[Outcome]:
    """An outcome for each of the case's candidates. Environments take turns, each with a baseline of its own."""
    outcomes: list[Outcome] = []
    for python in dict.fromkeys(spec.python for spec in request.providers) or [None]:
        providers = tuple(spec for spec in request.providers if spec.python == python)
        own = replace(request, providers=providers, workers=1 + len(worker.guests))
        handle = worker.within(python)
        try:
            specs, known = expand(handle, own, timeout_s, skipped)
            settled = settle(handle, replace(own, providers=specs), timeout_s, skipped, known)
        except DeviceError as error:
            if python is None:
                raise
            settled = [spec.owning(Outcome(provider="", status="error", reason=str(error))) for spec in own.candidates]
        outcomes += [replace(each, python=python, machine=handle.machine) if python else each for each in settled]
    return _with_operands_compared(outcomes)


def _with_operands_compared(outcomes: list[Outcome]) -> list[Outcome]:
    """Each worker draws the operands from the case's seed, and PyTorch does not promise that its releases agree."""
    firsts = {each.provider == BASELINE: each for each in reversed(outcomes) if each.fingerprint}

    def compared(outcome: Outcome) -> Outcome:
        first = firsts.get(outcome.provider == BASELINE)
        if not (first and first.fingerprint and outcome.fingerprint):
            return outcome
        differ = math.dist(first.fingerprint, outcome.fingerprint) > _SAME_OPERANDS * first.fingerprint[1]
        warning = f"its environment drew other operands from the seed than that of {first.provider}"
        return replace(outcome, warnings=(*outcome.warnings, warning)) if differ else outcome

    return list(map(compared, outcomes))


def _combinations(spec: ProviderSpec, sweep: Mapping[str, Sequence[Any]]) -> list[ProviderSpec]:
    swept = tuple(dict.fromkeys((*spec.swept, *sweep)))
    return [
        replace(spec, options={**spec.options, **dict(zip(sweep, values, strict=True))}, swept=swept)
        for values in itertools.product(*sweep.values())
    ]

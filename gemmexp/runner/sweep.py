"""From a job's providers to a case's candidates: one for each combination of the options that are swept."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemmexp.config.job import Settings
from gemmexp.runner.blame import settle
from gemmexp.runner.handle import WorkerHandle
from gemmexp.runner.protocol import Screening
from gemmexp.spec.messages import Machine, Outcome, ProviderSpec, Request


def provider_specs(settings: Settings, machine: Machine) -> tuple[ProviderSpec, ...]:
    """Each `_sweep_` is expanded. What `all` stands for depends on the case: see `expand`."""
    return tuple(
        spec
        for name, provider in settings.provider.items()
        if not (machine.on_gpu and name in settings.cpu_only)
        for spec in _combinations(ProviderSpec(name, provider.target, provider.options), provider.sweep)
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
    """An outcome for each of the case's candidates."""
    specs, settled = expand(worker, request, timeout_s, skipped)
    return settle(worker, replace(request, providers=specs), timeout_s, skipped, settled)


def _combinations(spec: ProviderSpec, sweep: Mapping[str, Sequence[Any]]) -> list[ProviderSpec]:
    swept = tuple(dict.fromkeys((*spec.swept, *sweep)))
    return [
        replace(spec, options={**spec.options, **dict(zip(sweep, values, strict=True))}, swept=swept)
        for values in itertools.product(*sweep.values())
    ]

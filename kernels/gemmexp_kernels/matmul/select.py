"""Chooses a GEMM's backend and config: the config asked for, else the measured table's, else the cheapest."""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend, hopper, reference, triton
from gemmexp_kernels.backends.interface import GemmBackend, Launcher
from gemmexp_kernels.matmul import tables
from gemmexp_kernels.spec import SPARSE, Config, GemmSpec, Problem

BACKENDS: dict[Backend, GemmBackend] = {"hopper": hopper, "triton": triton, "reference": reference}


class Choice(NamedTuple):
    backend: Backend
    config: Config[Any]

    def build(self, spec: GemmSpec, problem: Problem, device: torch.device) -> Launcher:
        return BACKENDS[self.backend].build(spec, self.config, problem, device)


def select(spec: GemmSpec, problem: Problem, device: torch.device, backend: Backend, config: str | None) -> Choice:
    """The problems of one bucket get the same config, so that few kernels serve every token count."""
    if 0 in (problem.m, problem.n, problem.k) or (spec.schedule in SPARSE and not problem.blocks):
        backends.usable(backend, device, spec.a)
        return Choice("reference", reference.candidates(spec)[0])
    if config is not None:
        return _forced(spec, problem, device, backend, config)
    return _fastest(spec, problem.bucket(spec.schedule), device, backend)


def candidates(spec: GemmSpec) -> dict[str, Choice]:
    """Every backend's, by id, whether a device can run them or not."""
    return {config.id: Choice(name, config) for name in BACKENDS for config in BACKENDS[name].candidates(spec)}


def ranked(spec: GemmSpec, problem: Problem, device: torch.device, backend: Backend = "auto") -> list[Choice]:
    """The configs of the first backend that can run the call, by their predicted time."""
    for name in backends.usable(backend, device, spec.a):
        answers, configs = BACKENDS[name], BACKENDS[name].candidates(spec)
        reasons = [answers.why_not(spec, config, problem, device) for config in configs]
        if runnable := [config for config, reason in zip(configs, reasons, strict=True) if reason is None]:
            runnable.sort(key=lambda config: answers.cost(spec, config, problem, device))
            return [Choice(name, config) for config in runnable]
    raise ValueError(f"backend {backend!r} cannot run this call on {device}: {reasons[0]}")


def forget() -> None:
    """Reads the tables anew."""
    _fastest.cache_clear()
    _table.cache_clear()


@functools.lru_cache(maxsize=1 << 14)
def _fastest(spec: GemmSpec, problem: Problem, device: torch.device, backend: Backend) -> Choice:
    choices = ranked(spec, problem, device, backend)
    # The tables were measured on all SMs, and with every row in a group.
    entries = {} if problem.sm_margin or problem.expected_m else _table(device).get(spec.kind, {})
    measured = entries.get(problem.name) or entries.get(problem.with_same_tiles(spec.schedule).name)
    if measured is not None and measured not in candidates(spec):
        entry = f"{measured} for {spec.kind} at {problem.name}"
        warnings.warn(f"a tuning table's entry is ignored, as there is no config {entry}", stacklevel=1)
    return next((choice for choice in choices if choice.config.id == measured), choices[0])


@functools.cache
def _table(device: torch.device) -> tables.Table:
    name = backends.gpu_name(device)
    return {} if name is None else tables.load(name)


def _forced(spec: GemmSpec, problem: Problem, device: torch.device, backend: Backend, config: str) -> Choice:
    backends.usable(backend, device, spec.a)
    if (choice := candidates(spec).get(config)) is None:
        known = ", ".join(each.config.id for each in ranked(spec, problem, device, backend))
        raise ValueError(f"this GEMM has no config {config!r}; on {device} it has {known}")
    if backend not in ("auto", choice.backend):
        raise ValueError(f"config {config!r} does not belong to backend {backend!r}")
    reason = backends.why_not(choice.backend, device, spec.a)
    if reason := reason or BACKENDS[choice.backend].why_not(spec, choice.config, problem, device):
        raise ValueError(f"config {config!r} cannot run this call on {device}: {reason}")
    return choice

import functools
import sys
import types
from pathlib import Path

import pytest
import yaml

from gemmexp.measure.bench import Bench
from gemmexp.spec.case import Case
from gemmexp.spec.messages import ProviderSpec, Request
from gemmexp.spec.recipe import RecipeConfig
from gemmexp.spec.timing import TimingPolicy

CONF = Path(__file__).parents[2] / "conf"
bench_on = functools.cache(Bench)


def shipped(group, name):
    return yaml.safe_load((CONF / group / f"{name}.yaml").read_text())


@pytest.fixture
def measure(device, monkeypatch):
    """Outcomes by provider. A provider is a shipped name or a class; other keywords are the case's."""
    module = types.ModuleType("test_providers")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def spec(provider):
        if isinstance(provider, ProviderSpec):
            return provider
        if isinstance(provider, str):
            return ProviderSpec(provider, shipped("provider", provider)[provider]["_target_"])
        setattr(module, provider.__name__, provider)
        return ProviderSpec(provider.__name__, f"{module.__name__}.{provider.__name__}")

    def run(*providers, recipe="fp8_block", timing="cold", edits=(), policy=None, baseline=False, **fields):
        sizes = {"op": "gemm", "variant": "matmul", "m": sum(fields.get("splits", ())) or 48, "n": 128, "k": 256}
        case = Case(recipe=RecipeConfig(**shipped("recipe", recipe) | dict(edits)), **sizes | fields)
        limits = {"min_samples": 2, "max_samples": 2} if policy is None else policy
        request = Request(
            case, tuple(map(spec, providers)), baseline, TimingPolicy(**shipped("timing", timing) | limits)
        )
        return {outcome.provider: outcome for outcome in bench_on(str(device)).measure(request, lambda _: None)}

    return run


@pytest.fixture
def screen(monkeypatch):
    """What a class, given its options, says to a dense case."""
    module = types.ModuleType("screened_providers")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(provider, options, m=48):
        module.Screened = provider
        case = Case(op="gemm", variant="matmul", m=m, n=128, k=256, recipe=RecipeConfig(**shipped("recipe", "bf16")))
        return bench_on("cpu").screen(ProviderSpec("p", f"{module.__name__}.Screened", options), case, lambda _: None)

    return run

"""`gemmexp doctor`: what this machine has, which providers run on it, and whether the harness can be trusted here."""

import functools
import pkgutil
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from rich.console import Console
from rich.table import Table

from gemmexp.cli import EXIT_FAILED
from gemmexp.config.compose import Composer
from gemmexp.config.job import Settings
from gemmexp.config.library import Library
from gemmexp.measure.bench import Bench
from gemmexp.measure.planted import FAULTS
from gemmexp.planning.ops import OPS
from gemmexp.report.text import make_console, plain
from gemmexp.results.statistics import NOISE_FLOOR, speedup
from gemmexp.spec.case import Case
from gemmexp.spec.errors import InputError
from gemmexp.spec.messages import DeviceError, Outcome, ProviderSpec, Request
from gemmexp.spec.timing import TimingPolicy
from gemmexp.spec.values import CHECKPOINT
from gemmexp_kernels.disk_cache import cache_dir

_PLANTED, _TORCH = "gemmexp.measure.planted.Planted", "gemmexp.providers.pytorch.Torch"
_ROUNDS, _GATE_ROUNDS = 100, 10


def execute(options: Namespace) -> int:
    try:
        bench = Bench(options.device)
    except DeviceError as error:
        raise InputError(f"--device {options.device}: {error}") from None
    console = make_console()
    machine = {name: value for name, value in asdict(bench.machine).items() if value is not None}
    _show(console, "Machine", machine | {"cache": cache_dir()})
    if bench.ceilings:
        _show(console, "Measured ceilings", {name: f"{rate:.0f}" for name, rate in asdict(bench.ceilings).items()})
    providers = _settings(f"provider=[{','.join(Library().names('provider'))}]").provider
    specs = [ProviderSpec(name, entry.target, entry.options) for name, entry in providers.items()]
    _show(console, "Providers", {spec.name: _standing(bench, spec) for spec in specs})
    checks = _timing_check(bench) | _gate_checks(bench)
    _show(console, "The harness", {name: f"{'ok' if ok else 'FAILED'}: {said}" for name, (ok, said) in checks.items()})
    return 0 if all(ok for ok, _ in checks.values()) else EXIT_FAILED


def _show(console: Console, title: str, facts: dict[str, Any]) -> None:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, fact in facts.items():
        table.add_row(name, plain(str(fact)))
    console.print(table, "")


@functools.cache
def _settings(override: str) -> Settings:
    (job,) = Composer().jobs([override])
    return job.settings


def _case(recipe: str, m: int, n: int, k: int) -> Case:
    case = Case(op="gemm", variant="matmul", m=m, n=n, k=k, recipe=_settings(f"recipe={recipe}").recipe)
    return replace(case, out_dtype="fp16") if case.recipe.x.element == "fp16" else case


def _standing(bench: Bench, spec: ProviderSpec) -> str:
    """Asks the provider about the first kind of work that it has a method for, in each recipe."""
    provider = pkgutil.resolve_name(spec.target)
    op, variant = next((op, name) for op in OPS for name in OPS[op].variants if hasattr(provider, f"{op}_{name}"))
    sizes: dict = {"m": 0} if OPS[op].quantizer else {"splits": (128, 128) if OPS[op].experts else ()}
    sizes |= {"top_k": 1, "activation": "swiglu"} if OPS[op].whole_layers else {}
    changes: dict[str, Any] = {"op": op, "variant": variant, "microbatches": OPS[op][variant].microbatches, **sizes}
    cases = {recipe: _case(recipe, 256, 1024, 1024) for recipe in Library().names("recipe") if recipe != CHECKPOINT}
    outcomes = {name: bench.screen(spec, replace(case, **changes), lambda _: None) for name, case in cases.items()}
    if taken := [recipe for recipe, outcome in outcomes.items() if outcome.status == "ok"]:
        version = outcomes[taken[0]].provider_version or "installed"
        return f"{version}; takes {'every recipe' if len(taken) == len(outcomes) else ', '.join(taken)}"
    refusal = min(outcomes.values(), key=lambda outcome: outcome.status == "unsupported")
    return f"{refusal.status}: {refusal.reason}"


def _measure(bench: Bench, case: Case, specs: list[ProviderSpec], rounds: int, **fields: Any) -> list[Outcome]:
    policy = TimingPolicy(name="cold", min_samples=rounds, max_samples=rounds, **fields)
    return bench.measure(Request(case, tuple(specs), False, policy), lambda _: None)


def _timing_check(bench: Bench) -> dict[str, tuple[bool, str]]:
    case = _case("bf16", *((512, 4096, 4096) if bench.machine.on_gpu else (64, 512, 512)))
    first, second = _measure(bench, case, [ProviderSpec(name, _TORCH) for name in ("first", "second")], _ROUNDS)
    name, ratio = "one kernel under two names ties", speedup(first.samples_us, second.samples_us)
    if ratio is None:
        return {name: (False, f"it could not be timed: {first.reason or second.reason}")}
    ties = ratio.low <= 1 + NOISE_FLOOR and ratio.high >= 1 / (1 + NOISE_FLOOR)
    floor = max(ratio.high - 1, 1 - ratio.low)
    said = f"ratio {ratio.value:.4f}, between {ratio.low:.4f} and {ratio.high:.4f}: a noise floor of {floor:.2%}"
    return {name: (ties, "; ".join((said, *first.warnings)))}


def _gate_checks(bench: Bench) -> dict[str, tuple[bool, str]]:
    specs = [ProviderSpec(str(fault), _PLANTED, {"fault": fault}) for fault in (None, *FAULTS)]
    case = _case("fp8_block", 256, 256, 1024)
    # A graph would replay the one call that it captured, and so never a fault that the host decides on.
    sound, *faulty = _measure(bench, case, specs, _GATE_ROUNDS, launch="eager")
    layer = replace(case, variant="layer")
    faulty += _measure(bench, layer, [ProviderSpec("cached", _PLANTED, {"fault": "cached"})], _GATE_ROUNDS)
    checks = {"passes a correct kernel": (sound.status == "ok", sound.reason or "within its limits")}
    for description, outcome in zip((*FAULTS.values(), "cached quantized activations"), faulty, strict=True):
        checks[f"catches {description}"] = (outcome.status == "wrong", outcome.reason or "it passed")
    return checks

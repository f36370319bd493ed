"""What the supervisor asks of a worker, and what comes back. Importing this module does not import torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gemmexp.spec.case import Case
from gemmexp.spec.timing import TimingPolicy

BASELINE = "baseline"
"""The provider name of PyTorch's 16-bit version of a case."""

ALL = "all"
"""An option with this value is swept over what `Provider.option_values` lists."""

Status = Literal["ok", "unsupported", "unavailable", "wrong", "error", "crashed", "timeout", "oom"]


class DeviceError(Exception):
    """The device asked for is absent, or present but unusable."""


@dataclass(frozen=True)
class ProviderSpec:
    """A candidate: its provider's name in the results, its class's dotted path, and its constructor's arguments."""

    name: str
    target: str
    options: Mapping[str, Any] = field(default_factory=dict)
    swept: tuple[str, ...] = ()
    """The options that tell it from its provider's other candidates."""
    python: str | None = None
    """The interpreter of its environment, if that is not the supervisor's."""

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    @property
    def label(self) -> str:
        return _label(self.name, self.options, self.swept)

    @property
    def open_options(self) -> list[str]:
        return [option for option, value in self.options.items() if value == ALL]

    def owning(self, outcome: "Outcome") -> "Outcome":
        return replace(outcome, provider=self.name, options=self.options, swept=self.swept, python=self.python)


def _label(name: str, options: Mapping[str, Any], swept: tuple[str, ...]) -> str:
    return " ".join((name, *(f"{key}={json.dumps(options[key], ensure_ascii=False)}" for key in sorted(swept))))


@dataclass(frozen=True)
class Request:
    case: Case
    providers: tuple[ProviderSpec, ...]
    baseline: bool
    timing: TimingPolicy
    profile: bool = False
    workers: int = 1
    """The run's own processes on the device: one for each environment, of which all others are idle."""

    @property
    def candidates(self) -> tuple[ProviderSpec, ...]:
        """Who gets a row, in the order of the rows."""
        return self.providers + (ProviderSpec(BASELINE, "gemmexp.providers.pytorch.Baseline"),) * self.baseline


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The fields are result columns. With no GPU, `device` is the processor's name and `on_gpu` is false."""

    host: str
    device: str
    torch_version: str
    device_uuid: str | None = None
    power_limit_w: float | None = None
    compute_capability: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    triton_version: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.compute_capability is not None


@dataclass(frozen=True)
class Occupancy:
    """A GPU's free memory, and how many processes have a context on it. None and 0 for a CPU."""

    free_bytes: int | None
    processes: int


@dataclass(frozen=True)
class Accuracy:
    """The fields are result columns."""

    kernel_max_abs: float
    kernel_rel_l2: float
    kernel_worst_tile: float
    format_max_abs: float
    format_rel_l2: float


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one candidate on one case.

    Only `ok` has samples. In one environment, sample i of every provider is from the same round, so they pair up.
    A `layer_step` sample is the time per microbatch.
    """

    provider: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """All that the provider was constructed with. They tell apart the outcomes of a swept provider."""
    swept: tuple[str, ...] = ()
    python: str | None = None
    machine: Machine | None = None
    """With `python`: the versions in that environment."""
    listed: Mapping[str, list[Any]] = field(default_factory=dict)
    """From screening: the values that each option stands for, of those that are `all`."""
    status: Status
    reason: str | None = None
    provider_version: str | None = None
    emulated: bool | None = None
    kernels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    timer: str | None = None
    samples_us: tuple[float, ...] = ()
    host_us: float | None = None
    prepare_s: float | None = None
    accuracy: Accuracy | None = None
    fingerprint: tuple[float, float] | None = None
    """The sum and the norm of part of the exact result, which tell whether two workers drew the same operands."""
    sm_mhz: int | None = None
    throttle: str | None = None
    joules: float | None = None
    roofline_fraction: float | None = None

    @property
    def label(self) -> str:
        """Unique in a case: the provider's name, and the options that were swept."""
        return _label(self.provider, self.options, self.swept)


class DeviceLost(Exception):
    """A provider left the CUDA context unusable: the worker must be replaced. `outcome` is that provider's."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

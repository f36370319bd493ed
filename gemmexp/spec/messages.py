"""What the supervisor asks of a worker, and what comes back. Importing this module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmexp.spec.case import Case
from gemmexp.spec.timing import TimingPolicy

BASELINE = "baseline"
"""The provider name of PyTorch's 16-bit version of a case."""

Status = Literal["ok", "unsupported", "unavailable", "wrong", "error", "crashed", "timeout", "oom"]


class DeviceError(Exception):
    """The device asked for is absent, or present but unusable."""


@dataclass(frozen=True)
class ProviderSpec:
    """A provider's name in the results, the dotted path of its class, and its constructor's arguments."""

    name: str
    target: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]


@dataclass(frozen=True)
class Request:
    case: Case
    providers: tuple[ProviderSpec, ...]
    baseline: bool
    timing: TimingPolicy
    profile: bool = False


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
    """What became of one provider on one case.

    Only `ok` has samples. Sample i of every provider of a request comes from the same round, so they can be paired.
    A `layer_step` sample is the time per microbatch.
    """

    provider: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """All that the provider was constructed with. They tell apart the outcomes of a swept provider."""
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
    sm_mhz: int | None = None
    throttle: str | None = None
    joules: float | None = None
    roofline_fraction: float | None = None


class DeviceLost(Exception):
    """A provider left the CUDA context unusable: the worker must be replaced. `outcome` is that provider's."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

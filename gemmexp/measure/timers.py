"""The clocks. Each times any number of samples within a window, and gives their durations when it closes."""

import contextlib
import functools
import re
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_PYTORCHS_OWN = re.compile(r"at::native|at6native|at_cuda_detail|^mem(cpy|set)", re.IGNORECASE)


class TimerFailed(Exception):
    """This timer does not work here, though another may."""


@dataclass(frozen=True)
class Reading:
    duration_us: float
    kernels: tuple[str, ...] = ()
    custom_us: float = 0.0
    """Spent in kernels other than PyTorch's copies and element-wise operators."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Timer(ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def window(self) -> contextlib.AbstractContextManager[list[Reading]]:
        """The list has one reading for each call of `time`, by the time that the window has closed."""

    @abstractmethod
    def time(self, work: Callable[[], object]) -> None:
        """May return before the device has finished."""

    def aside(self, work: Callable[[], Any], into: list[Reading]) -> Any:
        """Does work that is no sample. A timer that sees kernels gives it a reading when the window closes."""
        return work()


class WallClock(Timer):
    @contextlib.contextmanager
    def window(self) -> Iterator[list[Reading]]:
        self._readings: list[Reading] = []
        yield self._readings

    def time(self, work: Callable[[], object]) -> None:
        synchronize(self.device)
        started = time.perf_counter()
        work()
        synchronize(self.device)
        self._readings.append(Reading((time.perf_counter() - started) * 1e6))


class Events(Timer):
    @contextlib.contextmanager
    def window(self) -> Iterator[list[Reading]]:
        self._pairs: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        readings: list[Reading] = []
        yield readings
        synchronize(self.device)
        readings.extend(Reading(start.elapsed_time(end) * 1e3) for start, end in self._pairs)

    def time(self, work: Callable[[], object]) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream(self.device)
        start.record(stream)
        work()
        end.record(stream)
        self._pairs.append((start, end))


class Cupti(Timer):
    """From the start of a sample's first kernel to the end of its last, by the GPU's own records.

    A sample's kernels are those between two marks: launches of a kernel that no GEMM has a use for.
    """

    _MARK = "heaviside"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._one = torch.ones(1, device=device)
        self._mark()

    @contextlib.contextmanager
    def window(self) -> Iterator[list[Reading]]:
        readings: list[Reading] = []
        self._readings = readings
        self._destinations: list[list[Reading]] = []
        with warnings.catch_warnings(action="ignore"):
            profile = torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True)
            with profile:
                yield readings
        assert profile.kineto_results is not None
        on_gpu = [e for e in profile.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
        records = [(e.start_ns(), e.end_ns(), e.name()) for e in on_gpu if not e.is_user_annotation()]
        for into, reading in zip(self._destinations, spans(records, self._MARK, len(self._destinations)), strict=True):
            into.append(reading)

    def time(self, work: Callable[[], object]) -> None:
        self.aside(work, self._readings)

    def aside(self, work: Callable[[], Any], into: list[Reading]) -> Any:
        self._destinations.append(into)
        self._mark()
        returned = work()
        self._mark()
        return returned

    def _mark(self) -> None:
        self._one.heaviside_(self._one)


def spans(records: list[tuple[int, int, str]], mark: str, count: int) -> list[Reading]:
    """The `count` samples in a window's records of (start_ns, end_ns, name). One with no kernel lasts 0."""
    records = sorted(records)
    marks = [i for i, (_, _, name) in enumerate(records) if mark in name]
    if len(marks) != 2 * count:
        raise TimerFailed("CUPTI gave no complete record, as happens under Nsight")
    readings = []
    for before, after in zip(marks[::2], marks[1::2], strict=True):
        sample = records[before + 1 : after]
        duration_ns = max(end for _, end, _ in sample) - sample[0][0] if sample else 0
        custom_ns = sum(end - start for start, end, name in sample if _is_custom(name))
        kernels = tuple(map(_short, dict.fromkeys(name for _, _, name in sample)))
        readings.append(Reading(duration_ns / 1e3, kernels, custom_ns / 1e3))
    if not any(reading.kernels for reading in readings):
        raise TimerFailed("CUPTI saw no kernel of any call")
    return readings


@functools.cache
def _is_custom(kernel: str) -> bool:
    return not _PYTORCHS_OWN.search(kernel)


@functools.cache
def _short(kernel: str) -> str:
    """Template arguments can run to thousands of characters."""
    return re.sub(r"^void ", "", kernel)[:200]


TIMERS: dict[str, type[Timer]] = {"cupti": Cupti, "events": Events, "wall_clock": WallClock}

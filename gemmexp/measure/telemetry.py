"""What NVML knows about the GPU. Every reading is None, or empty, where it is not to be had."""

from collections.abc import Callable
from typing import Any

import pynvml
import torch

# NVML's clock event reasons, leaving out those that only say that the GPU is idle or was set up so.
_THROTTLES = {0x4: "power_cap", 0x8: "hardware_slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power_brake"}


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def installed_gpus() -> int:
    """As the driver sees them, whatever PyTorch can use."""
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlDeviceGetCount) or 0


class Telemetry:
    def __init__(self, device: torch.device) -> None:
        self.uuid: str | None = None
        self._card = self._instance = None
        self.own_processes = 1
        if device.type == "cuda" and installed_gpus():
            self._find(str(torch.cuda.get_device_properties(device).uuid))

    def _find(self, uuid: str) -> None:
        """A MIG instance has its own UUID and its own processes. Its clocks and its power are its parent's."""
        self.uuid = f"GPU-{uuid}"
        self._card = self._instance = _ask(pynvml.nvmlDeviceGetHandleByUUID, self.uuid)
        if self._card is None and (instance := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")) is not None:
            self.uuid, self._instance = f"MIG-{uuid}", instance
            self._card = _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance)

    def _read(self, question: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._card is None else _ask(question, self._card, *arguments)

    def driver_version(self) -> str | None:
        return None if self._card is None else _ask(pynvml.nvmlSystemGetDriverVersion)

    def power_limit_w(self) -> float | None:
        milliwatts = self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return None if milliwatts is None else milliwatts / 1e3

    def sm_mhz(self) -> int | None:
        return self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)

    def throttles(self) -> set[str]:
        mask = self._read(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return {name for bit, name in _THROTTLES.items() if mask & bit}

    def energy_j(self) -> float | None:
        """A running total, which the GPU updates about ten times a second. A MIG instance has none."""
        millijoules = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption) if self._instance is self._card else None
        return None if millijoules is None else millijoules / 1e3

    def processes(self) -> int:
        """In a container NVML's process ids are not ours, so this can only count."""
        if self._instance is None:
            return 0
        return len(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._instance) or ())

    def is_shared(self) -> bool:
        return self.processes() > self.own_processes

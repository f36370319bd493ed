"""Opens the device that was asked for, and describes it."""

import contextlib
import importlib.metadata
import os
import platform
import socket
from pathlib import Path

import torch

from gemmexp.measure.telemetry import Telemetry, installed_gpus
from gemmexp.spec.messages import DeviceError, Machine


def open_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. A GPU that is there but unusable is an error, never a run on the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and installed_gpus():
            cause = "has no CUDA support" if torch.version.cuda is None else "cannot start CUDA; check the driver"
            raise DeviceError(f"there is a GPU, but PyTorch {torch.__version__} {cause}. To run without it: device=cpu")
        if name == "auto":
            return torch.device("cpu")
        cause = "CUDA_VISIBLE_DEVICES hides all GPUs" if hidden else "there is no GPU"
        raise DeviceError(cause)
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"the last GPU is cuda:{count - 1}")
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        raise DeviceError(f"cuda:{index} is unusable: {str(error).splitlines()[0]}") from error
    return torch.device("cuda", index)


def describe_machine(device: torch.device, telemetry: Telemetry) -> Machine:
    host, triton = socket.gethostname(), None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        triton = importlib.metadata.version("triton")
    if device.type == "cpu":
        return Machine(host=host, device=_processor(), torch_version=str(torch.__version__), triton_version=triton)
    return Machine(
        host=host,
        device=torch.cuda.get_device_name(device),
        torch_version=str(torch.__version__),
        device_uuid=telemetry.uuid,
        power_limit_w=telemetry.power_limit_w(),
        compute_capability="{}.{}".format(*torch.cuda.get_device_capability(device)),
        driver_version=telemetry.driver_version(),
        cuda_version=torch.version.cuda,
        triton_version=triton,
    )


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

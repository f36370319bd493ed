"""Which backends a device has. Each has a folder here, which answers `interface.GemmBackend`."""

import contextlib
import functools
import importlib.util
import os
from typing import Literal, get_args

import torch

from gemmexp_kernels.formats import WEIGHTS_ONLY, Format

Backend = Literal["auto", "hopper", "triton", "reference"]


@functools.cache
def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU; None for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.hip is None else None


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def sm_count(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None


def l2_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else None


@functools.cache
def why_not(backend: Backend, device: torch.device, format: Format) -> str | None:
    """Why `backend` cannot work on this device in this format; None if it can."""
    if backend == "hopper":
        return None if capability(device) == (9, 0) else "the Hopper kernels need a GPU of compute capability 9.0"
    if backend != "triton":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    least = (8, 0) if format.scheme in ("wide", "integer", *WEIGHTS_ONLY) else (8, 9)
    if (capability(device) or (0, 0)) < least:
        return f"the Triton kernels for {format.element} need an NVIDIA GPU of compute capability %d.%d or more" % least
    return None


def usable(asked: Backend, device: torch.device, format: Format) -> list[Backend]:
    """The backends to try, fastest first. One that is asked for and cannot run is an error, never replaced."""
    if asked not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, not {asked!r}")
    if asked == "auto":
        compiled: list[Backend] = ["hopper", "triton"] if device.type == "cuda" else []
        return [*(name for name in compiled if not why_not(name, device, format)), "reference"]
    if reason := why_not(asked, device, format):
        raise ValueError(f"backend {asked!r} cannot run this call on {device}: {reason}")
    return [asked]


def choose(asked: Backend, device: torch.device, format: Format) -> Backend:
    return usable(asked, device, format)[0]


def choose_memory_bound(asked: Backend, device: torch.device, format: Format) -> Backend:
    """Hopper has no kernels of its own for work that is bound by memory: it uses Triton's."""
    chosen = choose(asked, device, format)
    return "triton" if chosen == "hopper" else chosen


def on(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Triton launches on the current device, wherever its arguments are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()

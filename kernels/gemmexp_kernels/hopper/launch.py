"""Loads the main loop onto a device and launches it on PyTorch's current stream."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver

from gemmexp_kernels.hopper.compiler import cached_cubin
from gemmexp_kernels.hopper.config import THREADS, KernelConfig
from gemmexp_kernels.hopper.cuda_calls import checked
from gemmexp_kernels.hopper.tensor_maps import TensorMap, encode


class Arguments(ctypes.Structure):
    """`Arguments` in pipeline.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("splits", "a_scales", "b_scales", "bias")),
        *((name, ctypes.c_int) for name in ("m", "n", "k", "groups")),
        ("a_scale_step_stride", ctypes.c_int),
        *((f"b_scale_{axis}_stride", ctypes.c_int) for axis in ("step", "block", "group")),
    )


@dataclass(frozen=True)
class _Kernel:
    function: Any
    resident_clusters: int


@functools.cache
def _context(device_index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))


@functools.cache
def _load(config: KernelConfig, device_index: int) -> _Kernel:
    """`device_index` is the cache key of the current context."""
    module = checked(driver.cuModuleLoadData(cached_cubin(config)))
    function = checked(driver.cuModuleGetFunction(module, config.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, config.shared_bytes))
    # A cluster must fit within one GPC, so not every card can fill all its SMs with them.
    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = config.tiling.cluster, 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = THREADS, 1, 1
    shape.sharedMemBytes = config.shared_bytes
    return _Kernel(function, checked(driver.cuOccupancyMaxActiveClusters(function, shape)))


def launch(
    config: KernelConfig,
    maps: tuple[TensorMap, TensorMap, TensorMap],
    arguments: Arguments,
    most_tiles: int,
    device: torch.device,
) -> None:
    """`maps` are those of a, b and out. `most_tiles` bounds the number of cluster-sized tiles."""
    # The thread may be on another device, or, like autograd's, have no context yet.
    checked(driver.cuCtxPushCurrent(_context(device.index)))
    try:
        kernel = _load(config, device.index)
        encoded = [encode(tensor_map) for tensor_map in maps]
        pointers = (ctypes.c_void_p * 4)(*(each.getPtr() for each in encoded), ctypes.addressof(arguments))
        grid = (min(kernel.resident_clusters, most_tiles) * config.tiling.cluster, 1, 1)
        stream = torch.cuda.current_stream(device).cuda_stream
        checked(
            driver.cuLaunchKernel(
                kernel.function, *grid, THREADS, 1, 1, config.shared_bytes, stream, ctypes.addressof(pointers), 0
            )
        )
    finally:
        driver.cuCtxPopCurrent()

"""Loads the main loop onto a device and launches it on PyTorch's current stream."""

import ctypes
import functools
import struct
from typing import NamedTuple

import torch
from cuda.bindings import driver

from gemmexp_kernels.hopper.compiler import cached_cubin
from gemmexp_kernels.hopper.config import BAND, KernelConfig
from gemmexp_kernels.hopper.cuda_calls import checked
from gemmexp_kernels.hopper.tensor_maps import TensorMap, encode
from gemmexp_kernels.hopper.tile_choice import Card, Problem

ARGUMENTS = struct.Struct("PIIiiiiPP" + "Piiq" * 2)
"""`Arguments` in pipeline.cuh, up to the topology."""
TOPOLOGY = struct.Struct("PPPPii")
"""`Topology` in pipeline.cuh. It follows the other arguments, and only a sparse schedule needs it."""

_MOST_AHEAD = (1 << 16) // BAND
_Pointers = ctypes.c_void_p * 2


class Scales(NamedTuple):
    """`Scales` in pipeline.cuh."""

    first: int = 0
    step_stride: int = 0
    row_stride: int = 0
    group_stride: int = 0


class HeadStart(NamedTuple):
    """What head_start.cuh needs to find a tile of the first band, in a dense product."""

    clusters: int = 0
    per_band_row: int = 0
    """One over the band's height, in 16-bit fixed point. It divides exactly up to `_MOST_AHEAD`."""


def head_start(config: KernelConfig, problem: Problem) -> HeadStart:
    if -(-problem.k // config.step) < config.head_steps * config.tiling.split:
        return HeadStart()
    down, across = config.tiling.spans
    height = min(BAND, -(-problem.m // down))
    return HeadStart(min(height * -(-problem.n // across), _MOST_AHEAD), -(-(1 << 16) // height))


class Kernel:
    """One configuration of the main loop, loaded on one device."""

    def __init__(self, config: KernelConfig, device_index: int) -> None:
        self.config, self.device_index, tiling = config, device_index, config.tiling
        self.context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))
        self.shape = (1, 1, config.threads, 1, 1, config.shared["shared_bytes"])
        cubin, shape = cached_cubin(config), driver.CUlaunchConfig()
        shape.gridDimX = tiling.cluster
        shape.gridDimY, shape.gridDimZ, shape.blockDimX, shape.blockDimY, shape.blockDimZ = self.shape[:5]
        shape.sharedMemBytes = self.shape[5]
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            module = checked(driver.cuModuleLoadData(cubin))
            self.function = checked(driver.cuModuleGetFunction(module, config.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shape.sharedMemBytes))
            # A cluster must fit within one GPC, so not every card can fill all its SMs with them.
            self.resident_clusters: int = checked(driver.cuOccupancyMaxActiveClusters(self.function, shape))
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, maps: tuple[TensorMap, TensorMap, TensorMap], arguments: bytes, most_tiles: int) -> None:
        """For the schedules that have no edge, so that any map will do for it."""
        Launch(self, (*maps, maps[0]), arguments, most_tiles)()


class Launch:
    """A kernel with all its arguments. Each call launches it."""

    def __init__(self, kernel: Kernel, maps: tuple[TensorMap, ...], arguments: bytes, most_tiles: int) -> None:
        """`maps` are `Maps` in pipeline.cuh. `most_tiles` bounds the number of tiles that clusters take."""
        tiling, self._context, self._device_index = kernel.config.tiling, kernel.context, kernel.device_index
        clusters = most_tiles if tiling.split > 1 else min(kernel.resident_clusters, most_tiles)
        driver.cuCtxPushCurrent(self._context)
        try:
            encoded = ctypes.create_string_buffer(b"".join(map(encode, maps)))
        finally:
            driver.cuCtxPopCurrent()
        packed = ctypes.create_string_buffer(arguments, ARGUMENTS.size + TOPOLOGY.size)
        pointers = _Pointers(ctypes.addressof(packed), ctypes.addressof(encoded))
        self._pointed_at, self._pointers = (encoded, packed, pointers), ctypes.addressof(pointers)
        self._launch = functools.partial(
            driver.cuLaunchKernel, kernel.function, clusters * tiling.cluster, *kernel.shape
        )

    def __call__(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        # The thread may be on another device, or, like autograd's, have no context yet.
        driver.cuCtxPushCurrent(self._context)
        try:
            returned = self._launch(stream, self._pointers, 0)
        finally:
            driver.cuCtxPopCurrent()
        if returned[0]:
            checked(returned)


@functools.cache
def card(device_index: int) -> Card:
    device, names = checked(driver.cuDeviceGet(device_index)), driver.CUdevice_attribute
    sms, memory_khz, bus_bits = (
        checked(driver.cuDeviceGetAttribute(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("MULTIPROCESSOR_COUNT", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    # Two transfers a clock, of which a stream of reads gets about 95%.
    return Card(sms, 0.95 * 2 * memory_khz / 1e3 * bus_bits / 8)


load = functools.cache(Kernel)

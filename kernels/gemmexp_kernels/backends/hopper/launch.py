"""Loads a kernel onto a device and launches it on PyTorch's current stream."""

import ctypes
import functools

import torch
from cuda.bindings import driver

from gemmexp_kernels.backends.hopper.arguments import Arguments
from gemmexp_kernels.backends.hopper.compiler import cached_cubin
from gemmexp_kernels.backends.hopper.config import KernelConfig
from gemmexp_kernels.backends.hopper.cost_model import Gpu
from gemmexp_kernels.backends.hopper.cuda_calls import checked
from gemmexp_kernels.backends.hopper.tensor_maps import TensorMap, encode
from gemmexp_kernels.spec import Problem

_Pointers = ctypes.c_void_p * 2


class Kernel:
    """One configuration, loaded on one device."""

    def __init__(self, config: KernelConfig, device_index: int) -> None:
        self.config, self.device_index, tiling = config, device_index, config.tiling
        self.context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))
        cubin, shape = cached_cubin(config), _shape(config, tiling.cluster)
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            module = checked(driver.cuModuleLoadData(cubin))
            self.function = checked(driver.cuModuleGetFunction(module, config.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shape.sharedMemBytes))
            # A cluster must fit within one GPC, so not every GPU can fill all its SMs with them.
            self.resident_clusters: int = checked(driver.cuOccupancyMaxActiveClusters(self.function, shape))
        finally:
            driver.cuCtxPopCurrent()

    def ctas(self, problem: Problem) -> int:
        """The grid. The GPU spreads CTAs over all its SMs, so only a grid of fewer CTAs than SMs leaves some free."""
        tiling, clusters = self.config.tiling, self.config.most_tiles(problem)
        if tiling.split_k == 1:
            clusters = min(clusters, self.resident_clusters)
        if problem.sm_margin:
            clusters = min(clusters, (gpu(self.device_index).sms - problem.sm_margin) // tiling.cluster)
        return clusters * tiling.cluster


class Launch:
    """A kernel with all its arguments. Each call launches it."""

    def __init__(self, kernel: Kernel, maps: tuple[TensorMap, ...], arguments: Arguments, ctas: int) -> None:
        """`maps` are `Maps` in pipeline.cuh."""
        self._context, self._device_index = kernel.context, kernel.device_index
        driver.cuCtxPushCurrent(self._context)
        try:
            encoded = ctypes.create_string_buffer(b"".join(map(encode, maps)))
        finally:
            driver.cuCtxPopCurrent()
        pointers = _Pointers(ctypes.addressof(arguments), ctypes.addressof(encoded))
        self._pointed_at, self._pointers = (encoded, arguments, pointers), ctypes.addressof(pointers)
        self._function, self._config, self._ctas = kernel.function, kernel.config, ctas
        self._by_stream: dict[int, driver.CUlaunchConfig] = {}

    def __call__(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        if (shape := self._by_stream.get(stream)) is None:
            shape = self._by_stream[stream] = _dependent(_shape(self._config, self._ctas), stream)
        # The thread may be on another device, or, like autograd's, have no context yet.
        driver.cuCtxPushCurrent(self._context)
        try:
            returned = driver.cuLaunchKernelEx(shape, self._function, self._pointers, 0)
        finally:
            driver.cuCtxPopCurrent()
        if returned[0]:
            checked(returned)


def _shape(config: KernelConfig, ctas: int) -> driver.CUlaunchConfig:
    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.blockDimX, shape.sharedMemBytes = ctas, config.threads, config.shared["shared_bytes"]
    shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
    return shape


def _dependent(shape: driver.CUlaunchConfig, stream: int) -> driver.CUlaunchConfig:
    """With programmatic dependent launch: the kernel sets itself up while the one before it finishes."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    shape.hStream, shape.attrs, shape.numAttrs = stream, [early], 1
    return shape


@functools.cache
def gpu(device_index: int) -> Gpu:
    device, names = checked(driver.cuDeviceGet(device_index)), driver.CUdevice_attribute
    sms, memory_khz, bus_bits = (
        checked(driver.cuDeviceGetAttribute(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        for name in ("MULTIPROCESSOR_COUNT", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    # Two transfers a clock.
    return Gpu.with_peak(sms, 2 * memory_khz / 1e6 * bus_bits / 8)


load = functools.cache(Kernel)

"""A compiled kernel on one device, and its launches on PyTorch's current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from cuda.bindings import driver

from gemmexp_kernels.backends.hopper.compiler import Program, cached_cubin
from gemmexp_kernels.backends.hopper.cuda_calls import checked


class Shape(NamedTuple):
    ctas: int
    threads: int
    shared_bytes: int = 0
    batch: int = 1


class Function:
    def __init__(self, program: Program, device_index: int, shared_bytes: int = 0) -> None:
        """`shared_bytes` is the most dynamic shared memory that a launch will ask for."""
        self._device_index, cubin = device_index, cached_cubin(program)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))
        with self.context():
            module = checked(driver.cuModuleLoadData(cubin))
            self._handle = checked(driver.cuModuleGetFunction(module, program.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._handle, limit, shared_bytes))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The thread may be on another device, or, like autograd's, have no context yet."""
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def resident_clusters(self, shape: Shape) -> int:
        """A cluster must fit within one GPC, so not every GPU can fill all its SMs with them."""
        with self.context():
            return checked(driver.cuOccupancyMaxActiveClusters(self._handle, _config(shape)))

    def launch(self, shape: Shape, pointers: ctypes.Array[ctypes.c_void_p]) -> None:
        """`pointers` lead to the arguments. This is the hot path of every eager call, so it spells `context` out."""
        config = _dependent(shape, torch._C._cuda_getCurrentRawStream(self._device_index))
        driver.cuCtxPushCurrent(self._context)
        try:
            returned = driver.cuLaunchKernelEx(config, self._handle, ctypes.addressof(pointers), 0)
        finally:
            driver.cuCtxPopCurrent()
        if returned[0]:
            checked(returned)


def _config(shape: Shape) -> driver.CUlaunchConfig:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes, config.gridDimY = shape
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    return config


@functools.lru_cache(maxsize=4096)
def _dependent(shape: Shape, stream: int) -> driver.CUlaunchConfig:
    """With programmatic dependent launch: the kernel sets itself up while the one before it finishes."""
    config, early = _config(shape), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.hStream, config.attrs, config.numAttrs = stream, [early], 1
    return config

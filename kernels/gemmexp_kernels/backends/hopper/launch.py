"""Loads a GEMM's kernel onto a device, and sizes its grid."""

import ctypes
import functools
from collections.abc import Callable

from cuda.bindings import driver

from gemmexp_kernels.backends.hopper.arguments import Arguments
from gemmexp_kernels.backends.hopper.config import SHARED_LIMIT_BYTES, KernelConfig
from gemmexp_kernels.backends.hopper.cost_model import Gpu
from gemmexp_kernels.backends.hopper.cuda_calls import checked
from gemmexp_kernels.backends.hopper.function import Function, Shape
from gemmexp_kernels.backends.hopper.tensor_maps import TensorMap, encode
from gemmexp_kernels.spec import Problem

Launch = Callable[[], None]
"""A kernel with all its arguments."""


class _Pointers(ctypes.Array[ctypes.c_void_p]):
    """To the kernel's two parameters, which it keeps alive."""

    _type_, _length_ = ctypes.c_void_p, 2

    def __init__(self, *parameters: ctypes.Structure | ctypes.Array[ctypes.c_char]) -> None:
        super().__init__(*map(ctypes.addressof, parameters))
        self._parameters = parameters


class Kernel:
    """One configuration, loaded on one device."""

    def __init__(self, config: KernelConfig, device_index: int) -> None:
        self.config, self.device_index, tiling = config, device_index, config.tiling
        self.function = Function(config, device_index, SHARED_LIMIT_BYTES)
        # A launch that starts early finds some SMs busy, and would crowd its CTAs onto the others. Asking for more
        # shared memory than it needs keeps them apart.
        padded = [(SHARED_LIMIT_BYTES + 1024) // too_many for too_many in range(2, tiling.ctas_per_sm + 1)]
        self.resident_clusters = {
            size: self.function.resident_clusters(Shape(tiling.cluster, config.threads, size))
            for size in (*padded, config.shared["shared_bytes"])
        }
        """By the shared memory asked for, from one CTA on each SM to as many as fit."""

    def shape(self, problem: Problem) -> Shape:
        """The GPU spreads CTAs over all its SMs, so only a grid of fewer CTAs than SMs leaves some free."""
        tiling, clusters, needed = (
            self.config.tiling,
            self.config.most_tiles(problem),
            self.config.shared["shared_bytes"],
        )
        if tiling.split_k == 1:
            clusters = min(clusters, self.resident_clusters[needed])
        if problem.sm_margin:
            clusters = min(clusters, (gpu(self.device_index).sms - problem.sm_margin) // tiling.cluster)
        size = next((size for size, resident in self.resident_clusters.items() if resident >= clusters), needed)
        return Shape(clusters * tiling.cluster, self.config.threads, max(size, needed))


def bound(kernel: Kernel, maps: tuple[TensorMap, ...], arguments: Arguments, shape: Shape) -> Launch:
    """`maps` are `Maps` in pipeline.cuh."""
    with kernel.function.context():
        encoded = ctypes.create_string_buffer(b"".join(map(encode, maps)))
    return functools.partial(kernel.function.launch, shape, _Pointers(arguments, encoded))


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

"""The kernel's arguments, as pipeline.cuh declares them."""

from ctypes import Structure, c_int, c_int64, c_uint, c_void_p

from gemmexp_kernels.backends.hopper.config import SWIZZLE_GROUP, KernelConfig
from gemmexp_kernels.spec import Problem

_MOST_PREFETCHING = (1 << 16) // SWIZZLE_GROUP
"""Up to this many clusters, a reciprocal in 16-bit fixed point divides exactly."""


class Scales(Structure):
    _fields_ = (("first", c_void_p), ("k_stride", c_int), ("row_stride", c_int), ("group_stride", c_int64))


class Topology(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("offsets", "row_indices", "column_indices", "block_numbers")),
        ("blocks", c_int),
        ("mean_row_blocks", c_int),
    )


class Prefetch(Structure):
    """What prologue.cuh needs to find a tile of the first swizzle group, in a dense GEMM."""

    _fields_ = (("clusters", c_uint), ("reciprocal_height", c_uint))


class Experts(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("tokens", "choices", "router", "pre", "weighted", "by_block")),
        ("by_block_stride", c_int64),
    )


class Arguments(Structure):
    _fields_ = (
        ("splits", c_void_p),
        ("prefetch", Prefetch),
        *((name, c_int) for name in ("m", "n", "k", "groups")),
        ("out", c_void_p),
        ("out_row_bytes", c_int64),
        ("out_group_bytes", c_int64),
        ("a_scales", Scales),
        ("b_scales", Scales),
        ("bias", c_void_p),
        ("topology", Topology),
        ("packed", c_void_p),
        ("x", c_void_p),
        ("experts", Experts),
        ("x_row_bytes", c_int64),
    )


def prefetch(kernel: KernelConfig, problem: Problem) -> Prefetch:
    if -(-problem.k // kernel.tile_k) < kernel.prefetched * kernel.tiling.split_k:
        return Prefetch()
    down, across = kernel.tiling.spans
    height = min(SWIZZLE_GROUP, -(-problem.m // down))
    return Prefetch(min(height * -(-problem.n // across), _MOST_PREFETCHING), -(-(1 << 16) // height))

"""TMA's descriptions of tensors. All have three dimensions, and boxes one 128-byte swizzle span wide."""

import ctypes
import functools
from typing import NamedTuple

import torch
from cuda.bindings import driver

from gemmexp_kernels.backends.hopper.cuda_calls import checked

TRANSPOSED_BOX, OUT_BOX = 64, 16
"""The rows in a box of a transposed operand, and of the output."""

_MAP_BYTES = 128
_KINDS = driver.CUtensorMapDataType
_KIND_OF = {
    torch.bfloat16: _KINDS.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float16: _KINDS.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.float32: _KINDS.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}


class TensorMap(NamedTuple):
    """Sizes go from the innermost dimension out; strides are those of the outer two."""

    dtype: torch.dtype
    address: int
    sizes: tuple[int, int, int]
    strides_bytes: tuple[int, int]
    box_rows: int


def batched_map(matrices: torch.Tensor, box_rows: int) -> TensorMap:
    """Boxes within one of `matrices` [batch, rows, columns], or within a single [rows, columns]."""
    rows, columns = matrices.shape[-2:]
    batch = matrices.shape[0] if matrices.ndim == 3 else 1
    row_bytes = matrices.stride(-2) * matrices.itemsize
    batch_bytes = matrices.stride(0) * matrices.itemsize if batch > 1 else row_bytes
    return TensorMap(matrices.dtype, matrices.data_ptr(), (columns, rows, batch), (row_bytes, batch_bytes), box_rows)


def window_map(matrix: torch.Tensor, box_rows: int) -> TensorMap:
    """`matrix` [rows, columns] as one window of `box_rows` rows for each row that a window can start at.

    Both outer dimensions step by one row. TMA reads zeros outside a window, so a box can be cut short at any row.
    """
    rows, columns = matrix.shape
    row_bytes = matrix.stride(0) * matrix.itemsize
    return TensorMap(matrix.dtype, matrix.data_ptr(), (columns, box_rows, rows), (row_bytes, row_bytes), box_rows)


@functools.lru_cache(maxsize=4096)
def encode(tensor_map: TensorMap) -> bytes:
    """The driver's CUtensorMap. Needs a current context."""
    u32, u64 = driver.cuuint32_t, driver.cuuint64_t
    box = (128 // tensor_map.dtype.itemsize, tensor_map.box_rows, 1)
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            _KIND_OF.get(tensor_map.dtype, _KINDS.CU_TENSOR_MAP_DATA_TYPE_UINT8),
            3,
            tensor_map.address,
            [u64(size) for size in tensor_map.sizes],
            [u64(stride) for stride in tensor_map.strides_bytes],
            [u32(size) for size in box],
            [u32(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)

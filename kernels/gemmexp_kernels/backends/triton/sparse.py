"""The block-sparse GEMMs in Triton, for any strides."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.sparse_matrix import Matrix

# Three k-blocks' operands fit the 99 KiB of shared memory that the smallest GPUs give a program.
_OPTIONS = {"BLOCK": BLOCK, "TILE_K": 64, "SWIZZLE_GROUP": 8, "num_warps": 8}
_SDD_STAGES, _DSD_STAGES = 3, 5
"""Triton gives half of dsd's stages to the indices, on which the operands' addresses depend."""


@triton.jit(do_not_specialize=["blocks", "down", "across"])
def gemmexp_sdd(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    row_indices: tl.tensor,
    column_indices: tl.tensor,
    blocks: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    k: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_K: tl.constexpr,
    SWIZZLE_GROUP: tl.constexpr,
) -> None:
    # The blocks go down swizzle groups, as if every block row had `across` of them, to share operands in L2.
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, SWIZZLE_GROUP)
    block = i * across + j
    block_row = tl.load(row_indices + block, block < blocks, other=-1)
    if block_row < 0:
        return
    side = tl.arange(0, BLOCK)
    a += (block_row.to(tl.int64) * BLOCK + side)[:, None] * a_strides[0]
    b += (tl.load(column_indices + block).to(tl.int64) * BLOCK + side)[None, :] * b_strides[1]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k_block in range(tl.cdiv(k, TILE_K)):
        at = k_block * TILE_K + tl.arange(0, TILE_K)
        left = tl.load(a + at.to(tl.int64)[None, :] * a_strides[1], (at < k)[None, :], other=0.0)
        right = tl.load(b + at.to(tl.int64)[:, None] * b_strides[0], (at < k)[:, None], other=0.0)
        acc = tl.dot(left, right, acc)
    out += block.to(tl.int64) * (BLOCK * BLOCK)
    tl.store(out + side[:, None] * BLOCK + side[None, :], acc.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["down"])
def gemmexp_dsd(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    numbers: tl.tensor,  # None unless a is transposed
    down: tl.tensor,
    n: tl.tensor,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
    TILE_K: tl.constexpr,
    SWIZZLE_GROUP: tl.constexpr,
) -> None:
    across = tl.cdiv(n, BLOCK)
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, SWIZZLE_GROUP)
    side, along = tl.arange(0, BLOCK), tl.arange(0, TILE_K)
    row, column = i.to(tl.int64) * BLOCK + side, j.to(tl.int64) * BLOCK + side
    real = (column < n)[None, :]
    b += along.to(tl.int64)[:, None] * b_strides[0] + column[None, :] * b_strides[1]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    K_BLOCKS: tl.constexpr = BLOCK // TILE_K
    for k_block in range(tl.load(offsets + i) * K_BLOCKS, tl.load(offsets + i + 1) * K_BLOCKS):
        entry, within = k_block // K_BLOCKS, k_block % K_BLOCKS * TILE_K
        if numbers is None:
            first = tl.cast(entry, tl.int64) * (BLOCK * BLOCK) + within
            left = tl.load(a + first + side[:, None] * BLOCK + along[None, :])
        else:
            first = tl.load(numbers + entry).to(tl.int64) * (BLOCK * BLOCK) + within * BLOCK
            left = tl.load(a + first + side[:, None] + along[None, :] * BLOCK)
        at = tl.load(columns + entry).to(tl.int64) * BLOCK + within
        acc = tl.dot(left, tl.load(b + at * b_strides[0], real, other=0.0), acc)
    out += row[:, None] * out_strides[0] + column[None, :] * out_strides[1]
    tl.store(out, acc.to(out.dtype.element_ty), real)


def sdd(a: torch.Tensor, b: torch.Tensor, out: Matrix) -> None:
    indices, blocks, down = out.topology.indices, len(out.data), len(a) // BLOCK
    across = triton.cdiv(blocks, down)
    gemmexp_sdd[(down * across,)](
        *(a, b, out.data, indices.row_indices, indices.column_indices),
        *(blocks, down, across, len(b), a.stride(), b.stride()),
        num_stages=_SDD_STAGES,
        **_OPTIONS,
    )


def dsd(a: Matrix, b: torch.Tensor, out: torch.Tensor) -> None:
    down, n = len(out) // BLOCK, out.shape[1]
    gemmexp_dsd[(down * triton.cdiv(n, BLOCK),)](
        *(a.data, b, out, *a.topology.block_rows, down, n, b.stride(), out.stride()),
        num_stages=_DSD_STAGES,
        **_OPTIONS,
    )


def dds(a: torch.Tensor, b: Matrix, out: torch.Tensor) -> None:
    dsd(b.T, a.T, out.T)

"""The block-sparse products on the Hopper main loop, which computes a[m, k] b[n, k]^T."""

import math
from typing import Literal, NamedTuple

import torch

from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.hopper.config import KernelConfig, Schedule, Tiling
from gemmexp_kernels.hopper.launch import ARGUMENTS, TOPOLOGY, HeadStart, Scales, card, load
from gemmexp_kernels.hopper.tensor_maps import OUT_BOX, TRANSPOSED_BOX, TensorMap, batched_map
from gemmexp_kernels.sparse.matrix import Matrix, Topology
from gemmexp_kernels.sparse.products import is_transposed


class Strip(NamedTuple):
    """What a cluster computes at a time: block rows of the sparse matrix, by `width` for each of the CTAs `across`."""

    width: int
    across: int
    block_rows: int
    step: float
    finish: float
    """Estimated microseconds on an H100, for each 64 of the sum and for each tile. A cluster of two shares loads."""

    @property
    def ctas(self) -> int:
        return self.across * self.block_rows

    def tiling(self, schedule: Schedule) -> Tiling:
        if schedule == "dds":
            return Tiling(self.width, BLOCK, cluster_m=self.across, cluster_n=self.block_rows)
        return Tiling(BLOCK, self.width, cluster_m=self.block_rows, cluster_n=self.across)


SDD_STRIPS = (
    Strip(128, 1, 1, 0.5, 0.8),
    Strip(128, 2, 1, 0.42, 0.8),
    Strip(256, 1, 1, 0.82, 2.3),
    Strip(256, 2, 1, 0.72, 2.3),
)
STRIPS = (*SDD_STRIPS, Strip(256, 1, 2, 0.73, 2.3))


def sdd(a: torch.Tensor, b: torch.Tensor, out: Matrix) -> None:
    blocks, rows = len(out.data), len(a) // BLOCK

    def count(strip: Strip) -> int:
        # A run of blocks that passes the end of a block row takes a second strip.
        run = strip.width * strip.ctas // BLOCK
        alignment = 1 if blocks % rows else math.gcd(blocks // rows, run)
        return -(-blocks // run) + min(rows, blocks) * (run - alignment) // run

    _launch("sdd", a, b.T, out.data, out.topology, {strip: count(strip) for strip in SDD_STRIPS})


def dsd(a: Matrix, b: torch.Tensor, out: torch.Tensor) -> None:
    _launch("dsd", a, b.T, out, a.topology, _strips(*out.shape))


def dds(a: torch.Tensor, b: Matrix, out: torch.Tensor) -> None:
    rows = b.T
    _launch("dds", a, rows, out, rows.topology, _strips(*out.T.shape))


def config(schedule: Schedule, dtype: torch.dtype, strip: Strip, a_t: bool, b_t: bool) -> KernelConfig:
    """`a_t` and `b_t` say that the operand is stored with the sum as its slower axis."""
    element: Literal["fp16", "bf16"] = "fp16" if dtype == torch.float16 else "bf16"
    return KernelConfig(element, element, element, schedule, strip.tiling(schedule), a_transposed=a_t, b_transposed=b_t)


def fastest(counts: dict[Strip, int], steps: float, sms: int) -> Strip:
    """`counts` has the strips of each kind that the product would take, and `steps` is their sums' mean length."""
    return min(counts, key=lambda s: math.ceil(counts[s] / (sms // s.ctas)) * (steps * s.step + s.finish))


def _strips(sparse_rows: int, dense_rows: int) -> dict[Strip, int]:
    return {s: -(-sparse_rows // (BLOCK * s.block_rows)) * -(-dense_rows // (s.width * s.across)) for s in STRIPS}


def _launch(
    schedule: Schedule,
    a: torch.Tensor | Matrix,
    b: torch.Tensor | Matrix,
    out: torch.Tensor,
    topology: Topology,
    counts: dict[Strip, int],
) -> None:
    (m, k), n, (offsets, columns, numbers) = a.shape, b.shape[0], topology.block_rows
    row_blocks = -(-topology.blocks // (len(offsets) - 1))
    strip = fastest(counts, (k if schedule == "sdd" else row_blocks * BLOCK) / 64, card(out.device.index).sms)
    tiling = strip.tiling(schedule)
    a_map, a_t = _operand(a, tiling.tile_m // tiling.cluster_n)
    b_map, b_t = _operand(b, BLOCK if schedule == "sdd" else tiling.tile_n // tiling.cluster_m)
    arrays = (offsets, topology.indices.row_indices, columns, numbers)
    pointers = (0 if array is None else array.data_ptr() for array in arrays)
    arguments = ARGUMENTS.pack(0, *HeadStart(), m, n, k, 1, 0, out.data_ptr(), *Scales(), *Scales())
    arguments += TOPOLOGY.pack(*pointers, topology.blocks, row_blocks)
    kernel = load(config(schedule, out.dtype, strip, a_t, b_t), out.device.index)
    kernel.launch((a_map, b_map, batched_map(out, OUT_BOX)), arguments, counts[strip])


def _operand(operand: torch.Tensor | Matrix, box_rows: int) -> tuple[TensorMap, bool]:
    """The map of an operand [rows, sum], and whether it is transposed. To TMA, a sparse one is a batch of blocks."""
    if isinstance(operand, Matrix):
        stored, transposed = operand.data, operand.topology.transposed
    else:
        transposed = is_transposed(operand)
        stored = operand.T if transposed else operand
    return batched_map(stored, TRANSPOSED_BOX if transposed else box_rows), transposed

"""A matrix of which only some 128 x 128 blocks are stored, indexed both by block row and by block column."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F

from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import describe

ELEMENTS = (torch.float16, torch.bfloat16)


class Indices(NamedTuple):
    """Block-CSR in int32, under MegaBlocks' names. The blocks are numbered row by row.

    There may be spare blocks after the `offsets[-1]` that are in use. All their entries are -1.
    """

    offsets: torch.Tensor
    """Block row r has the blocks from offsets[r] up to offsets[r + 1]."""
    row_indices: torch.Tensor
    column_indices: torch.Tensor
    offsets_t: torch.Tensor
    """Block column c has the entries from offsets_t[c] up to offsets_t[c + 1] of the next two."""
    column_indices_t: torch.Tensor
    """The blocks' rows, column by column."""
    block_offsets_t: torch.Tensor
    """The blocks' numbers, column by column."""


class BlockRows(NamedTuple):
    """How to walk a matrix's block rows, whether it is transposed or not. Without `numbers`, entry i is block i."""

    offsets: torch.Tensor
    columns: torch.Tensor
    numbers: torch.Tensor | None


@dataclass(frozen=True, eq=False)
class Topology:
    """Which blocks are stored. Make one with `from_mask` or `topology`: the indices' values are trusted."""

    indices: Indices
    """Those of the matrix as it is stored, even if this is its transpose."""
    transposed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.indices, Indices):
            raise TypeError(f"make a Topology with Topology.from_mask, not from {describe(self.indices)}")
        for name, array in zip(Indices._fields, self.indices, strict=True):
            fits = array.numel() > 0 if name.startswith("offsets") else array.numel() == self.blocks
            if not fits or array.dtype != torch.int32 or array.ndim != 1 or array.device != self.device:
                length = "1 or more" if name.startswith("offsets") else self.blocks
                raise ValueError(f"{name} must be torch.int32 [{length}] on {self.device}, not {describe(array)}")
            if not array.is_contiguous():
                raise ValueError(f"{name} must be contiguous")

    @classmethod
    def from_mask(cls, mask: torch.Tensor) -> Self:
        """Stores the blocks where `mask` [block rows, block columns] is true. On a GPU, waits to count them."""
        if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or mask.ndim != 2:
            raise ValueError(f"mask must be torch.bool [block rows, block columns], not {describe(mask)}")
        rows, columns = mask.nonzero().unbind(1)
        by_column = columns.argsort(stable=True)
        offsets, offsets_t = (F.pad(mask.sum(axis).cumsum(0), (1, 0)) for axis in (1, 0))
        arrays = (offsets, rows, columns, offsets_t, rows[by_column], by_column)
        return cls(Indices(*(array.int().contiguous() for array in arrays)))

    @property
    def shape(self) -> tuple[int, int]:
        """In elements."""
        rows, columns = ((len(offsets) - 1) * BLOCK for offsets in (self.indices.offsets, self.indices.offsets_t))
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def blocks(self) -> int:
        """Spare ones included."""
        return self.indices.row_indices.numel()

    @property
    def device(self) -> torch.device:
        return self.indices.offsets.device

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    @property
    def block_rows(self) -> BlockRows:
        indices = self.indices
        if self.transposed:
            return BlockRows(indices.offsets_t, indices.column_indices_t, indices.block_offsets_t)
        return BlockRows(indices.offsets, indices.column_indices, None)


@dataclass(frozen=True, eq=False)
class Matrix:
    """`data` is [blocks, 128, 128], contiguous, in fp16 or bf16. A matrix and its transpose `T` share it."""

    data: torch.Tensor
    topology: Topology

    def __post_init__(self) -> None:
        check_topology(self.topology)
        data, shape, device = self.data, (self.topology.blocks, BLOCK, BLOCK), self.topology.device
        if not isinstance(data, torch.Tensor) or data.dtype not in ELEMENTS or data.shape != shape:
            raise ValueError(f"data must be fp16 or bf16 {list(shape)}, not {describe(data)}")
        if data.device != device or not data.is_contiguous():
            raise ValueError(f"data must be contiguous and, like its topology, on {device}")

    @classmethod
    def from_dense(cls, dense: torch.Tensor, topology: Topology) -> Self:
        """Copies the topology's blocks out of `dense`."""
        check_topology(topology)
        check_dense(dense, "dense", topology.device)
        if dense.shape != topology.shape:
            raise ValueError(f"dense must be {list(topology.shape)} like its topology, not {list(dense.shape)}")
        indices = topology.indices
        blocks = _in_blocks(dense.T if topology.transposed else dense)
        return cls(blocks[indices.row_indices, indices.column_indices].contiguous(), topology)

    def to_dense(self) -> torch.Tensor:
        """On a GPU, waits to count the blocks."""
        if self.topology.transposed:
            return self.T.to_dense().T
        dense, indices = self.data.new_zeros(self.shape), self.topology.indices
        used = slice(int(indices.offsets[-1]))
        _in_blocks(dense)[indices.row_indices[used], indices.column_indices[used]] = self.data[used]
        return dense

    @property
    def shape(self) -> tuple[int, int]:
        return self.topology.shape

    @property
    def T(self) -> Self:
        return replace(self, topology=self.topology.T)


def stored(matrix: torch.Tensor | Matrix) -> torch.Tensor:
    """The tensor that holds a dense or a sparse matrix's values."""
    return matrix.data if isinstance(matrix, Matrix) else matrix


def check_topology(topology: Topology) -> None:
    if not isinstance(topology, Topology):
        raise TypeError(f"topology must be a Topology, not {describe(topology)}")


def check_dense(dense: torch.Tensor, name: str, device: torch.device) -> None:
    if not isinstance(dense, torch.Tensor) or dense.dtype not in ELEMENTS or dense.ndim != 2 or dense.device != device:
        raise ValueError(f"{name} must be a dense matrix of fp16 or bf16 on {device}, not {describe(dense)}")


def _in_blocks(dense: torch.Tensor) -> torch.Tensor:
    """A view [block rows, block columns, 128, 128]."""
    rows, columns = dense.shape
    return dense.unflatten(1, (columns // BLOCK, BLOCK)).unflatten(0, (rows // BLOCK, BLOCK)).transpose(1, 2)

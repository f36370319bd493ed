"""The block-sparse GEMMs in plain PyTorch, one block row at a time. On a GPU they read the offsets on the host."""

from itertools import pairwise

import torch

from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.sparse_matrix import Matrix


def sdd(a: torch.Tensor, b: torch.Tensor, out: Matrix) -> None:
    offsets, columns, _ = out.topology.block_rows
    by_column = b.T.unflatten(0, (-1, BLOCK))
    for rows, (begin, end) in zip(a.split(BLOCK), pairwise(offsets.tolist()), strict=True):
        blocks = _matmul(by_column[columns[begin:end]].flatten(0, 1), rows.T)
        out.data[begin:end] = blocks.view(end - begin, BLOCK, BLOCK).mT


def dsd(a: Matrix, b: torch.Tensor, out: torch.Tensor) -> None:
    offsets, columns, numbers = a.topology.block_rows
    by_row = b.unflatten(0, (-1, BLOCK))
    for rows, (begin, end) in zip(out.split(BLOCK), pairwise(offsets.tolist()), strict=True):
        transposes = a.data[begin:end].mT if numbers is None else a.data[numbers[begin:end]]
        rows.copy_(_matmul(transposes.flatten(0, 1).T, by_row[columns[begin:end]].flatten(0, 1)))


def dds(a: torch.Tensor, b: Matrix, out: torch.Tensor) -> None:
    dsd(b.T, a.T, out.T)


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.float() @ b.float()

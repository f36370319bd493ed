"""Routing in Triton. The sort counts each chunk's choices of each expert, so it needs no atomics and is stable."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_group, find_tile, slots

_CHUNK, _BINS, _SCAN = 128, 32, 1024
_ROWS, _COLUMNS = 16, 256


@triton.jit
def _load_ids(ids: tl.tensor, choice: tl.tensor, choices: tl.tensor, experts: tl.tensor) -> tl.tensor:
    expert = tl.load(ids + choice, choice < choices, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)


@triton.jit(do_not_specialize=["choices", "experts"])
def gemmexp_count_chunks(
    ids: tl.tensor, table: tl.tensor, choices: tl.tensor, experts: tl.tensor, CHUNK: tl.constexpr, BINS: tl.constexpr
) -> None:
    """table[expert, chunk] becomes the chunk's choices of the expert."""
    chunk = tl.program_id(0)
    expert = _load_ids(ids, chunk * CHUNK + tl.arange(0, CHUNK), choices, experts)
    bins = tl.program_id(1) * BINS + tl.arange(0, BINS)
    counts = tl.sum((bins[:, None] == expert[None, :]).to(tl.int32), 1)
    tl.store(table + bins.to(tl.int64) * tl.num_programs(0) + chunk, counts, bins < experts)


@triton.jit(do_not_specialize=["chunks"])
def gemmexp_scan_chunks(table: tl.tensor, counts: tl.tensor, chunks: tl.tensor, SCAN: tl.constexpr) -> None:
    """table[expert, chunk] becomes the earlier chunks' choices of the expert."""
    table += tl.program_id(0).to(tl.int64) * chunks
    total = tl.zeros((), tl.int32)
    for first in range(0, chunks, SCAN):
        chunk = first + tl.arange(0, SCAN)
        each = tl.load(table + chunk, chunk < chunks, other=0)
        tl.store(table + chunk, total + tl.cumsum(each, 0) - each, chunk < chunks)
        total += tl.sum(each)
    tl.store(counts + tl.program_id(0), total)


@triton.jit(do_not_specialize=["choices", "experts", "alignment"])
def gemmexp_place(
    ids: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    destinations: tl.tensor,
    sources: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    alignment: tl.tensor,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """A choice's row follows those of lower experts, of earlier chunks, and of earlier choices in its own chunk."""
    chunk = tl.program_id(0)
    choice = chunk * CHUNK + tl.arange(0, CHUNK)
    expert = _load_ids(ids, choice, choices, experts)
    row = tl.load(table + expert.to(tl.int64) * tl.num_programs(0) + chunk, expert >= 0, other=0)
    for first in range(chunk * CHUNK, (chunk + 1) * CHUNK, BINS):
        other = first + tl.arange(0, BINS)
        same = _load_ids(ids, other, choices, experts)[None, :] == expert[:, None]
        row += tl.sum((same & (other[None, :] < choice[:, None])).to(tl.int32), 1)
    for first in range(0, experts, BINS):
        bins = first + tl.arange(0, BINS)
        padded = tl.cdiv(tl.load(counts + bins, bins < experts, other=0), alignment) * alignment
        row += tl.sum(tl.where(bins[None, :] < expert[:, None], padded[None, :], 0), 1)
    tl.store(destinations + choice, tl.where(expert >= 0, row, -1), choice < choices)
    tl.store(sources + row, choice, expert >= 0)


@triton.jit(do_not_specialize=["experts", "block_rows", "width"])
def gemmexp_topology(
    counts: tl.tensor,
    offsets: tl.tensor,
    row_indices: tl.tensor,
    column_indices: tl.tensor,
    offsets_t: tl.tensor,
    column_indices_t: tl.tensor,
    block_offsets_t: tl.tensor,
    experts: tl.tensor,
    block_rows: tl.tensor,
    width: tl.tensor,  # in blocks
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Program i writes what belongs to block row i, and the offsets of expert i's columns."""
    i, rows = tl.program_id(0), block_rows * BLOCK
    _, last_count, last_top = find_group(experts - 1, counts, experts, rows, BLOCK, SLOTS)
    used_rows = last_top + tl.cdiv(last_count, BLOCK)
    _, own_count, own_top = find_group(i, counts, experts, rows, BLOCK, SLOTS)
    expert, _, _ = find_tile(i, counts, experts, rows, BLOCK, SLOTS)
    _, count, top = find_group(expert, counts, experts, rows, BLOCK, SLOTS)
    tl.store(offsets + i, tl.minimum(i, used_rows) * width, i <= block_rows)
    tl.store(offsets_t + experts * width, used_rows * width, i == 0)
    used = i < used_rows
    for first in range(0, width, BLOCK):
        j = first + tl.arange(0, BLOCK)
        block, stored = i * width + j, (j < width) & (i < block_rows)
        entry_t = tl.where(used, top * width + j * tl.cdiv(count, BLOCK) + i - top, block)
        row = tl.where(used, i, -1) + tl.zeros_like(j)
        tl.store(row_indices + block, row, stored)
        tl.store(column_indices + block, tl.where(used, expert * width + j, -1), stored)
        tl.store(column_indices_t + entry_t, row, stored)
        tl.store(block_offsets_t + entry_t, tl.where(used, block, -1), stored)
        tl.store(offsets_t + block, own_top * width + j * tl.cdiv(own_count, BLOCK), (j < width) & (i < experts))


@triton.jit(do_not_specialize=["rows", "top_k"])
def gemmexp_permute_rows(
    x: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    top_k: tl.tensor,
    x_strides: tl.tuple,
    SCATTER: tl.constexpr,  # `places` are each token's destinations, not each padded row's source
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Both directions read through the indices, so that each row of `out` is written once, and in a fixed order."""
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    real = (column < columns)[None, :]
    x += column.to(tl.int64)[None, :] * x_strides[1]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for j in range(top_k if SCATTER else 1):
        if SCATTER:
            choice = row * top_k + j
            source = tl.load(places + choice, row < rows, other=-1)
            found = source >= 0
        else:
            choice = tl.load(places + row, row < rows, other=-1)
            source, found = choice // top_k, choice >= 0
        values = tl.load(x + source.to(tl.int64)[:, None] * x_strides[0], found[:, None] & real, other=0.0)
        if weights is not None:
            weight = tl.load(weights + choice, found, other=0.0).to(tl.float32)
            values = (values.to(tl.float32) * weight[:, None]).to(values.dtype)
        total += values.to(tl.float32)
    out += row.to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(out, total.to(out.dtype.element_ty), (row < rows)[:, None] & real)


def histogram(ids: torch.Tensor, experts: int) -> torch.Tensor:
    return _count(ids, experts)[0]


def place(ids: torch.Tensor, experts: int, alignment: int, rows: int) -> tuple[torch.Tensor, ...]:
    counts, table = _count(ids, experts)
    destinations, sources = counts.new_empty(len(ids)), counts.new_full((rows,), -1)
    gemmexp_place[(table.shape[1],)](
        ids, table, counts, destinations, sources, len(ids), experts, alignment, CHUNK=_CHUNK, BINS=_BINS
    )
    return counts, destinations, sources


def topology(counts: torch.Tensor, block_rows: int, width_blocks: int) -> tuple[torch.Tensor, ...]:
    experts, blocks = len(counts), block_rows * width_blocks
    lengths = (block_rows + 1, blocks, blocks, experts * width_blocks + 1, blocks, blocks)
    arrays = tuple(counts.new_empty(length) for length in lengths)
    gemmexp_topology[(max(block_rows + 1, experts),)](
        counts, *arrays, experts, block_rows, width_blocks, BLOCK=BLOCK, SLOTS=slots(experts)
    )
    return arrays


def gather(x: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor | None, top_k: int) -> torch.Tensor:
    return _permute(x, sources, weights, top_k, scatters=False)


def scatter(y: torch.Tensor, destinations: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    return _permute(y, destinations, weights, destinations.shape[1], scatters=True)


def _count(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The histogram, and for each expert and chunk the count in the chunks before."""
    chunks = triton.cdiv(len(ids), _CHUNK)
    counts, table = ids.new_empty(experts, dtype=torch.int32), ids.new_empty(experts, chunks, dtype=torch.int32)
    gemmexp_count_chunks[(chunks, triton.cdiv(experts, _BINS))](ids, table, len(ids), experts, CHUNK=_CHUNK, BINS=_BINS)
    gemmexp_scan_chunks[(experts,)](table, counts, chunks, SCAN=_SCAN)
    return counts, table


def _permute(
    x: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None, top_k: int, scatters: bool
) -> torch.Tensor:
    out = x.new_empty(len(places), x.shape[1])
    gemmexp_permute_rows[(triton.cdiv(len(out), _ROWS) * triton.cdiv(x.shape[1], _COLUMNS),)](
        *(x, out, places, weights, *out.shape, top_k, x.stride()),
        SCATTER=scatters,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        enable_fp_fusion=False,
    )
    return out

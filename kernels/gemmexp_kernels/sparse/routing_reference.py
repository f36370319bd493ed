"""Routing in plain PyTorch. Like the kernels, it never waits for the device."""

import torch
import torch.nn.functional as F

from gemmexp_kernels.formats import BLOCK


def histogram(ids: torch.Tensor, experts: int) -> torch.Tensor:
    ones = torch.ones_like(ids, dtype=torch.int32)
    return ones.new_zeros(experts + 1).index_add_(0, _bins(ids, experts), ones)[:-1]


def place(ids: torch.Tensor, experts: int, alignment: int, rows: int) -> tuple[torch.Tensor, ...]:
    """The counts, each choice's row and each row's choice, when experts start at multiples of `alignment`."""
    bins, order = _bins(ids, experts).sort(stable=True)
    starts = torch.searchsorted(bins, torch.arange(experts + 1, dtype=torch.int32, device=ids.device))
    counts = starts.diff()
    padding_before = _offsets(-counts % alignment)
    # Choices of no expert go to one more row, which is cut off.
    sorted_rows = torch.where(bins < experts, torch.arange(len(ids), device=ids.device) + padding_before[bins], -1)
    destinations = torch.empty_like(bins).index_put_((order,), sorted_rows.int())
    sources = bins.new_full((rows + 1,), -1).index_put_((sorted_rows,), order.int())
    return counts.int(), destinations, sources[:-1]


def topology(counts: torch.Tensor, block_rows: int, width_blocks: int) -> tuple[torch.Tensor, ...]:
    experts, device = len(counts), counts.device
    heights = (counts + BLOCK - 1) // BLOCK
    tops = _offsets(heights)
    block = torch.arange(block_rows * width_blocks, device=device)
    row = block // width_blocks
    expert = torch.searchsorted(tops[1:], row, right=True)
    used, expert = expert < experts, expert.clamp(max=experts - 1)
    # An expert's blocks take the same entries in both orders.
    top, height = tops[expert], heights[expert].clamp(min=1)
    within = block - top * width_blocks
    row_t = top + within % height
    entries = (row, expert * width_blocks + block % width_blocks, row_t, row_t * width_blocks + within // height)
    rows, columns, rows_t, numbers_t = torch.where(used, torch.stack(entries), -1).int()
    offsets = torch.arange(block_rows + 1, device=device).minimum(tops[-1]) * width_blocks
    offsets_t = _offsets(heights[:, None].expand(experts, width_blocks).flatten())
    return offsets.int(), rows, columns, offsets_t.int(), rows_t, numbers_t


def gather(x: torch.Tensor, sources: torch.Tensor, weights: torch.Tensor | None, top_k: int) -> torch.Tensor:
    choices = sources.clamp(min=0)
    rows = _weighted(x.index_select(0, choices // top_k), None if weights is None else weights[choices])
    return rows.masked_fill_(sources[:, None] < 0, 0)


def scatter(y: torch.Tensor, destinations: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    flat = destinations.flatten()
    rows = _weighted(y.index_select(0, flat.clamp(min=0)), weights).masked_fill_(flat[:, None] < 0, 0)
    return rows if destinations.shape[1] == 1 else rows.unflatten(0, destinations.shape).sum(1, dtype=y.dtype)


def _weighted(rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """In place. PyTorch multiplies 16-bit numbers in fp32."""
    return rows if weights is None else rows.mul_(weights[:, None])


def _bins(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """Choices of no expert get a bin after the last."""
    return torch.where((ids >= 0) & (ids < experts), ids, experts).int()


def _offsets(counts: torch.Tensor) -> torch.Tensor:
    return F.pad(counts.cumsum(0), (1, 0))

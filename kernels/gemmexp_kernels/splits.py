"""Splits: how many consecutive rows belong to each group."""

import operator
from collections.abc import Sequence
from itertools import accumulate

import torch

from gemmexp_kernels.quantized import describe

Splits = Sequence[int] | torch.Tensor


def checked(splits: Splits, groups: int | None, rows: int | None) -> list[int] | torch.Tensor:
    """Splits on the host are checked in full. Those on a GPU are not read, which would wait for it."""
    counts: list[int] | torch.Tensor
    if isinstance(splits, torch.Tensor):
        if splits.ndim != 1 or splits.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"splits must be a vector of int32 or int64, not {describe(splits)}")
        counts = splits.tolist() if splits.device.type == "cpu" else splits
    else:
        try:
            counts = [operator.index(count) for count in splits]
        except TypeError:
            raise ValueError(f"splits must be whole numbers of rows, not {splits!r}") from None
    if len(counts) == 0 or groups not in (None, len(counts)):
        raise ValueError(f"splits must have one entry for each of {groups or 'one or more'} groups, not {len(counts)}")
    if isinstance(counts, list):
        if min(counts) < 0:
            raise ValueError(f"splits cannot be negative, as {min(counts)} is")
        if rows not in (None, sum(counts)):
            raise ValueError(f"splits are counts, not offsets, and must sum to the {rows} rows, not to {sum(counts)}")
    return counts


def on_device(splits: Splits, device: torch.device) -> torch.Tensor:
    """Contiguous int32, without waiting for the device."""
    if isinstance(splits, torch.Tensor):
        return splits.to(device, torch.int32).contiguous()
    if device.type != "cuda":
        return torch.tensor(splits, dtype=torch.int32, device=device)
    if not torch.cuda.is_current_stream_capturing():
        return torch.tensor(splits, dtype=torch.int32, pin_memory=True).to(device, non_blocking=True)
    # A captured copy would read host memory that is gone by the time of the replay.
    counts = torch.empty(len(splits), dtype=torch.int32, device=device)
    for group, count in enumerate(splits):
        counts[group].fill_(count)
    return counts


def row_ranges(splits: Splits) -> list[slice]:
    """The rows of each group. Waits for the device if the splits are there."""
    counts = [max(count, 0) for count in splits.tolist()] if isinstance(splits, torch.Tensor) else splits
    return [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def tiles_of(counts: torch.Tensor, tile: int) -> torch.Tensor:
    """The tiles that each group needs."""
    return -(-counts.clamp(0, 2**31 - tile) // tile)


def most_tiles(rows: int, groups: int, tile: int) -> int:
    """The most tiles that `rows` can need when each group starts a new one."""
    return min(rows, (rows + (tile - 1) * groups) // tile)

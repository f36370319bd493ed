"""Routing in Triton: a stable counting sort with no atomics, in one launch for few choices and in two for many."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.locate import slots
from gemmexp_kernels.moe.routing import Routing, empty_routing

_FEW = (512, 4096)
"""The sizes of the one-launch sort, in which each expert's program reads every choice."""
_CHUNK, _MOST_SPANS = 128, 128


@triton.jit
def _load_ids(ids: tl.tensor, choice: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """`experts` for a choice that is dropped, or that lies beyond the last."""
    expert = tl.load(ids + choice, choice < count, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit(do_not_specialize=["count", "experts"])
def gemmexp_route_few(
    ids: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each expert, and a last one for the dropped choices."""
    follow(PDL)
    own, choice = tl.program_id(0), tl.arange(0, SIZE)
    expert = _load_ids(ids, choice, count, experts)
    mine, live = (expert == own) & (choice < count), own < experts
    # Both counts in one reduction: neither needs more than 16 bits.
    packed = tl.sum(tl.where(expert < own, 1 << 16, mine.to(tl.int32)))
    row = (packed >> 16) + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(counts + own, packed & 0xFFFF, live)
    tl.store(rows + choice, tl.where(live, row, -1), mine)
    tl.store(choices + row, tl.where(live, choice, -1), mine)
    tl.store(tokens + row, tl.where(live, choice // TOP_K, -1), mine)


@triton.jit(do_not_specialize=["count", "experts"])
def gemmexp_route_count(
    ids: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    span: tl.tensor,
    CHUNK: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """table[span, expert] becomes the span's choices of the expert."""
    follow(PDL)
    own, total = tl.program_id(0), tl.zeros((SLOTS,), tl.int32)
    for first in range(0, span, CHUNK):
        within = first + tl.arange(0, CHUNK)
        expert = _load_ids(ids, own * span + within, count, experts)
        total += tl.histogram(tl.minimum(expert, experts - 1), SLOTS, (expert < experts) & (within < span))
    tl.store(table + own * SLOTS + tl.arange(0, SLOTS), total)


@triton.jit(do_not_specialize=["count", "experts"])
def gemmexp_route_place(
    ids: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    span: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A choice's row follows those of lower experts, of earlier spans, and of earlier choices in its own span."""
    follow(PDL)
    STEP: tl.constexpr = max(8192 // SLOTS, 1)
    own, spans, slot, within = tl.program_id(0), tl.num_programs(0), tl.arange(0, SLOTS), tl.arange(0, CHUNK)
    total, before = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.int32)
    for first in range(0, spans, STEP):
        other = first + tl.arange(0, STEP)[:, None]
        each = tl.load(table + other * SLOTS + slot[None, :], other < spans, other=0)
        total += tl.sum(each, 0)
        before += tl.sum(tl.where(other < own, each, 0), 0)
    tl.store(counts + slot, total, (slot < experts) & (own == 0))
    next_row, live_rows = tl.cumsum(total, 0) - total + before, tl.sum(total)
    for first in range(own * span, (own + 1) * span, CHUNK):
        choice = first + within
        expert = _load_ids(ids, choice, count, experts)
        live, bounded = expert < experts, tl.minimum(expert, experts - 1)
        earlier = (expert[:, None] == expert[None, :]) & (within[:, None] < within[None, :])
        row = tl.gather(next_row, bounded, 0) + tl.sum(earlier.to(tl.int32), 0)
        next_row += tl.histogram(bounded, SLOTS, live)
        tl.store(rows + choice, tl.where(live, row, -1), choice < count)
        tl.store(choices + row, choice, live)
        tl.store(tokens + row, choice // TOP_K, live)
        dead = (choice >= live_rows) & (choice < count)
        tl.store(choices + choice, -1, dead)
        tl.store(tokens + choice, -1, dead)


def route(ids: torch.Tensor, experts: int) -> Routing:
    count, top_k, launch = ids.numel(), ids.shape[1], chained(ids.device)
    routing = empty_routing(ids, experts)
    if size := next((size for size in _FEW if count <= size), None):
        warps = 4 if size == _FEW[0] else 16
        gemmexp_route_few[(experts + 1,)](ids, *routing, count, experts, top_k, size, num_warps=warps, **launch)
        return routing
    span = triton.cdiv(count, _MOST_SPANS * _CHUNK) * _CHUNK
    table = ids.new_empty(triton.cdiv(count, span), slots(experts), dtype=torch.int32)
    sizes, grid = (count, experts, span), (len(table),)
    gemmexp_route_count[grid](ids, table, *sizes, 4 * _CHUNK, slots(experts), num_warps=8, **launch)
    gemmexp_route_place[grid](ids, table, *routing, *sizes, top_k, _CHUNK, slots(experts), num_warps=4, **launch)
    return routing

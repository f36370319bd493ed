"""Our sorted routing in the layouts that peers' grouped GEMMs read, each in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.locate import find_tile, slots
from gemmexp_kernels.moe.routing import Routing


class Tiles(NamedTuple):
    """All int32, with room for any routing. A tile holds choices of one expert."""

    choices: torch.Tensor
    """[tiles x rows]: indices into the flattened [tokens, top_k]. Its length pads an expert's last tile."""
    experts: torch.Tensor
    """[tiles]"""
    used_rows: torch.Tensor
    """[1]: the rows of the tiles in use, which come first."""


@triton.jit(do_not_specialize=["experts"])
def gemmexp_routing_offsets(
    counts: tl.tensor, offsets: tl.tensor, experts: tl.tensor, SLOTS: tl.constexpr, PDL: tl.constexpr
) -> None:
    follow(PDL)
    slot = tl.arange(0, SLOTS)
    sizes = tl.load(counts + slot, slot < experts, other=0)
    tl.store(offsets + slot, tl.cumsum(sizes, 0) - sizes, slot <= experts)


@triton.jit(do_not_specialize=["experts", "count"])
def gemmexp_pad_routing(
    counts: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    tile, slot, within = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, TILE)
    if tile == 0:
        sizes = tl.load(counts + slot, slot < experts, other=0)
        room = tl.cdiv(sizes, TILE) * TILE
        tl.store(ends + slot, tl.cumsum(room, 0) - room + sizes, slot < experts)
    _, first, left = find_tile(tile, counts, experts, count, TILE, SLOTS)
    real = within < left
    choice = tl.load(choices + first + within, real, other=-1)
    tl.store(padded + tile * TILE + within, choice)
    tl.store(rows + choice, tile * TILE + within, real)


@triton.jit(do_not_specialize=["experts", "count"])
def gemmexp_index_routing(
    counts: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    tile_experts: tl.tensor,
    used_rows: tl.tensor,
    experts: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    tile, slot, within = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, SIZE)
    if tile == 0:
        tl.store(used_rows, tl.sum(tl.cdiv(tl.load(counts + slot, slot < experts, other=0), TILE)) * TILE)
    expert, first, left = find_tile(tile, counts, experts, count, TILE, SLOTS)
    real = within < tl.minimum(left, TILE)
    choice = tl.load(choices + first + within, real, other=count)
    tl.store(tile_experts + tile, expert)
    tl.store(padded + tile * TILE + within, choice, within < TILE)
    tl.store(rows + choice, choice, real)


def packed(routing: Routing) -> tuple[Routing, torch.Tensor]:
    """The routing as it is, and [experts + 1]: where each expert's rows begin, and where the last one's end."""
    experts = len(routing.counts)
    offsets = routing.counts.new_empty(experts + 1)
    gemmexp_routing_offsets[(1,)](routing.counts, offsets, experts, slots(experts + 1), **chained(offsets.device))
    return routing, offsets


def aligned(routing: Routing, tile_rows: int) -> tuple[Routing, torch.Tensor]:
    """With each expert's first row at a multiple of `tile_rows`, a power of two; and [experts]: where their rows end.

    `routing.rows` changes in place. The new `tokens` only tells real rows from padding, which is -1.
    """
    experts, count, most = len(routing.counts), len(routing.choices), _most_tiles(routing, tile_rows)
    padded, ends = routing.rows.new_empty(most * tile_rows), torch.empty_like(routing.counts)
    gemmexp_pad_routing[(most,)](
        *(routing.counts, routing.choices, routing.rows, padded, ends, experts, count, tile_rows, slots(experts)),
        **chained(ends.device),
    )
    return routing._replace(tokens=padded, choices=padded), ends


def indexed(routing: Routing, tile_rows: int) -> Tiles:
    """In `routing.rows`, the row of each choice that is not dropped becomes that choice's own index."""
    experts, count, most = len(routing.counts), len(routing.choices), _most_tiles(routing, tile_rows)
    tiles = Tiles(*(routing.rows.new_empty(size) for size in (most * tile_rows, most, 1)))
    gemmexp_index_routing[(most,)](
        *(routing.counts, routing.choices, routing.rows, *tiles, experts, count),
        *(tile_rows, triton.next_power_of_2(tile_rows), slots(experts)),
        **chained(routing.rows.device),
    )
    return tiles


def _most_tiles(routing: Routing, tile_rows: int) -> int:
    count = len(routing.choices)
    return (count + min(count, len(routing.counts)) * (tile_rows - 1)) // tile_rows

"""Triton kernels that move rows between the tokens' order and the experts'. All tensors are contiguous."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_tile, slots
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.moe.tiles import block_multipliers, pointers, rounding, store_columnwise
from gemmexp_kernels.quantized import Quantized

_GATHER_BLOCKS, _COMBINE_COLUMNS, _COLUMNWISE_COLUMNS = 16, 1024, 64


@triton.jit(do_not_specialize=["scales_stride"])
def gemmexp_gather_tokens(
    x: tl.tensor,
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    columns: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Reads and quantizes a token once, and writes it to each of its sorted rows."""
    follow(PDL)
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + token * columns + column, column < columns, other=0.0).to(tl.float32)
    # Loaded before any store, so that they wait for memory together.
    own = ()  # type: tuple[tl.tensor, ...]
    for choice in tl.static_range(TOP_K):
        own += (tl.load(rows + token * TOP_K + choice).to(tl.int64),)
    if scales is not None:
        multiplier = block_multipliers(values, 1, LARGEST, CEILING, POW2)
        values, scale = values * multiplier[:, None], tl.div_rn(1.0, multiplier)
        scales += block.to(tl.int64) * scales_stride
    tile = values.to(codes.dtype.element_ty)
    for choice in tl.static_range(TOP_K):
        row = own[choice]
        tl.store(codes + row * columns + column, tile, (column < columns) & (row >= 0))
        if scales is not None:
            tl.store(scales + row, scale, (block * 128 < columns) & (row >= 0))


@triton.jit(do_not_specialize=["experts", "height"])
def gemmexp_gather_columnwise(
    x: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // tl.cdiv(columns, WIDTH), tl.program_id(0) % tl.cdiv(columns, WIDTH)
    _, first, left = find_tile(down, counts, experts, height, 128, SLOTS)
    if left <= 0:
        return
    within, column = tl.arange(0, 128), across * WIDTH + tl.arange(0, WIDTH)
    token = tl.load(tokens + first + within, within < left, other=0).to(tl.int64)
    inside = (within < left)[:, None] & (column < columns)[None, :]
    values = tl.load(x + token[:, None] * columns + column[None, :], inside, other=0.0)
    codes += down.to(tl.int64) * columns * 128
    scales += down.to(tl.int64) * scales_stride
    store_columnwise(values, codes, scales, column, column < columns, LARGEST, CEILING, POW2)


@triton.jit
def gemmexp_combine(
    sorted_rows: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    columns: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums a token's rows in fp32, in the order of its choices."""
    follow(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        values = tl.load(sorted_rows + row * columns + column, (column < columns) & (row >= 0), other=0.0)
        values = values.to(tl.float32)
        if weights is not None:
            values *= tl.where(row >= 0, tl.load(weights + token * TOP_K + choice).to(tl.float32), 0.0)
        total += values
    tl.store(y + token * columns + column, total.to(y.dtype.element_ty), column < columns)


def gather(x: torch.Tensor, routing: Routing, to: torch.Tensor | Quantized) -> None:
    """`to` may be in blocks of 1 x 128, as `allocate` makes it."""
    (tokens, columns), top_k = x.shape, routing.rows.shape[1]
    gemmexp_gather_tokens[(tokens, triton.cdiv(columns, _GATHER_BLOCKS * BLOCK))](
        x, routing.rows, *pointers(to), columns, *rounding(to, x.dtype), top_k, _GATHER_BLOCKS, **chained(x.device)
    )


def gather_columnwise(x: torch.Tensor, routing: Routing, to: Quantized) -> None:
    """The columnwise copy of the gathered rows, which themselves are never written."""
    experts, columns = len(routing.counts), x.shape[1]
    gemmexp_gather_columnwise[(len(to.codes) * triton.cdiv(columns, _COLUMNWISE_COLUMNS),)](
        *(x, routing.tokens, routing.counts, *pointers(to), experts, len(routing.tokens), columns),
        *(*rounding(to, x.dtype), _COLUMNWISE_COLUMNS, slots(experts)),
    )


def combine(sorted_rows: torch.Tensor, routing: Routing, weights: torch.Tensor | None) -> torch.Tensor:
    (tokens, top_k), columns = routing.rows.shape, sorted_rows.shape[1]
    y = sorted_rows.new_empty(tokens, columns)
    gemmexp_combine[(tokens, triton.cdiv(columns, _COMBINE_COLUMNS))](
        sorted_rows, routing.rows, weights, y, columns, top_k, _COMBINE_COLUMNS, **chained(y.device)
    )
    return y

"""The activation and its gradient in Triton, each with the quantization of what it writes.

Results are rounded to the pre-activation's type before they are quantized, so that fusing changes no code.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.locate import find_tile, slots
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.moe.tiles import pointers, rounding, store_columnwise, store_rowwise
from gemmexp_kernels.quantized import Quantized

_ROWS, _STRIP = 16, 32


@triton.jit
def _pairs(row: tl.tensor, real_row: tl.tensor, left: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a tile of an interleaved pre-activation."""
    column = 2 * left + tl.arange(0, 2 * WIDTH)[None, :]
    return row[:, None] * (2 * width) + column, real_row[:, None] & (column < 2 * width)


@triton.jit
def _activated(
    pre: tl.tensor,
    row: tl.tensor,
    real_row: tl.tensor,
    left: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tuple:
    """WIDTH columns from `left` on: the activation, and its derivatives by gate and by up. Outside, `a` is 0."""
    column = left + tl.arange(0, WIDTH)[None, :]
    at, inside = pre + row[:, None] * (HALVES * width) + column, real_row[:, None] & (column < width)
    if HALVES == 1:
        up = tl.load(at, inside, other=0.0).to(tl.float32)
        up = tl.where(up < 0, 0.0, up)
        a, by_gate, by_up = up * up, 2 * up, 2 * up
    else:
        if INTERLEAVED:
            offsets, mask = _pairs(row, real_row, left, width, WIDTH)
            gate, up = tl.split(tl.load(pre + offsets, mask, other=0.0).reshape(row.shape[0], WIDTH, 2))
        else:
            gate, up = tl.load(at, inside, other=0.0), tl.load(at + width, inside, other=0.0)
        gate, up = gate.to(tl.float32), up.to(tl.float32)
        if LIMIT is not None:
            gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
            gate, up = tl.where(gate_clamped, LIMIT, gate), tl.where(up_clamped, tl.where(up < 0, -LIMIT, LIMIT), up)
        if OFFSET != 0:
            up += OFFSET
        argument, slope = SLOPE * gate, SLOPE
        if CUBIC != 0:
            argument, slope = argument * (1 + CUBIC * gate * gate), SLOPE * (1 + 3 * CUBIC * gate * gate)
        sigmoid = 1 / (1 + tl.exp(-argument))
        by_up = gate * sigmoid
        a, by_gate = by_up * up, up * sigmoid * (1 + gate * (1 - sigmoid) * slope)
        if LIMIT is not None:
            by_gate, by_up = tl.where(gate_clamped, 0.0, by_gate), tl.where(up_clamped, 0.0, by_up)
    return a, by_gate, by_up


@triton.jit(do_not_specialize=["scales_stride", "height"])
def gemmexp_activation(
    pre: tl.tensor,
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    first, across = tl.program_id(0) // tl.cdiv(width, 128) * ROWS, tl.program_id(0) % tl.cdiv(width, 128)
    if tl.load(tokens + first) < 0:
        return
    row, left = first.to(tl.int64) + tl.arange(0, ROWS), across * 128
    column, real_row = left + tl.arange(0, 128), row < height
    a, _, _ = _activated(pre, row, real_row, left, width, 128, HALVES, INTERLEAVED, SLOPE, CUBIC, LIMIT, OFFSET)
    a = a.to(pre.dtype.element_ty)
    if scales is None:
        tl.store(codes + row[:, None] * width + column[None, :], a, real_row[:, None] & (column < width)[None, :])
    else:
        scales += across.to(tl.int64) * scales_stride
        store_rowwise(a, codes + left, scales, row, width, real_row, column < width, LARGEST, CEILING, POW2)


@triton.jit
def _load_gradient(
    da: tl.tensor,
    weights: tl.tensor,
    choice: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """A tile of `da`, and the router's weight for each of its rows. Zeros where `choice` is negative."""
    inside = (choice >= 0)[:, None] & (column < width)[None, :]
    tile = tl.load(da + row[:, None] * width + column[None, :], inside, other=0.0)
    return tile.to(tl.float32), tl.load(weights + choice, choice >= 0, other=0.0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["scales_stride", "experts", "height", "count"])
def gemmexp_activation_gradient(
    pre: tl.tensor,
    da: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    dots: tl.tensor,  # [blocks across, count]
    dpre: tl.tensor,
    weighted: tl.tensor,
    codes: tl.tensor,  # of dpre
    scales: tl.tensor,
    scales_stride: tl.tensor,
    codes_t: tl.tensor,  # its columnwise copy
    scales_t: tl.tensor,
    scales_t_stride: tl.tensor,
    a_codes_t: tl.tensor,  # that of the weighted activations
    a_scales_t: tl.tensor,
    a_scales_t_stride: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr,
    CEILING: tl.constexpr,
    POW2: tl.constexpr,
    A_LARGEST: tl.constexpr,
    A_POW2: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    STRIP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A program takes one strip of rows and one of columns from a 128 x 128 tile, which its neighbours keep in L2.

    A whole tile of three inputs and three results would leave room for only one program on an SM.
    """
    tile, strip = tl.program_id(0) // (128 // STRIP), tl.program_id(0) % (128 // STRIP) * STRIP
    down, across = tile // tl.cdiv(width, 128), tile % tl.cdiv(width, 128)
    if counts is None:
        first, size = down * 128, tl.where(tl.load(choices + down * 128) < 0, 0, height - down * 128)
    else:
        _, first, size = find_tile(down, counts, experts, height, 128, SLOTS)
    if size <= 0:
        return
    dtype: tl.constexpr = pre.dtype.element_ty

    within, left = strip + tl.arange(0, STRIP), across * 128
    row, column = first.to(tl.int64) + within, left + tl.arange(0, 128)
    real_row, real_column = within < size, column < width
    choice = tl.load(choices + row, real_row, other=-1)
    a, by_gate, by_up = _activated(
        pre, row, real_row, left, width, 128, HALVES, INTERLEAVED, SLOPE, CUBIC, LIMIT, OFFSET
    )
    gradient, weight = _load_gradient(da, weights, choice, row, column, width)
    tl.store(dots + across.to(tl.int64) * count + choice, tl.sum(gradient * a, 1), choice >= 0)
    halves = (gradient * weight * by_gate).to(dtype), (gradient * weight * by_up).to(dtype)
    inside = real_row[:, None] & real_column[None, :]
    if weighted is not None:
        tl.store(weighted + row[:, None] * width + column[None, :], (a * weight).to(dtype), inside)
    if INTERLEAVED:
        offsets, mask = _pairs(row, real_row, left, width, 128)
        tl.store(dpre + offsets, tl.interleave(halves[0], halves[1]), mask)
    else:
        for half in tl.static_range(HALVES):
            if dpre is not None:
                tl.store(dpre + row[:, None] * (HALVES * width) + half * width + column[None, :], halves[half], inside)
            if codes is not None:
                to = codes + half * width + left
                to_scales = scales + (half * (width // 128) + across).to(tl.int64) * scales_stride
                store_rowwise(
                    halves[half], to, to_scales, row, HALVES * width, real_row, real_column, LARGEST, CEILING, POW2
                )

    if counts is not None:
        within_t, left_t, block = tl.arange(0, 128), left + strip, down.to(tl.int64)
        row_t, column_t = first.to(tl.int64) + within_t, left_t + tl.arange(0, STRIP)
        choice_t, real_t = tl.load(choices + row_t, within_t < size, other=-1), column_t < width
        a_t, by_gate_t, by_up_t = _activated(
            pre, row_t, within_t < size, left_t, width, STRIP, HALVES, INTERLEAVED, SLOPE, CUBIC, LIMIT, OFFSET
        )
        gradient_t, weight_t = _load_gradient(da, weights, choice_t, row_t, column_t, width)
        if a_codes_t is not None:
            a_codes_t += block * width * 128
            a_scales_t += block * a_scales_t_stride
            weighted_t = (a_t * weight_t).to(dtype)
            store_columnwise(weighted_t, a_codes_t, a_scales_t, column_t, real_t, A_LARGEST, CEILING, A_POW2)
        if codes_t is not None:
            codes_t += block * (HALVES * width) * 128
            scales_t += block * scales_t_stride
            halves_t = (gradient_t * weight_t * by_gate_t).to(dtype), (gradient_t * weight_t * by_up_t).to(dtype)
            for half in tl.static_range(HALVES):
                at = half * width + column_t
                store_columnwise(halves_t[half], codes_t, scales_t, at, real_t, LARGEST, CEILING, POW2)


def activate(pre: torch.Tensor, routing: Routing, activation: Activation, to: torch.Tensor | Quantized) -> None:
    """`to` may be in blocks of 1 x 128, as `allocate` makes it."""
    height, width = to.shape
    gemmexp_activation[(triton.cdiv(height, _ROWS) * triton.cdiv(width, BLOCK),)](
        *(pre, routing.tokens, *pointers(to), height, width, *rounding(to, pre.dtype), *_constants(activation), _ROWS),
        **chained(pre.device),
    )


def activation_gradient(
    pre: torch.Tensor,
    da: torch.Tensor,
    weights: torch.Tensor,
    routing: Routing,
    activation: Activation,
    dpre: torch.Tensor | None,
    weighted: torch.Tensor | None,
    rowwise: Quantized | None = None,
    columnwise: Quantized | None = None,
    weighted_columnwise: Quantized | None = None,
) -> torch.Tensor:
    """As the twin, and may also fill copies in blocks of 1 x 128, if no block holds both gate and up columns."""
    (height, width), experts, by_block = da.shape, len(routing.counts), columnwise or weighted_columnwise
    down, across = len(by_block.codes) if by_block else triton.cdiv(height, BLOCK), triton.cdiv(width, BLOCK)
    dots = da.new_zeros(across, *weights.shape, dtype=torch.float32)
    largest, _, pow2 = rounding(rowwise or columnwise, pre.dtype)
    a_largest, _, a_pow2 = rounding(weighted_columnwise, pre.dtype)
    gemmexp_activation_gradient[(down * across * (BLOCK // _STRIP),)](
        *(pre, da, weights, routing.choices, routing.counts if by_block else None, dots, dpre, weighted),
        *(*pointers(rowwise), *pointers(columnwise), *pointers(weighted_columnwise)),
        *(experts, height, weights.numel(), width, largest, torch.finfo(pre.dtype).max, pow2, a_largest, a_pow2),
        *(*_constants(activation), _STRIP, slots(experts)),
        num_warps=8,
    )
    return dots.sum(0)


def _constants(activation: Activation) -> tuple[Any, ...]:
    return activation.halves, activation.interleaved, *activation.sigmoid, activation.limit, activation.offset

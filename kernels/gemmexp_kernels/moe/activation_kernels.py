"""The activation, with its quantization, and its gradient in Triton.

Results are rounded to the pre-activation's type before they are quantized, so that fusing changes no code.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from gemmexp_kernels.backends.triton.chaining import chained, follow
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.moe.tiles import pointers, rounding, store_rowwise
from gemmexp_kernels.quantized import Quantized

_ROWS = 16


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


@triton.jit(do_not_specialize=["height", "count"])
def gemmexp_activation_gradient(
    pre: tl.tensor,
    da: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    dots: tl.tensor,  # [blocks across, count]
    dpre: tl.tensor,
    weighted: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first, across = tl.program_id(0) // tl.cdiv(width, 128) * ROWS, tl.program_id(0) % tl.cdiv(width, 128)
    if tl.load(choices + first) < 0:
        return
    dtype: tl.constexpr = pre.dtype.element_ty
    row, left = first.to(tl.int64) + tl.arange(0, ROWS), across * 128
    choice, column = tl.load(choices + row, row < height, other=-1), left + tl.arange(0, 128)[None, :]
    live = choice >= 0
    inside = live[:, None] & (column < width)
    a, by_gate, by_up = _activated(pre, row, live, left, width, 128, HALVES, INTERLEAVED, SLOPE, CUBIC, LIMIT, OFFSET)
    gradient = tl.load(da + row[:, None] * width + column, inside, other=0.0).to(tl.float32)
    weight = tl.load(weights + choice, live, other=0.0).to(tl.float32)[:, None]
    tl.store(dots + across.to(tl.int64) * count + choice, tl.sum(gradient * a, 1), live)
    halves = (gradient * weight * by_gate).to(dtype), (gradient * weight * by_up).to(dtype)
    if weighted is not None:
        tl.store(weighted + row[:, None] * width + column, (a * weight).to(dtype), inside)
    if INTERLEAVED:
        offsets, mask = _pairs(row, live, left, width, 128)
        tl.store(dpre + offsets, tl.interleave(halves[0], halves[1]), mask)
    else:
        for half in tl.static_range(HALVES):
            tl.store(dpre + row[:, None] * (HALVES * width) + half * width + column, halves[half], inside)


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
    dpre: torch.Tensor,
    weighted: torch.Tensor | None,
) -> torch.Tensor:
    height, width = da.shape
    dots = da.new_zeros(triton.cdiv(width, BLOCK), *weights.shape, dtype=torch.float32)
    gemmexp_activation_gradient[(triton.cdiv(height, _ROWS) * len(dots),)](
        *(pre, da, weights, routing.choices, dots, dpre, weighted, height, weights.numel(), width),
        *(*_constants(activation), _ROWS),
    )
    return dots.sum(0)


def _constants(activation: Activation) -> tuple[Any, ...]:
    return activation.halves, activation.interleaved, *activation.sigmoid, activation.limit, activation.offset

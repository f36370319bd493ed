"""The quantizers with one scale for each tensor, in Triton. One kernel casts, transposes and finds the amax."""

import torch
import triton
import triton.language as tl

from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import Quantized, batch_strides
from gemmexp_kernels.quantizers.arithmetic import larger, load_tile, multiplier_for, span, store_tile, unshared
from gemmexp_kernels.quantizers.reference import FP32_MAX, Ring

_FLAT_TILE, _SQUARE_TILE = (1, 4096), (64, 128)
_FLAT_RING_TILE = (1, 8192)
"""Fewer programs leave the last one fewer to wait for."""
_MOST_PROGRAMS = 1024


@triton.jit
def _read_ring(
    history: tl.tensor, position: tl.tensor, length: tl.tensor, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest of the entries that stay, and the index of the one that goes."""
    index, older = tl.load(position), tl.zeros((RUN,), tl.float32)
    for first in range(0, length, RUN):
        entry = first + tl.arange(0, RUN)
        older = larger(older, tl.where(entry == index, 0.0, tl.load(history + entry, entry < length, other=0.0)))
    return tl.reduce(older, 0, larger), index


@triton.jit
def _update_ring(
    amax_bits: tl.tensor,
    multiplier: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    mailboxes: tl.tensor,
    length: tl.tensor,
    TARGET: tl.constexpr,
    CEILING: tl.constexpr,
    MAILBOXES: tl.constexpr,
) -> None:
    """Each program posts its amax, inverted so that it is never zero, and the last one waits for them all.

    A count of finished programs would cost that one two more trips to L2. It holds up no other by waiting.
    """
    MISSING: tl.constexpr = 0x7FFFFFFF
    last = tl.num_programs(0) - 1
    if tl.program_id(0) < last:
        tl.atomic_xchg(mailboxes + tl.program_id(0), tl.minimum(amax_bits, MISSING - 1) ^ MISSING, sem="relaxed")
    else:
        older, index = _read_ring(history, position, length, MAILBOXES)
        sender, following = tl.arange(0, MAILBOXES), (index + 1) % length
        found = tl.full((), MISSING, tl.int32)
        # The update is inside the loop, masked, so that its code has been fetched by the time that it is due.
        while found == MISSING:
            found = tl.max(tl.where(sender < last, tl.load(mailboxes + sender, volatile=True) ^ MISSING, 0))
            done, amax = found != MISSING, found.to(tl.float32, bitcast=True)
            counts, peak = done & (found != 0), tl.where(done, larger(amax, older), 1.0)
            tl.store(mailboxes + sender, 0, done)
            tl.store(history + index, amax, counts)
            tl.store(position, following, counts)
            tl.store(multiplier, tl.minimum(tl.div_rn(TARGET, peak), CEILING), counts & (peak < float("inf")))


@triton.jit
def gemmexp_quantize_tensor(
    x: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    codes_t: tl.tensor,
    scale_t: tl.tensor,
    multiplier: tl.tensor,
    amax: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    mailboxes: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    x_strides: tl.tuple,
    codes_strides: tl.tuple,
    codes_t_strides: tl.tuple,
    TARGET: tl.constexpr,
    CEILING: tl.constexpr,
    MAILBOXES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Casting without a multiplier reads `amax`. Otherwise the largest value goes to `amax`, or to the ring."""
    CASTS: tl.constexpr = codes is not None or codes_t is not None
    matrix, tiles_across = tl.program_id(1), tl.cdiv(columns, TILE_COLUMNS)
    if multiplier is not None:
        factor = tl.load(multiplier + matrix)
    elif CASTS:
        factor = multiplier_for(tl.load(amax + matrix), TARGET, CEILING, False)
    first, stride, tiles = tl.program_id(0), tl.num_programs(0), tl.cdiv(rows, TILE_ROWS) * tiles_across
    if history is not None:
        # The last program casts nothing, so that it has read the history by the time that the others have finished.
        stride -= 1
        first = tl.where(first == stride, tl.cast(tiles, tl.int32), first)
    peaks = tl.zeros((TILE_ROWS, TILE_COLUMNS // 16), tl.float32)
    for tile in range(first, tiles, stride):
        down, across = (0, tile) if TILE_ROWS == 1 else (tile // tiles_across, tile % tiles_across)
        values = load_tile(x, x_strides, span(down, TILE_ROWS), span(across, TILE_COLUMNS), rows, columns)
        if codes is not None:
            store_tile(codes, codes_strides, down, across, rows, columns, values * factor)
        if codes_t is not None:
            store_tile(codes_t, codes_t_strides, across, down, columns, rows, (values * unshared(factor, x)).T)
        peaks = larger(peaks, tl.reduce(tl.abs(values).reshape(TILE_ROWS, TILE_COLUMNS // 16, 16), 2, larger))
    if tl.program_id(0) == 0:
        if codes is not None:
            tl.store(scale + matrix, tl.div_rn(1.0, factor))
        if codes_t is not None:
            tl.store(scale_t + matrix, tl.div_rn(1.0, factor))
    # As integers, magnitudes keep their order, and NaN is the largest.
    peak = tl.max(peaks.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if history is not None:
        _update_ring(peak, multiplier, history, position, mailboxes, length, TARGET, CEILING, MAILBOXES)
    elif multiplier is not None or not CASTS:
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32), bitcast=True) + matrix, peak, sem="relaxed")


@triton.jit
def gemmexp_update_rings(
    amax: tl.tensor,
    multiplier: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    length: tl.tensor,
    TARGET: tl.constexpr,
    CEILING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    ring = tl.program_id(0).to(tl.int64)
    history += ring * length
    older, index = _read_ring(history, position + ring, length, RUN)
    # Every thread must have read the position before one of them advances it.
    tl.debug_barrier()
    newest = tl.load(amax + ring)
    counts, peak = newest != 0, larger(newest, older)
    tl.store(history + index, newest, counts)
    tl.store(position + ring, (index + 1) % length, counts)
    tl.store(multiplier + ring, tl.minimum(tl.div_rn(TARGET, peak), CEILING), counts & (peak < float("inf")))


def update_rings(to: Ring, multiplier: torch.Tensor, amax: torch.Tensor, format: Format) -> None:
    """One ring for each multiplier."""
    target, length = format.largest * 2.0**-to.margin, to.history.shape[-1]
    gemmexp_update_rings[(len(multiplier),)](amax, multiplier, to.history, to.position, length, target, FP32_MAX, 1024)


def largest_magnitudes(x: torch.Tensor) -> torch.Tensor:
    """One for each matrix."""
    amax = torch.zeros(x.shape[:-2], dtype=torch.float32, device=x.device)
    _launch(x if x.stride(-1) == 1 else x.mT, None, None, None, amax, None, 0.0, 0.0)
    return amax


def fill(x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None) -> None:
    target, ceiling = rowwise.format.largest, torch.finfo(x.dtype).max
    _launch(x, rowwise, transposed, None, largest_magnitudes(x), None, target, ceiling)


def fill_scaled(
    x: torch.Tensor, rowwise: Quantized, transposed: Quantized | None, multiplier: torch.Tensor, to: torch.Tensor | Ring
) -> None:
    if isinstance(to, Ring):
        _launch(x, rowwise, transposed, multiplier, None, to, rowwise.format.largest * 2.0**-to.margin, FP32_MAX)
    else:
        _launch(x, rowwise, transposed, multiplier, to, None, 0.0, 0.0)


def _launch(
    x: torch.Tensor,
    rowwise: Quantized | None,
    transposed: Quantized | None,
    multiplier: torch.Tensor | None,
    amax: torch.Tensor | None,
    ring: Ring | None,
    target: float,
    ceiling: float,
) -> None:
    (rows, columns), tile = x.shape[-2:], _SQUARE_TILE
    if transposed is None and x.is_contiguous() and (rowwise is None or rowwise.codes.is_contiguous()):
        rows, columns, tile = 1, rows * columns, _FLAT_TILE if ring is None else _FLAT_RING_TILE
    tiles, mailboxes = triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]), 0
    if ring is not None:
        mailboxes = len(ring.mailboxes)
    # Small flat tiles would make too many atomic updates of one number, so there a program takes several.
    most = mailboxes or (_MOST_PROGRAMS if tile == _FLAT_TILE else tiles)
    programs = triton.cdiv(tiles, triton.cdiv(tiles, most)) + (ring is not None)
    gemmexp_quantize_tensor[(programs, len(x) if x.ndim == 3 else 1)](
        x,
        *(tensor for to in (rowwise, transposed) for tensor in ((to.codes, to.scales) if to else (None, None))),
        *(multiplier, amax),
        *((ring.history, ring.position, ring.mailboxes, len(ring.history)) if ring else (None,) * 4),
        *(rows, columns, batch_strides(x)),
        *(batch_strides(to.codes) if to else None for to in (rowwise, transposed)),
        *(target, ceiling, mailboxes, *tile),
        num_warps=8 if tile == _SQUARE_TILE else 4,
    )

"""The quantizers in plain PyTorch. Each step is one correctly rounded fp32 operation, on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.quantized import DTYPES, Quantized, copy_into
from gemmexp_kernels.splits import Splits, row_ranges

FP32_MAX = torch.finfo(torch.float32).max
HADAMARD_SIGNS = 0xD7E8
"""Bit i is set where the i-th of each 16 values is negated, as in Transformer Engine."""

_EXPONENT_BITS = 0x7F800000
_NVFP4_RANGE = 6.0 * 448


class Ring(NamedTuple):
    """The state of delayed scaling, apart from the multiplier."""

    history: Tensor
    position: Tensor
    mailboxes: Tensor
    """Zeros between calls. Only the kernel uses them."""
    margin: int


class Rounding(NamedTuple):
    """How grouped rows are rounded, beyond what their format says."""

    hadamard: bool = False
    seed: Tensor | None = None
    """Group g takes seed + g."""
    multiplier: Tensor | None = None
    amax: Tensor | None = None
    """For FP8 with a given scale: each group's multiplier, and an amax for it to raise."""


def fill(x: Tensor, rowwise: Quantized, transposed: Quantized | None, seed: Tensor | None = None) -> None:
    """Quantizes x [..., rows, columns] into `rowwise`, and its transpose into `transposed`."""
    for source, to in ((x, rowwise), (x.mT, transposed)):
        if to is not None and x.ndim == 2:
            copy_into(quantize(source, to.format, _random(seed, 0, source)), to)
        elif to is not None:
            for i, matrix in enumerate(source):
                copy_into(quantize(matrix, to.format, _random(seed, i * len(matrix), matrix)), to[i])


def fill_grouped(
    x: Tensor, splits: Splits, rowwise: Quantized, columnwise: Quantized | None, rounding: Rounding
) -> None:
    """Quantizes each group's rows by themselves, and their transpose into the group's own blocks of `columnwise`."""
    format, first = rowwise.format, 0

    def rounded(matrix: Tensor, group: int, seed: Tensor | None) -> Quantized:
        if rounding.multiplier is None or rounding.amax is None:
            return quantize(matrix, format, _random(seed, 0, matrix))
        return _cast(matrix, format, rounding.multiplier[group], rounding.amax[group])

    for group, rows in enumerate(row_ranges(splits)):
        part, seed = x[rows], None if rounding.seed is None else rounding.seed + group
        if not len(part):
            continue
        copy_into(rounded(part, group, seed), rowwise[rows])
        if columnwise is not None:
            padded, count = F.pad(part, (0, 0, 0, -len(part) % BLOCK)).T, -(-len(part) // BLOCK)
            whole = rounded(hadamard(padded) if rounding.hadamard else padded, group, None if seed is None else ~seed)
            _store_in_blocks(whole, columnwise[first : first + count])
            first += count


def fill_scaled(
    x: Tensor, rowwise: Quantized, transposed: Quantized | None, multiplier: Tensor, to: Tensor | Ring
) -> None:
    """Casts each matrix with its `multiplier`. Its amax raises `to`, or enters the ring and renews the multiplier."""
    amax = torch.zeros_like(multiplier) if isinstance(to, Ring) else to
    cast = _cast(x, rowwise.format, multiplier, amax)
    copy_into(cast, rowwise)
    if transposed is not None:
        copy_into(Quantized(cast.codes.mT, cast.scales, cast.format), transposed)
    if isinstance(to, Ring):
        update_rings(to, multiplier, amax, cast.format)


def _cast(x: Tensor, format: Format, multiplier: Tensor, amax: Tensor) -> Quantized:
    multiplier = multiplier.reshape(*x.shape[:-2], 1, 1)
    amax.copy_(torch.maximum(amax, x.abs().amax((-2, -1)).float()))
    return Quantized(_fp8(x.float() * multiplier, format), _divide(1.0, multiplier), format)


def update_rings(to: Ring, multiplier: Tensor, amax: Tensor, format: Format) -> None:
    """One ring for each multiplier."""
    history = to.history.view(len(multiplier), -1)
    counts, slots = amax != 0, torch.arange(history.shape[1], device=amax.device)
    history.copy_(torch.where(counts.view(-1, 1) & (slots == to.position[:, None]), amax.view(-1, 1), history))
    to.position.copy_((to.position + counts) % history.shape[1])
    peak = history.amax(1)
    renewed = _divide(format.largest * 2.0**-to.margin, peak).clamp(max=FP32_MAX)
    multiplier.copy_(torch.where(counts & peak.isfinite(), renewed, multiplier))


def hadamard(x: Tensor) -> Tensor:
    """Rotates each run of 16 along a row. The rotation is orthogonal, so it cancels between two operands."""
    minus = HADAMARD_SIGNS >> torch.arange(16, device=x.device) & 1
    runs = x.float().reshape(-1, 16) * (0.25 - 0.5 * minus)
    for _ in range(4):
        first, second = runs[:, ::2], runs[:, 1::2]
        runs = torch.cat((first + second, first - second), 1)
    return runs.reshape(x.shape).to(x.dtype)


def quantize(x: Tensor, format: Format, random: Tensor | None = None) -> Quantized:
    (*batch, rows, columns), (height, width) = x.shape, format.block_shape(*x.shape[-2:])
    down, across = format.scales_shape(rows, columns)
    padded = F.pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(*batch, down, height, across, width)
    amax, zeros = blocks.abs().amax((-3, -1), keepdim=True), None
    if format.scheme == "group":
        values, scales, zeros = _affine(blocks, amax, format, x.dtype)
    else:
        multiplier, scales = _SCALE_RULES.get(format.scheme, _fp8_scales)(amax, format, x.dtype)
        values = blocks * multiplier
    values = values.reshape(padded.shape)[..., :rows, :columns]
    if format.element in ("int8", "int4"):
        codes = _integers(values, format)
    else:
        codes = _e2m1(values, random) if format.element == "e2m1" else _fp8(values, format)
    if format.bits == 4:
        codes = codes.view(torch.uint8)
        codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
    tensor_scale = _divide(amax.amax(), _NVFP4_RANGE) if format.scheme == "nvfp4" else None
    zeros = None if zeros is None else zeros.reshape(*batch, down, across)
    return Quantized(codes, scales.reshape(*batch, down, across), format, tensor_scale, zeros)


def _affine(blocks: Tensor, amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """Unrounded codes, scales and zero points. As in compressed-tensors, each step is rounded to the input's type."""

    def rounded(values: Tensor) -> Tensor:
        return values.to(dtype).float()

    zeros, stored = None, DTYPES[format.scale]
    if format.zero_point:
        high, low = (each.amax((-3, -1), keepdim=True).clamp(min=0) for each in (blocks, -blocks))
        scales = rounded(_divide(rounded(high + low), 2 * format.largest + 1))
        zeros = _integers(rounded(rounded(low / scales) - (format.largest + 1)), format)
    else:
        scales = rounded(_divide(amax, format.largest + 0.5))
    scales = scales.to(stored)
    scales = scales.masked_fill(scales == 0, torch.finfo(stored).eps)
    values = rounded(blocks / scales.float())
    return values if zeros is None else rounded(values + zeros), scales, zeros


def _integers(values: Tensor, format: Format) -> Tensor:
    return values.nan_to_num(0).clamp(-format.largest - 1, format.largest).round().to(torch.int8)


def _divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """With a Python number on either side, PyTorch multiplies by a reciprocal instead."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return torch.div(*(side if isinstance(side, Tensor) else torch.full_like(like, side) for side in (a, b)))


def _fp8_scales(amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    multiplier = _divide(format.largest, amax)
    multiplier = multiplier.masked_fill(multiplier.isinf(), torch.finfo(dtype).max)
    if format.scale == "pow2":
        multiplier = (multiplier.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    multiplier = torch.where((amax > 0) & amax.isfinite(), multiplier, 1.0)
    return multiplier, _divide(1.0, multiplier)


def _integer_scales(amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = _divide(amax, format.largest + 0.5).to(dtype).float().clamp(min=2.0**-23)
    return _divide(1.0, scales), scales


def _mx_scales(amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The exponent of amax / largest, rounded up so that nothing saturates."""
    bits = (amax * (1 / format.largest)).view(torch.int32) & 0x7FFFFFFF
    exponent = torch.where(bits <= 0x400000, 0, ((bits.clamp(max=_EXPONENT_BITS) + 0x7FFFFF) >> 23).clamp(max=254))
    multiplier = torch.where(exponent == 254, 0x400000, (254 - exponent) << 23).view(torch.float32)
    return multiplier, exponent.masked_fill(amax.isnan(), 255).to(torch.uint8)


def _mxfp4_scales(amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A quarter of the power of two below amax, or of the one above from 1.75 times that on."""
    bits = amax.view(torch.int32) & 0x7FFFFFFF
    exponent = torch.where(bits >= _EXPONENT_BITS, 255, ((bits + 0x200000 >> 23) - 2).clamp(min=0))
    return ((254 - exponent).clamp(min=1) << 23).view(torch.float32), exponent.to(torch.uint8)


def _nvfp4_scales(amax: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    overall = amax.amax()
    outer = _divide(_NVFP4_RANGE, overall).clamp(max=FP32_MAX)
    outer = torch.where((overall > 0) & (outer > 0), outer, 1.0)
    scales = (amax * (outer * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    return _divide(1.0, scales.float() * _divide(1.0, outer)).clamp(max=FP32_MAX), scales


_SCALE_RULES: dict[str, Callable[[Tensor, Format, torch.dtype], tuple[Tensor, Tensor]]] = {
    "integer": _integer_scales,
    "mx": _mx_scales,
    "mxfp4": _mxfp4_scales,
    "nvfp4": _nvfp4_scales,
}


def _fp8(values: Tensor, format: Format) -> Tensor:
    # PyTorch's cast does not saturate in every release.
    return values.clamp(-format.largest, format.largest).to(DTYPES[format.element])


def _e2m1(values: Tensor, random: Tensor | None) -> Tensor:
    """The nearest code, the even one at a tie; or with `random` in [0, 1), one of the two nearest."""
    size = values.abs()
    if random is None:
        passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5]
    else:
        size = size + random * torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        passed = [size >= point for point in (0.5, 1, 1.5, 2, 3, 4, 6)]
    return sum(passed, values.signbit().to(torch.uint8) * 8)


def _random(seed: Tensor | None, first_row: int, like: Tensor) -> Tensor | None:
    """Eight bits for each element, from a hash of the seed and the element's place."""
    if seed is None:
        return None
    rows, columns = (torch.arange(size, device=like.device) for size in like.shape)
    by_row = _mix(_mix(seed.view(()) & 0xFFFFFFFF) + first_row + rows & 0xFFFFFFFF)
    return (_mix(by_row[:, None] + columns // 4 & 0xFFFFFFFF) >> columns % 4 * 8 & 255) * (1 / 256)


def _mix(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return bits ^ bits >> 16


def _store_in_blocks(source: Quantized, to: Quantized) -> None:
    """Cuts a matrix into a batch of runs of its columns. A scale that spans the runs is repeated for each."""
    for name in ("codes", "scales", "tensor_scale"):
        if (tensor := getattr(to, name)) is not None:
            whole = getattr(source, name)
            tensor.copy_(whole.unflatten(1, (-1, tensor.shape[2])).transpose(0, 1) if whole.ndim else whole)

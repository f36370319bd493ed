"""The quantizers in plain PyTorch. Each step is one correctly rounded fp32 operation, on any device."""

import torch
import torch.nn.functional as F

from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import DTYPES, Quantized
from gemmexp_kernels.splits import Splits, row_ranges

_EXPONENT_BITS = 0x7F800000


def fill(x: torch.Tensor, rowwise: Quantized | None, transposed: Quantized | None) -> None:
    """Quantizes x [..., rows, columns] into `rowwise`, and its transpose into `transposed`."""
    if x.ndim > 2:
        for i, matrix in enumerate(x):
            fill(matrix, rowwise and rowwise[i], transposed and transposed[i])
        return
    for source, destination in ((x, rowwise), (x.T, transposed)):
        if destination is not None:
            _store(_quantize(source, destination.format), destination)


def fill_grouped(x: torch.Tensor, splits: Splits, rowwise: Quantized | None, columnwise: Quantized) -> None:
    """Like `fill`, but each group's transpose goes into its own blocks of `columnwise`."""
    fill(x, rowwise, None)
    width, first = columnwise.shape[-1], 0
    for rows in row_ranges(splits):
        padded = F.pad(x[rows], (0, 0, 0, -len(x[rows]) % width))
        blocks = padded.view(-1, width, x.shape[1]).mT
        _store(_quantize(blocks, columnwise.format), columnwise[first : first + len(blocks)])
        first += len(blocks)


def _store(source: Quantized, destination: Quantized) -> None:
    destination.codes.copy_(source.codes)
    if destination.scales is not None and source.scales is not None:
        destination.scales.copy_(source.scales)


def _quantize(x: torch.Tensor, format: Format) -> Quantized:
    assert format.block is not None
    (*batch, rows, columns), (height, width) = x.shape, format.block
    down, across = format.scales_shape(rows, columns)
    padded = F.pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(*batch, down, height, across, width)
    amax = blocks.abs().amax((-3, -1), keepdim=True)
    # Both sides of each division are tensors: with a Python number, PyTorch multiplies by a reciprocal instead.
    multiplier = torch.full_like(amax, format.largest) / amax
    multiplier = multiplier.masked_fill(multiplier.isinf(), torch.finfo(x.dtype).max)
    if format.scale == "pow2":
        multiplier = (multiplier.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    multiplier = torch.where((amax > 0) & amax.isfinite(), multiplier, 1.0)
    # PyTorch's cast does not saturate in every release.
    codes = (blocks * multiplier).clamp_(-format.largest, format.largest).to(DTYPES[format.element])
    scales = (torch.ones_like(amax) / multiplier).reshape(*batch, down, across)
    return Quantized(codes.reshape(padded.shape)[..., :rows, :columns], scales, format)

"""Folds int4 weights' group scales into e4m3, so that one scale for each row is left for the epilogue.

A group keeps its 4-bit codes, and gets a table of the e4m3 numbers nearest to 1, 2, ... 8 times its scale. A code
becomes a sign bit and an index into that table. No code is +8, so that one stands for zero.
"""

import torch
from torch import Tensor

from gemmexp_kernels.formats import BLOCK, FP8, NAMED, Format
from gemmexp_kernels.quantized import DTYPES

FORMAT = NAMED["e4m3/row/fp32"]
"""That of folded weights' values."""
_ENTRIES, _SIGN, _ZERO = 8, 8, 7


def why_not_folded(x: Format | None, w: Format) -> str | None:
    if w.element != "int4" or w.block != (1, BLOCK) or w.zero_point:
        return f"only int4 weights in groups of {BLOCK} without zero points can have their scales folded, not {w.name}"
    if x is not None and x.element not in FP8:
        return f"folded scales are for FP8 activations, not for {x.name}"
    return None


def fold(nibbles: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From two's complement codes and group scales: the new codes, each group's table as an int64, and row scales."""
    if not scales.is_meta and (scales < 0).any():
        raise ValueError("a group's scale is negative, and cannot be folded: prepack without fold_scales")
    largest = scales.float().amax(-1, keepdim=True)
    steps = (scales.float() / largest).nan_to_num(0) * (FORMAT.largest / _ENTRIES)
    tables = (steps[..., None] * torch.arange(1, _ENTRIES + 1, device=scales.device)).to(DTYPES["e4m3"])
    codes = torch.where(nibbles >= _SIGN, nibbles ^ 7, nibbles - 1 & 7)
    return codes, tables.contiguous().view(torch.int64)[..., 0], largest * (_ENTRIES / FORMAT.largest)


def unfold(codes: Tensor, tables: Tensor) -> Tensor:
    """The e4m3 numbers, as bytes."""
    entries = tables.flatten().view(torch.uint8).view(*tables.shape[:-1], tables.shape[-1] * _ENTRIES)
    group = torch.arange(codes.shape[-1], device=codes.device) // BLOCK
    magnitudes = entries.gather(-1, group * _ENTRIES + (codes & 7))
    return (magnitudes | (codes & _SIGN) << 4).masked_fill(codes == _ZERO, 0)

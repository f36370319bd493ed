"""The columnwise copy of grouped rows: the operand of a K-grouped GEMM, whose K is each group's rows.

FP8 tensor cores need K contiguous, so the copy is a batch [blocks, columns, 128] of transposed runs of
128 rows. Each group starts a new block and pads its last with zeros; blocks after the last group's hold nothing.
A scale for the whole group, or for each of its columns, is repeated in each of the group's blocks.
16-bit operands are read transposed at no cost, so there the copy is the matrix [rows, columns] itself.
"""

import torch

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.quantized import Quantized, allocate, row_scales
from gemmexp_kernels.splits import Splits


def allocate_grouped(x: torch.Tensor, format: Format, groups: int, columnwise: bool) -> list[Quantized]:
    """Room for the rowwise copy of x, and for the columnwise one if it is wanted."""
    (rows, columns), device = x.shape, x.device
    results = [allocate(x.shape, format, device, grouped=True)]
    if columnwise:
        results.append(allocate((split_rules.most_tiles(rows, groups, BLOCK), columns, BLOCK), format, device))
    return results


def split_columnwise(columnwise: Quantized, splits: Splits) -> list[Quantized]:
    """Each group's part of a columnwise copy as a plain matrix [columns, the group's rows].

    In NVFP4 the rows are padded to a multiple of 16, over which a Hadamard transform may have spread them.
    """
    ranges, format = split_rules.row_ranges(checked_splits(columnwise, splits)), columnwise.format
    if columnwise.scales is None:
        return [Quantized(columnwise.codes[rows].T, None, format) for rows in ranges]
    parts, first = [], 0
    for rows in ranges:
        size = rows.stop - rows.start
        own = columnwise[first : first + -(-size // BLOCK)]
        parts.append(_joined(own, size + (-size % 16 if format.scheme == "nvfp4" else 0)))
        first += len(own.codes)
    return parts


def _joined(blocks: Quantized, length: int) -> Quantized:
    def side_by_side(batch: torch.Tensor, width: int) -> torch.Tensor:
        return batch.transpose(0, 1).flatten(1)[:, :width]

    def any_one(batch: torch.Tensor) -> torch.Tensor:
        return batch[0] if len(batch) else batch.new_ones(batch.shape[1:])

    format, scales, whole = blocks.format, blocks.scales, blocks.tensor_scale
    assert scales is not None
    across = format.scales_shape(1, length)[1]
    scales = side_by_side(scales, across) if isinstance(format.block, tuple) else any_one(scales)
    codes = side_by_side(blocks.codes, length * format.bits // 8)
    return Quantized(codes, scales, format, None if whole is None else any_one(whole))


def group_scales(columnwise: Quantized, counts: torch.Tensor) -> torch.Tensor | None:
    """[groups, columns]: the scales that hold for all of a group's K. None if the format has none."""
    scales = row_scales(columnwise)
    if scales is None:
        return None
    # Each group's last block. One with no rows gets a neighbour's, which may hold anything.
    last = (split_rules.tiles_of(counts, BLOCK).cumsum(0) - 1).clamp(0, len(scales) - 1)
    distinct = scales[:, :1] if scales.stride(1) == 0 else scales
    return torch.where(counts[:, None] > 0, distinct[last], 0).expand(-1, scales.shape[1])


def checked_splits(columnwise: Quantized, splits: Splits) -> Splits:
    """Checks that `columnwise` is such a copy, and that it can be one of rows divided by `splits`."""
    shape = list(columnwise.shape)
    if columnwise.format.bits == 16:
        if len(shape) != 2:
            raise ValueError(f"a 16-bit columnwise copy is a matrix [rows, columns], not {shape}")
        return split_rules.checked(splits, None, shape[0])
    if len(shape) != 3 or shape[2] != BLOCK:
        raise ValueError(f"expected a columnwise copy [blocks, columns, {BLOCK}] from quantize_grouped, not {shape}")
    counts = split_rules.checked(splits, None, None)
    if isinstance(counts, list) and split_rules.most_tiles(sum(counts), len(counts), BLOCK) != shape[0]:
        raise ValueError(f"this columnwise copy was not made with {len(counts)} splits that sum to {sum(counts)}")
    return counts

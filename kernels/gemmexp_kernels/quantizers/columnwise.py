"""The columnwise copy of grouped rows: the operand of a product that sums over each group's rows.

FP8 tensor cores need the summed axis contiguous, so the copy is a batch [blocks, columns, 128] of transposed runs of
128 rows. Each group starts a new block and pads its last with zeros; blocks after the last group's hold nothing.
16-bit operands are read transposed at no cost, so there the copy is the matrix [rows, columns] itself.
"""

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


def split_columnwise(columnwise: Quantized, splits: Splits) -> list[Quantized]:
    """Each group's part of a columnwise copy as a plain matrix [columns, the group's rows]."""
    ranges = split_rules.row_ranges(checked_splits(columnwise, splits, None))
    if columnwise.scales is None:
        return [Quantized(columnwise.codes[rows].T, None, columnwise.format) for rows in ranges]
    parts, first = [], 0
    for rows in ranges:
        size = rows.stop - rows.start
        blocks = slice(first, first + -(-size // BLOCK))
        codes, scales = (each[blocks].transpose(0, 1).flatten(1) for each in (columnwise.codes, columnwise.scales))
        parts.append(Quantized(codes[:, :size], scales, columnwise.format))
        first = blocks.stop
    return parts


def checked_splits(columnwise: Quantized, splits: Splits, groups: int | None) -> Splits:
    """Checks that `columnwise` is such a copy, and that it can be one of rows divided by `splits`."""
    shape = list(columnwise.shape)
    if columnwise.format.bits == 16:
        if len(shape) != 2:
            raise ValueError(f"a 16-bit columnwise copy is a matrix [rows, columns], not {shape}")
        return split_rules.checked(splits, groups, shape[0])
    if len(shape) != 3 or shape[2] != BLOCK:
        raise ValueError(f"expected a columnwise copy [blocks, columns, {BLOCK}] from quantize_grouped, not {shape}")
    counts = split_rules.checked(splits, groups, None)
    if isinstance(counts, list) and split_rules.most_tiles(sum(counts), len(counts), BLOCK) != shape[0]:
        raise ValueError(f"this columnwise copy was not made with {len(counts)} splits that sum to {sum(counts)}")
    return counts

"""The fp32 weights [N, K] that GPTQ, AWQ and compressed-tensors pack into int32s, lowest bits first."""

import torch
from torch import Tensor

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in an int32 AWQ keeps each of eight neighbouring channels."""


def from_gptq(codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None, zeros_are_exact: bool) -> Tensor:
    """`codes` [K, N] are packed along K, and `zeros` [groups, N] along N. GPTQ's first format stores a zero less 1."""
    bits = 32 * zeros.shape[1] // scales.shape[1]
    zeros = (_unpacked(zeros, bits) + (not zeros_are_exact)) % 2**bits
    return _scaled(_unpacked(codes.T, bits), zeros.T, scales.T, groups)


def from_awq(codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    """`codes` [K, N] and `zeros` [groups, N] are both packed along N."""
    codes, zeros = (_unpacked(each, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for each in (codes, zeros))
    return _scaled(codes, zeros, scales.T, None)


def from_compressed_tensors(
    codes: Tensor, shape: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
) -> Tensor:
    """`codes` [N, K] are packed along K, and `zeros` [N, groups] along N. Both are offset by half their range."""
    n, k = shape.tolist()
    bits = 32 * codes.shape[1] // k
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if zeros is None else _unpacked(zeros.T, bits).T[:n]
    return _scaled(_unpacked(codes, bits)[:, :k], zeros, scales, groups)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    if bits not in (4, 8):
        raise ValueError(f"its codes have {bits} bits")
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & 2**bits - 1).flatten(-2)


def _scaled(codes: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None) -> Tensor:
    """`groups` has each column's, where they were reordered."""
    k, count = codes.shape[1], scales.shape[1]
    if groups is None or groups.min() < 0:
        groups = torch.arange(k) // block_size(k, count)
    return (codes - zeros[:, groups.long()]) * scales.float()[:, groups.long()]


def block_size(size: int, count: int) -> int:
    """Of `count` blocks along an axis, the last of which may be short."""
    for block in (128, 64, 32, 16, size // count):
        if block and -(-size // block) == count:
            return block
    raise ValueError(f"{count} scales do not fit {size} values")

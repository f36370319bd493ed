"""Integers as GPTQ and AWQ checkpoints hold them: in offset binary, packed into int32 words from the lowest bits up."""

import torch

from gemmexp_kernels import Quantized

_SIGN_BITS = {"int8": 0x80, "int4": 0x88}


def offset_binary_words(w: Quantized) -> torch.Tensor:
    """The codes, packed along K. Those of a float format keep their bits."""
    return (w.codes.contiguous().view(torch.uint8) ^ _SIGN_BITS.get(w.format.element, 0)).view(torch.int32)


def packed_words(signed: torch.Tensor, bits: int) -> torch.Tensor:
    """Integers of 4 or 8 bits, one to an element, packed along the last dimension."""
    unsigned = (signed.int() + 2 ** (bits - 1)).to(torch.uint8).contiguous()
    return (unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4).view(torch.int32)

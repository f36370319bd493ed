"""A tensor in a Format."""

from dataclasses import dataclass

import torch

from gemmexp_kernels.formats import Float, Format

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
FLOAT_NAMES: dict[torch.dtype, Float] = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
"""The types that can be quantized, and that a product can have."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """`codes` [..., rows, columns] and their `scales` [..., row blocks, column blocks], which may have any strides.

    The 16-bit formats have no scales.
    """

    codes: torch.Tensor
    scales: torch.Tensor | None
    format: Format

    def __post_init__(self) -> None:
        codes, scales, element = self.codes, self.scales, self.format.element
        if codes.dtype != DTYPES[element] or codes.ndim < 2:
            raise ValueError(f"{element} codes must be matrices of {DTYPES[element]}, not {describe(codes)}")
        if self.format.bits == 16:
            if scales is not None:
                raise ValueError(f"{element} has no scales")
            return
        shape = (*codes.shape[:-2], *self.format.scales_shape(*codes.shape[-2:]))
        if scales is None or (scales.shape, scales.dtype, scales.device) != (shape, torch.float32, codes.device):
            wanted = f"torch.float32 {list(shape)} on {codes.device}"
            raise ValueError(f"the scales of {describe(codes)} must be {wanted}, not {describe(scales)}")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, index: int | slice) -> "Quantized":
        """A view of part of a batch, or of some rows of a matrix whose blocks are one row high."""
        if self.codes.ndim == 2 and self.format.block is not None and self.format.block[0] > 1:
            raise ValueError(f"rows that share their scales in blocks of {self.format.block} cannot be sliced")
        return Quantized(self.codes[index], None if self.scales is None else self.scales[index], self.format)

    def dequantize(self) -> torch.Tensor:
        """The values, in fp32."""
        values = self.codes.float()
        if self.scales is None or self.format.block is None:
            return values
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.format.block[0], -2)[..., :rows, :]
        return values.mul_(scales.repeat_interleave(self.format.block[1], -1)[..., :columns])


def describe(value: object) -> str:
    """An argument, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"

"""A tensor in a Format."""

from dataclasses import dataclass

import torch

from gemmexp_kernels.formats import BLOCK, ROW_SCALED, Float, Format

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.uint8,
    "int8": torch.int8,
    "int4": torch.uint8,
    "pow2": torch.float32,
    "e8m0": torch.uint8,
}
"""How each element, and each kind of scale, is stored."""

FLOAT_NAMES: dict[torch.dtype, Float] = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
"""The types that can be quantized, and that a GEMM can store."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix or a batch of them: each value is (its code - its zero point) x its block's scale x `tensor_scale`.

    `codes` is [..., rows, columns]; 4-bit codes go two to a byte, the first in the low nibble.
    `scales` is [..., row blocks, column blocks] with any strides, or None for the 16-bit formats.
    `tensor_scale` is [...] in fp32, for NVFP4 only.
    `zeros` is like `scales`, in int8, for a format with zero points.
    Where the rows come from several groups, what would be one scale for the tensor is repeated for each row:
    `scales` is then [rows, 1], or `tensor_scale` [rows].
    """

    codes: torch.Tensor
    scales: torch.Tensor | None
    format: Format
    tensor_scale: torch.Tensor | None = None
    zeros: torch.Tensor | None = None

    def __post_init__(self) -> None:
        codes, format = self.codes, self.format
        if codes.dtype != DTYPES[format.element] or codes.ndim < 2:
            raise ValueError(
                f"{format.element} codes must be matrices of {DTYPES[format.element]}, not {describe(codes)}"
            )
        *batch, rows, columns = self.shape
        scales, whole = [*batch, *format.scales_shape(rows, columns)], batch
        if self._is_grouped:
            scales, whole = ([rows, 1], whole) if format.block == "tensor" else (scales, [rows])
        self._expect("scales", format.bits < 16, DTYPES[format.scale], scales)
        self._expect("tensor_scale", format.scheme == "nvfp4", torch.float32, whole)
        self._expect("zeros", format.zero_point, torch.int8, scales)

    @property
    def _is_grouped(self) -> bool:
        if self.codes.ndim != 2:
            return False
        if self.format.block == "tensor":
            return self.scales is not None and self.scales.shape != (1, 1)
        return self.tensor_scale is not None and self.tensor_scale.ndim == 1

    def _expect(self, name: str, needed: bool, dtype: torch.dtype, shape: list[int]) -> None:
        tensor, device = getattr(self, name), self.codes.device
        if not needed:
            if tensor is not None:
                raise ValueError(f"{self.format.name} has no {name}")
        elif tensor is None or tensor.dtype != dtype or list(tensor.shape) != shape or tensor.device != device:
            wanted = f"{dtype} {shape} on {device}"
            raise ValueError(f"the {name} of {describe(self.codes)} must be {wanted}, not {describe(tensor)}")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        shape = self.codes.shape
        return (*shape[:-1], shape[-1] * 2) if self.format.bits == 4 else tuple(shape)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, index: int | slice | None) -> "Quantized":
        """A view of part of a batch, or of some rows of a matrix. None makes a batch of one."""
        scales, tensor_scale, block = self.scales, self.tensor_scale, self.format.block
        if self.codes.ndim > 2 or index is None:
            tensor_scale = None if tensor_scale is None else tensor_scale[index]
        elif isinstance(block, tuple) and block[0] > 1:
            raise ValueError(f"rows that share their scales in blocks of {block} cannot be sliced")
        elif self._is_grouped:
            tensor_scale = None if tensor_scale is None else tensor_scale[index]
        elif block == "tensor":
            return Quantized(self.codes[index], scales, self.format)
        scales, zeros = (None if each is None else each[index] for each in (scales, self.zeros))
        return Quantized(self.codes[index], scales, self.format, tensor_scale, zeros)

    def dequantize(self) -> torch.Tensor:
        """The values, in fp32."""
        values = decode(self.codes, self.format)
        if self.scales is None:
            return values
        scales = self.scales.view(torch.float8_e8m0fnu).float() if self.format.scale == "e8m0" else self.scales.float()
        if self.zeros is not None:
            values.sub_(self._for_each_value(self.zeros))
        values.mul_(self._for_each_value(scales))
        per_row = None if self.tensor_scale is None else row_scales(self)
        return values if per_row is None else values.mul_(per_row[..., None])

    def _for_each_value(self, of_blocks: torch.Tensor) -> torch.Tensor:
        if not isinstance(block := self.format.block, tuple):
            return of_blocks
        rows, columns = self.shape[-2:]
        return of_blocks.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)[..., :columns]


def row_scales(operand: Quantized) -> torch.Tensor | None:
    """[..., rows]: the fp32 part of each row's scale that holds along the whole row. None if the format has none."""
    rows = operand.shape[:-1]
    if (whole := operand.tensor_scale) is not None:
        return (whole if whole.ndim == len(rows) else whole[..., None]).expand(rows)
    if operand.scales is None or operand.format.scheme not in ROW_SCALED:
        return None
    return operand.scales.select(-1, 0).expand(rows)


def nibbles_of(codes: torch.Tensor) -> torch.Tensor:
    """4-bit codes, one to a byte."""
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def decode(codes: torch.Tensor, format: Format) -> torch.Tensor:
    """Each code's own value, in fp32."""
    if format.bits != 4:
        return codes.float()
    nibbles = nibbles_of(codes)
    if format.element == "int4":
        return (nibbles ^ 8).float().sub_(8)
    # An E2M1 code's bits, moved into an E4M3 one, give a 64th of its value.
    return ((nibbles & 7) << 2 | (nibbles & 8) << 4).view(torch.float8_e4m3fn).float().mul_(64)


def copy_into(source: Quantized, to: Quantized) -> None:
    for name in ("codes", "scales", "tensor_scale", "zeros"):
        if (tensor := getattr(to, name)) is not None:
            tensor.copy_(getattr(source, name))


def describe(value: object) -> str:
    """An argument, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"


def batch_strides(matrices: torch.Tensor) -> tuple[int, ...]:
    """Of [batch, rows, columns], or of one matrix as if it were a batch."""
    return matrices.stride() if matrices.ndim == 3 else (0, *matrices.stride())


def allocate(shape: tuple[int, ...], format: Format, device: torch.device, grouped: bool = False) -> Quantized:
    """Unfilled. Scales for every 128 of a row are column-major and 16-byte aligned, as GEMM kernels read them."""
    *batch, rows, columns = shape
    if reason := format.why_not(columns):
        raise ValueError(reason)
    (down, across), dtype = format.scales_shape(rows, columns), DTYPES[format.scale]
    down, whole = (rows, [rows]) if grouped else (down, batch)
    if format.block == (1, BLOCK) and format.scheme == "block":
        strides = (across * (down + -down % 4), 1, down + -down % 4)[-len(shape) :]
        scales = torch.empty_strided((*batch, down, across), strides, dtype=dtype, device=device)
    else:
        scales = torch.empty((*batch, down, across), dtype=dtype, device=device)
    codes = torch.empty((*batch, rows, columns * format.bits // 8), dtype=DTYPES[format.element], device=device)
    tensor_scale = torch.empty(whole, dtype=torch.float32, device=device) if format.scheme == "nvfp4" else None
    zeros = torch.empty_like(scales, dtype=torch.int8) if format.zero_point else None
    return Quantized(codes, scales, format, tensor_scale, zeros)

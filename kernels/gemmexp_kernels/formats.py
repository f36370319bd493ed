"""Number formats and recipes. Plain data: importing this module does not import torch."""

from dataclasses import dataclass
from typing import Literal, get_args

Element = Literal["bf16", "fp16", "e4m3", "e5m2"]
Float = Literal["bf16", "fp16", "fp32"]
Scale = Literal["fp32", "pow2"]

BLOCK = 128
"""Elements along the summed axis that share a scale."""

_BLOCKS = ((1, BLOCK), (BLOCK, BLOCK))
_LARGEST = {"bf16": 3.3895313892515355e38, "fp16": 65504.0, "e4m3": 448.0, "e5m2": 57344.0}


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: each value is a code of type `element` times its block's scale.

    `block` is (rows, columns). The 16-bit elements have no blocks and no scales.
    `scale="pow2"` rounds each scale to a power of two, still stored as fp32.
    """

    element: Element
    block: tuple[int, int] | None = None
    scale: Scale = "fp32"

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        for name, value, choices in (("element", self.element, Element), ("scale", self.scale, Scale)):
            if value not in get_args(choices):
                raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
        if self.bits == 16:
            if self.block is not None or self.scale != "fp32":
                raise ValueError(f"{self.element} has no scales, so it takes no block and no scale type")
        elif self.block not in _BLOCKS:
            raise ValueError(f"{self.element} needs a block of {' or '.join(map(str, _BLOCKS))}, not {self.block!r}")

    @property
    def bits(self) -> int:
        return 16 if self.element in ("bf16", "fp16") else 8

    @property
    def largest(self) -> float:
        """The largest finite code."""
        return _LARGEST[self.element]

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Blocks down and across a matrix; short blocks at the edges count."""
        if self.block is None:
            return 0, 0
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def nbytes(self, rows: int, columns: int) -> int:
        """Bytes of the codes and scales of one matrix, without padding."""
        down, across = self.scales_shape(rows, columns)
        return rows * columns * self.bits // 8 + 4 * down * across


@dataclass(frozen=True)
class Recipe:
    """The formats of a linear layer's activations `x`, weights `w` and output gradients `dy`."""

    x: Format
    w: Format
    dy: Format

    def __post_init__(self) -> None:
        formats = (self.x, self.w, self.dy)
        if any(f.bits == 16 for f in formats):
            if len(set(formats)) > 1:
                elements = ", ".join(f.element for f in formats)
                raise ValueError(f"if one of x, w and dy is 16-bit, all must be the same, not {elements}")
        elif (self.x.block, self.w.block, self.dy.block) != ((1, BLOCK), (BLOCK, BLOCK), (1, BLOCK)):
            raise ValueError(f"FP8 needs blocks of (1, {BLOCK}) for x and dy, and ({BLOCK}, {BLOCK}) for w")

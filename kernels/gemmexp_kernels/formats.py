"""Number formats and recipes. Plain data: importing this module does not import torch."""

from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import Any, Literal, get_args

Element = Literal["bf16", "fp16", "e4m3", "e5m2", "e2m1", "int8", "int4"]
Block = tuple[int, int] | Literal["row", "tensor"]
Scale = Literal["fp32", "pow2", "e8m0", "e4m3", "bf16", "fp16"]
Float = Literal["bf16", "fp16", "fp32"]
Scheme = Literal["wide", "tensor", "row", "block", "mx", "nvfp4", "integer", "group", "mxfp4"]

BLOCK = 128
"""In the block scheme, the elements along K that share a scale."""

FP8 = ("e4m3", "e5m2")
_BITS = {"bf16": 16, "fp16": 16, "e4m3": 8, "e5m2": 8, "e2m1": 4, "int8": 8, "int4": 4}
_SCALE_BYTES = {"fp32": 4, "pow2": 4, "bf16": 2, "fp16": 2, "e8m0": 1, "e4m3": 1}
_LARGEST = {"bf16": 255 * 2.0**120, "fp16": 65504, "e4m3": 448, "e5m2": 57344, "e2m1": 6, "int8": 127, "int4": 7}


@dataclass(frozen=True)
class _Rule:
    elements: tuple[Element, ...]
    blocks: tuple[Block | None, ...]
    """The first is that of activations; the last, that of weights."""
    scales: tuple[Scale, ...] = ("fp32",)


_SCHEMES: dict[Scheme, _Rule] = {
    "wide": _Rule(("bf16", "fp16"), (None,)),
    "tensor": _Rule(("e4m3", "e5m2"), ("tensor",)),
    "row": _Rule(("e4m3", "e5m2"), ("row",), ("fp32", "pow2")),
    "block": _Rule(("e4m3", "e5m2"), ((1, BLOCK), (BLOCK, BLOCK)), ("fp32", "pow2")),
    "mx": _Rule(("e4m3", "e5m2"), ((1, 32),), ("e8m0",)),
    "nvfp4": _Rule(("e2m1",), ((1, 16), (16, 16)), ("e4m3",)),
    "integer": _Rule(("int8", "int4"), ("row",)),
    "group": _Rule(("int8", "int4"), ("row", (1, 32), (1, 64), (1, BLOCK)), ("bf16", "fp16")),
    "mxfp4": _Rule(("e2m1",), ((1, 32),), ("e8m0",)),
}
_SCHEME_OF = {key: name for name, rule in _SCHEMES.items() for key in product(rule.elements, rule.blocks, rule.scales)}
ROW_SCALED: tuple[Scheme, ...] = ("tensor", "row", "integer")
"""Their only scales are in fp32, and hold for a whole row."""
WEIGHTS_ONLY: tuple[Scheme, ...] = ("group", "mxfp4")


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: each value is a code of type `element` times its block's scale.

    `block` is (rows, columns), "row" or "tensor". The 16-bit elements have no blocks and no scales.
    `scale="pow2"` rounds each scale to a power of two, still stored as fp32.
    With `zero_point`, each block of integers has one, which is subtracted from its codes first.
    """

    element: Element
    block: Block | None = None
    scale: Scale = "fp32"
    zero_point: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        for name, value, choices in (("element", self.element, Element), ("scale", self.scale, Scale)):
            if value not in get_args(choices):
                raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
        if self.bits == 16 and (self.block, self.scale) != (None, "fp32"):
            raise ValueError(f"{self.element} has no scales, so it takes no block and no scale type")
        blocks = list(dict.fromkeys(block for element, block, _ in _SCHEME_OF if element == self.element))
        if self.block not in blocks:
            raise ValueError(f"{self.element} needs a block of {' or '.join(map(repr, blocks))}, not {self.block!r}")
        scales = [scale for element, block, scale in _SCHEME_OF if (element, block) == (self.element, self.block)]
        if self.scale not in scales:
            wanted = " or ".join(scales)
            raise ValueError(f"{self.element} in blocks of {self.block!r} needs scale {wanted}, not {self.scale}")
        if self.zero_point and self.scheme != "group":
            raise ValueError("zero points are for int4 and int8 with scale bf16 or fp16")
        # Made here because torch.compile cannot format a block whose sizes it has made symbolic.
        block = "x".join(map(str, self.block)) if isinstance(self.block, tuple) else self.block
        name = self.element if block is None else f"{self.element}/{block}/{self.scale}"
        object.__setattr__(self, "_name", f"{name}/asym" if self.zero_point else name)

    @property
    def scheme(self) -> Scheme:
        """The family of formats that are scaled alike."""
        return _SCHEME_OF[self.element, self.block, self.scale]

    @property
    def name(self) -> str:
        return self._name  # type: ignore[attr-defined]

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def scale_bytes(self) -> int:
        return _SCALE_BYTES[self.scale]

    @property
    def largest(self) -> float:
        """The largest finite code."""
        return float(_LARGEST[self.element])

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Of a matrix of this size."""
        if isinstance(self.block, tuple):
            return self.block
        return 1 if self.block == "row" else max(rows, 1), max(columns, 1)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Blocks down and across a matrix; short blocks at the edges count."""
        if isinstance(self.block, tuple):
            return -(-rows // self.block[0]), -(-columns // self.block[1])
        return {None: (0, 0), "row": (rows, 1), "tensor": (1, 1)}[self.block]

    def nbytes(self, rows: int, columns: int) -> int:
        """Bytes of the codes, scales and zero points of one matrix, without padding."""
        down, across = self.scales_shape(rows, columns)
        scales = down * across * (self.scale_bytes + self.zero_point) + (4 if self.scheme == "nvfp4" else 0)
        return rows * columns * self.bits // 8 + scales

    def why_not(self, columns: int) -> str | None:
        """Why this format cannot hold rows of that length; None if it can."""
        return (
            f"{self.element} packs two codes a byte, so rows cannot have {columns}" if columns * self.bits % 8 else None
        )


_ALL = (Format(*key, zero) for key, scheme in _SCHEME_OF.items() for zero in (False, True)[: 1 + (scheme == "group")])
NAMED = {format.name: format for format in _ALL}
"""Every format that there is."""


def is_mixed(x: Format, w: Format) -> bool:
    """Whether the weights must be dequantized before tensor cores can multiply them by these activations."""
    return w.scheme in WEIGHTS_ONLY or x.bits == 16 > w.bits


def is_packable(x: Format, w: Format) -> bool:
    """Whether the kernel for this pair dequantizes prepacked weights."""
    return is_mixed(x, w) or w.scheme in ("mx", "nvfp4")


def why_not_multiplied(x: Format, w: Format) -> str | None:
    """Why x w^T is no GEMM that this library has; None if it is one."""
    if x.scheme in WEIGHTS_ONLY:
        return f"{x.name} is a format for weights, not for activations"
    if x.bits == 16 > w.bits or (x.scheme in ("tensor", "row") and w.scheme in ("tensor", "row", *WEIGHTS_ONLY)):
        return None
    if w.scheme in WEIGHTS_ONLY:
        return f"{w.name} needs activations in 16 bits, or in FP8 with a scale for each row or tensor, not {x.name}"
    if 16 in (x.bits, w.bits) and x != w:
        return f"{x.element} and {w.element} cannot be multiplied: 16-bit types do not mix"
    if x.scheme != w.scheme:
        return f"{x.element} in blocks of {x.block!r} cannot be multiplied by {w.element} in blocks of {w.block!r}"
    blocks = _SCHEMES[x.scheme].blocks
    if x.block != blocks[0] or (x.scheme == "block" and w.block != blocks[-1]):
        return f"activations need blocks of {blocks[0]} and weights of {blocks[-1]}, not {x.block} and {w.block}"
    return "int4 activations need int4 weights" if x.bits < w.bits else None


def why_no_fast_accumulation(x: Format, w: Format) -> str | None:
    fits = x.scheme in ("tensor", "row") and w.scheme in ("tensor", "row")
    return None if fits else "fast_accumulation is for FP8 with a scale for each tensor or each row"


@dataclass(frozen=True)
class Recipe:
    """The formats of a linear layer's activations `x`, weights `w` and output gradients `dy`.

    A recipe with no `dy` is for inference. docs/recipes.md describes the other fields.
    """

    x: Format
    w: Format
    dy: Format | None = None
    _: KW_ONLY
    fast_accumulation: bool = False
    amax_history: int = 0
    margin: int = 0
    hadamard: bool = False
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(format, Format) for format in (self.x, self.w, self.dy or self.x)):
            raise TypeError(f"x, w and dy must be Formats, not {self.x!r}, {self.w!r} and {self.dy!r}")
        scheme = self.x.scheme
        if reason := why_not_multiplied(self.x, self.w) or why_not_multiplied(self.dy or self.x, self.w):
            raise ValueError(reason)
        if self.dy is not None and scheme == "integer":
            raise ValueError("integer formats are for inference, so they take no dy")
        if self.dy is not None and not scheme == self.w.scheme == self.dy.scheme:
            raise ValueError("a recipe that mixes kinds of scaling is for inference, so it takes no dy")
        if self.fast_accumulation and (reason := why_no_fast_accumulation(self.x, self.w)):
            raise ValueError(reason)
        if self.amax_history < 0 or (self.amax_history and not scheme == self.w.scheme == "tensor"):
            raise ValueError("amax_history is a length, for FP8 with a scale for each tensor")
        if not 0 <= self.margin < 64 or (self.margin and not self.amax_history):
            raise ValueError("margin is a number of bits from 0 to 63, for a recipe with an amax_history")
        if (self.hadamard or self.stochastic_rounding) and scheme != "nvfp4":
            raise ValueError("hadamard and stochastic_rounding are for NVFP4")

    @classmethod
    def named(cls, name: str) -> "Recipe":
        """A shipped recipe, such as "fp8_block"."""
        if not isinstance(name, str) or name not in RECIPES:
            raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
        return RECIPES[name]


def as_recipe(recipe: Recipe | str) -> Recipe:
    if not isinstance(recipe, Recipe | str):
        raise TypeError(f"recipe must be a Recipe or the name of one, not {recipe!r}")
    return Recipe.named(recipe) if isinstance(recipe, str) else recipe


def name_of(recipe: Recipe) -> str | None:
    """None unless it is a shipped one."""
    return next((name for name, shipped in RECIPES.items() if shipped == recipe), None)


def _recipe(*formats: str, **options: Any) -> Recipe:
    return Recipe(*(NAMED[name] for name in formats), **options)


RECIPES = {
    "bf16": _recipe("bf16", "bf16", "bf16"),
    "fp16": _recipe("fp16", "fp16", "fp16"),
    "fp8_block": _recipe("e4m3/1x128/fp32", "e4m3/128x128/fp32", "e4m3/1x128/fp32"),
    "fp8_sub_channel": _recipe("e4m3/1x128/pow2", "e4m3/128x128/pow2", "e4m3/1x128/pow2"),
    "fp8_delayed": _recipe("e4m3/tensor/fp32", "e4m3/tensor/fp32", "e5m2/tensor/fp32", amax_history=1024),
    "fp8_tensor": _recipe(*["e4m3/tensor/fp32"] * 3),
    "fp8_tensor_e5m2": _recipe(*["e5m2/tensor/fp32"] * 3),
    "fp8_rowwise": _recipe(*["e4m3/row/fp32"] * 3),
    "mxfp8": _recipe(*["e4m3/1x32/e8m0"] * 3),
    "nvfp4": _recipe("e2m1/1x16/e4m3", "e2m1/16x16/e4m3", "e2m1/1x16/e4m3", hadamard=True, stochastic_rounding=True),
    "s8s8": _recipe("int8/row/fp32", "int8/row/fp32"),
    "s8s4": _recipe("int8/row/fp32", "int4/row/fp32"),
    "s4s4": _recipe("int4/row/fp32", "int4/row/fp32"),
    "w4a16": _recipe("bf16", "int4/1x128/bf16"),
    "w4a16_asym": _recipe("bf16", "int4/1x128/bf16/asym"),
    "w8a16": _recipe("bf16", "int8/1x128/bf16"),
    "w4afp8": _recipe("e4m3/row/fp32", "int4/1x128/bf16"),
    "mxfp4a16": _recipe("bf16", "e2m1/1x32/e8m0"),
    "mxfp4afp8": _recipe("e4m3/row/fp32", "e2m1/1x32/e8m0"),
    "nvfp4a16": _recipe("bf16", "e2m1/1x16/e4m3"),
    "fp8a16": _recipe("bf16", "e4m3/row/fp32"),
}
"""The shipped recipes: the same as the framework's conf/recipe/."""

"""What a GEMM is, apart from its tensors: out[m, n] = epilogue(a[m, k] b[n, k]^T). Plain data, without torch."""

import re
import zlib
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from gemmexp_kernels.formats import BLOCK, FP8, ROW_SCALED, Element, Float, Format, is_mixed, is_packable

Schedule = Literal["dense", "m_grouped", "k_grouped", "sdd", "dsd", "dds"]
"""Groups divide m, each with its own b; or k, each with its own out. The last three say which matrix is sparse."""
SPARSE = ("sdd", "dsd", "dds")

LONGEST_INTEGER_K = 2**31 // 128**2 - 1
TOKEN_BUCKET = 16
"""Every tile covers a multiple of this many tokens, so the token counts in between can share one config."""
RECORD_ROWS = 16
_TABLE_BYTES = 8
FOR_16_BITS, FOR_8_BITS, FOLDED = LAYOUTS = (1, 2, 3)
"""The versions of the packed layout: by the operands of the wgmma that it feeds, and that of folding.py, which holds
e4m3 numbers in 4 bits. A change needs a new number."""


def layout_for(x: Format, w: Format) -> int:
    """In which to prepack w for these activations; 0 if the kernel takes it as it is."""
    in_fp8 = x.element in FP8 and w.scheme == "group" and not w.zero_point and w.block in ("row", (1, BLOCK))
    if w.element == "int4" and (in_fp8 or (x.element == "int8" and w.scheme == "integer")):
        return FOR_8_BITS
    return FOR_16_BITS if is_packable(x, w) else 0


class Record(NamedTuple):
    """The parts of 16 rows by one k-block of packed weights."""

    columns: int
    code_bytes: int
    scale_bytes: int
    zero_bytes: int
    groups: int
    """The scales of each row; none where the epilogue applies them."""

    @classmethod
    def of(cls, format: Format, layout: int) -> "Record":
        if layout == FOLDED:
            return cls(BLOCK, RECORD_ROWS * BLOCK // 2, RECORD_ROWS * _TABLE_BYTES, 0, 1)
        columns = 2 * BLOCK if layout == FOR_8_BITS else BLOCK
        groups = 0 if format.scheme in ROW_SCALED else columns // format.block_shape(1, BLOCK)[1]
        sizes = columns * format.bits // 8, groups * format.scale_bytes, groups * format.zero_point
        return cls(columns, RECORD_ROWS * sizes[0], RECORD_ROWS * sizes[1], RECORD_ROWS * sizes[2], groups)

    @property
    def nbytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes


@dataclass(frozen=True)
class Linear:
    """The epilogue that applies the operands' row scales, adds a bias of this type, and stores."""

    bias: Float | None = None

    @property
    def name(self) -> str:
        return "linear" if self.bias is None else f"linear_{self.bias}_bias"


@dataclass(frozen=True)
class Accumulate:
    """The epilogue that applies the operands' row scales and adds to the output."""

    name = "accumulate"


@dataclass(frozen=True)
class ActivationEpilogue:
    """What the epilogues of an MoE layer know of its activation.

    Gated, it is g sigmoid(slope g (1 + cubic g^2)) (u + offset), where g and u are gate and up, if `clamped` to
    `limit`. Otherwise it is relu(g)^2.
    """

    gated: bool
    slope: float
    cubic: float
    clamped: bool
    limit: float
    offset: float

    @property
    def name(self) -> str:
        return f"{file_of(self)}_{zlib.crc32(repr(self).encode()):08x}"


@dataclass(frozen=True)
class Activate(ActivationEpilogue):
    """Adds a bias and activates. The result is 16-bit, or `codes` with a scale for each 128 columns."""

    bias: Float | None
    codes: Element | None
    pow2: bool
    kept: bool
    """The pre-activation is stored too."""


@dataclass(frozen=True)
class ActivationGradient(ActivationEpilogue):
    """Takes the activation's gradient on to the pre-activation, and to the router's weights, of type `router`."""

    router: Float


Epilogue = Linear | Accumulate | Activate | ActivationGradient


def file_of(epilogue: object) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", type(epilogue).__name__).lower()


class Source(NamedTuple):
    """Tokens that a GEMM quantizes itself."""

    type: Float
    most_tokens: int
    pow2: bool
    """Of their scales."""

    @property
    def name(self) -> str:
        return f"{self.most_tokens}_{self.type}{'_pow2' * self.pow2}"


@dataclass(frozen=True)
class GemmSpec:
    """All that decides which kernels can run a GEMM. Its sizes, which decide only the fastest, are a `Problem`."""

    schedule: Schedule
    a: Format
    b: Format
    out: Float = "bf16"
    epilogue: Epilogue = Linear()
    fast_accumulation: bool = False
    a_transposed: bool = False
    b_transposed: bool = False
    """Stored with K as the slower axis. Only 16-bit operands count as such; others are `unaligned`."""
    unaligned: tuple[Literal["a", "b", "out"], ...] = ()
    """The matrices whose rows are not contiguous, or do not all start at a multiple of 16 bytes."""
    ragged: bool = False
    """The output's rows do not end at a multiple of 16 bytes."""
    packed: int = 0
    """The layout in which `prepack` has put b, if it has."""
    gathers: bool = False
    """The rows of a are picked by an index."""
    source: Source | None = None
    """The tokens come unquantized, and the kernel brings them into format a."""

    @property
    def dequantizes(self) -> bool:
        """The tensor cores cannot take b's codes and scales as they are. Unless b is packed for 8 bits, the mainloop
        turns it into 16-bit values, and a narrow a is upconverted to bf16 beforehand, exactly."""
        return self.packed == FOR_16_BITS or is_mixed(self.a, self.b)

    @property
    def block_scaled(self) -> bool:
        """Each k-block has scales of its own, which the mainloop applies."""
        return self.a.scheme == self.b.scheme == "block"

    @property
    def row_scaled(self) -> bool:
        """Each row of a or of b has a scale that holds for all of K, which the epilogue applies."""
        return bool({self.a.scheme, self.b.scheme} & {*ROW_SCALED, "nvfp4"})

    @property
    def emulated(self) -> bool:
        """Both operands are upconverted beforehand. Each code times its block's scale is exact in bf16."""
        return self.a.scheme in ("mx", "nvfp4") and not self.packed

    @property
    def promotes(self) -> bool:
        """Each k-block's result is added in fp32, since the FP8 tensor cores keep only about 14 bits."""
        return self.a.element in FP8 and not (self.emulated or self.dequantizes or self.fast_accumulation)

    @property
    def kind(self) -> str:
        """Names the specs whose kernels are alike in speed, and so share their entries in a table."""
        words = [self.schedule, _family(self.a), _family(self.b)]
        flags = {"ta": self.a_transposed, "tb": self.b_transposed, "fast": self.fast_accumulation}
        flags |= {"fp32": self.out == "fp32", "packed": self.packed == FOR_16_BITS}
        flags |= {"packed8": self.packed == FOR_8_BITS and self.dequantizes, "folded": self.packed == FOLDED}
        flags |= {"fused": isinstance(self.epilogue, ActivationEpilogue)}
        return "_".join(words + [word for word, holds in flags.items() if holds])


def _family(format: Format) -> str:
    families = {"wide": "16bit", "tensor": "fp8", "row": "fp8", "block": "fp8block", "integer": format.element}
    if format.scheme == "group":
        return f"{format.element}g{format.block_shape(1, BLOCK)[1]}{'asym' * format.zero_point}"
    return families.get(format.scheme, format.scheme)


class Problem(NamedTuple):
    """A GEMM's run-time values. The grouped dimension counts all groups together."""

    m: int
    n: int
    k: int
    groups: int = 1
    blocks: int = 0
    """Of the sparse matrix."""
    sm_margin: int = 0
    """SMs to leave free."""
    expected_m: int = 0
    """If the groups are likely to have only this many of the rows."""

    def bucket(self, schedule: Schedule) -> "Problem":
        """The problem whose config this one shares. Fewer tokens than groups leave weights unread, so each counts."""
        if schedule == "k_grouped":
            return self._replace(k=self.k + -self.k % BLOCK)
        if self.groups > 1 and self.m < TOKEN_BUCKET:
            return self
        return self._replace(m=self.m + -self.m % TOKEN_BUCKET)

    def with_same_tiles(self, schedule: Schedule) -> "Problem":
        """Beyond a few tokens, nearly every tile of a dense GEMM covers them in whole wgmmas of 64."""
        return self._replace(m=self.m + -self.m % 64) if schedule == "dense" and self.m > 32 else self

    @property
    def name(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return sizes + f"_{self.groups}groups" * (self.groups > 1) + f"_{self.blocks}blocks" * (self.blocks > 0)


_Kernel = TypeVar("_Kernel")


@dataclass(frozen=True)
class Config(Generic[_Kernel]):
    """One way to run a spec. No other has the same `id`, which begins with its backend's name."""

    id: str
    kernel: _Kernel
    """The backend's own description."""
    upconverts: bool = False
    """A launch of its own first turns int4 activations into int8, other narrow ones into bf16, or both `emulated`
    operands into bf16."""

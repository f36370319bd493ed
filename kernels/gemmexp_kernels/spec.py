"""What a GEMM is, apart from its tensors: out[m, n] = epilogue(a[m, k] b[n, k]^T). Plain data, without torch."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from gemmexp_kernels.formats import BLOCK, FP8, Float, Format

Schedule = Literal["dense", "m_grouped", "k_grouped", "sdd", "dsd", "dds"]
"""Groups divide m, each with its own b; or k, each with its own out. The last three say which matrix is sparse."""
SPARSE = ("sdd", "dsd", "dds")

LONGEST_INTEGER_K = 2**31 // 128**2 - 1
TOKEN_BUCKET = 16
"""Every tile covers a multiple of this many tokens, so the token counts in between can share one config."""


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


Epilogue = Linear | Accumulate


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

    @property
    def block_scaled(self) -> bool:
        """Each k-block has scales of its own, which the mainloop applies."""
        return self.a.scheme == self.b.scheme == "block"

    @property
    def row_scaled(self) -> bool:
        """Each row of a and of b has a scale that holds for all of K, which the epilogue applies."""
        return {self.a.scheme, self.b.scheme} <= {"tensor", "row", "integer", "nvfp4"}

    @property
    def emulated(self) -> bool:
        """We have no instruction for these formats. Each code times its block's scale is exact in bf16."""
        return bool({self.a.scheme, self.b.scheme} & {"mx", "nvfp4"})

    @property
    def promotes(self) -> bool:
        """Each k-block's result is added in fp32, since the FP8 tensor cores keep only about 14 bits."""
        return self.a.element in FP8 and not (self.emulated or self.fast_accumulation)

    @property
    def kind(self) -> str:
        """Names the specs whose kernels are alike in speed, and so share their entries in a table."""
        words = [self.schedule, _family(self.a), _family(self.b)]
        flags = {"ta": self.a_transposed, "tb": self.b_transposed, "fast": self.fast_accumulation}
        return "_".join(words + [word for word, holds in (flags | {"fp32": self.out == "fp32"}).items() if holds])


def _family(format: Format) -> str:
    families = {"wide": "16bit", "tensor": "fp8", "row": "fp8", "block": "fp8block", "integer": format.element}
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

    def bucket(self, schedule: Schedule) -> "Problem":
        """The problem whose config this one shares. Fewer tokens than groups leave weights unread, so each counts."""
        if schedule == "k_grouped":
            return self._replace(k=self.k + -self.k % BLOCK)
        if self.groups > 1 and self.m < TOKEN_BUCKET:
            return self
        return self._replace(m=self.m + -self.m % TOKEN_BUCKET)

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
    """A launch of its own first turns int4 activations into int8, or both `emulated` operands into bf16."""

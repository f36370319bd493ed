"""What the gate and the timers need to know about a variant of an op."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch

from gemmexp.ops.data import Source
from gemmexp.spec.case import Case
from gemmexp.spec.messages import Accuracy
from gemmexp_kernels import Format, Quantized, quantize
from gemmexp_kernels.quantized import DTYPES, describe

Tensors = Mapping[str, torch.Tensor]
Draw = Callable[[int], torch.Tensor]
"""From a count to that many random signs, as a column of 1 and -1."""
Rows = Callable[[str], slice]
"""From a result's name to some of its rows."""


class Decode(Protocol):
    """From a 16-bit matrix to the fp32 values that a GEMM sees. A seed makes the rounding stochastic."""

    def __call__(self, x: torch.Tensor, format: Format, seed: int | None = None) -> torch.Tensor: ...


class Wrong(Exception):
    """A provider's result fails the gate."""

    def __init__(self, reason: str, accuracy: Accuracy | None = None) -> None:
        super().__init__(reason)
        self.accuracy = accuracy


@dataclass(frozen=True)
class Result:
    """One tensor of a checked call, and how it must relate to the exact product."""

    actual: Any
    dtype: torch.dtype
    start: torch.Tensor | None = None
    """What was in the tensor before the product was added to it."""
    additions: int = 1
    bitwise: bool = False


@dataclass(frozen=True)
class Signs:
    """Multiplying the operands by their signs multiplies the results, before any bias, by theirs. Signs broadcast."""

    operands: Sequence[tuple[torch.Tensor | Quantized, torch.Tensor]] = ()
    results: Tensors = field(default_factory=dict)
    rounds_anew: bool = False
    """The call may then quantize to other codes than the negated ones, so that holds only within the format error."""

    def __mul__(self, other: "Signs") -> "Signs":
        times = functools.cache(torch.mul)  # An operand and its result often have the very same signs.
        operands = [(operand, times(a, b)) for (operand, a), (_, b) in zip(self.operands, other.operands, strict=True)]
        results = {name: times(a, other.results[name]) for name, a in self.results.items()}
        return Signs(operands, results, self.rounds_anew)


class Workload(ABC):
    """One case on one draw of data. Methods take `inputs` so that a timer can rotate copies of them."""

    accumulators: tuple[str, ...] = ()
    """The fields of the inputs that a provider writes."""
    for_baseline: ClassVar["type[Workload] | None"] = None
    """Where the baseline does other work."""
    chained_gemms = 1
    """How many GEMMs in a row lead to a result, each taking what the one before made."""

    def __init__(self, case: Case, data: str, device: torch.device) -> None:
        self.case, self.formats, self.device = case, case.recipe.formats, device
        self.out_dtype = DTYPES[case.out_dtype]
        self.source = Source(data, case.seed, self.out_dtype, device)

    @property
    def requantizes(self) -> bool:
        """Two right calls then differ: a last bit in one GEMM's result moves codes of the next by a whole step."""
        return self.chained_gemms > 1 and self.formats.x.bits < 16

    @property
    def is_lossless(self) -> bool:
        """Known to have the same exact results whether or not its operands are quantized."""
        return False

    def forget(self) -> None:
        """Frees what `make_inputs` and `exact` have kept for each other."""
        self.source.forget()

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        """Why the case cannot be posed to any provider."""
        return None

    @abstractmethod
    def make_inputs(self, factor: float = 1.0) -> Any:
        """What a provider may not work on while preparing, such as the activations, is multiplied by `factor`."""

    @abstractmethod
    def exact(self, decode: Decode) -> Tensors:
        """The results in fp32. Plain PyTorch, sharing no code with any provider's GEMM."""

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        """Keyed like `exact`. By default the call returns the one result, in the case's 16-bit type."""
        return dict.fromkeys(expected, Result(returned, self.out_dtype))

    @abstractmethod
    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """How to give a timed sample new activations. Each result of `some_rows` has signs."""

    def biases(self) -> Tensors:
        """The part of a result that `signs` do not change."""
        return {}

    def totals(self, inputs: Any) -> Tensors:
        """The results that each call adds to."""
        return {}

    def some_rows(self, inputs: Any, returned: Any, steps: int, expected: Tensors, rows: Rows) -> Mapping[str, Result]:
        """What is checked of a timed call. It follows no `reset`, and `totals` were zero in these rows."""
        totals = {name: Result(total, total.dtype) for name, total in self.totals(inputs).items()}
        results = totals or self.results(inputs, returned, steps, expected)
        for name, result in results.items():
            if not isinstance(result.actual, torch.Tensor) or result.actual.dtype != result.dtype:
                raise Wrong(f"{name} should be {result.dtype}, but is {describe(result.actual)}")
        return {
            name: each if (some := rows(name)).step == 1 else replace(each, actual=each.actual[..., some, :])
            for name, each in results.items()
        }

    def notes(self, results: Mapping[str, Result]) -> Mapping[str, Any]:
        """Findings for the row's `extra` column."""
        return {}

    def begin(self, call: Callable[..., Any]) -> None:
        """Untimed work that must come before `run`."""
        return

    def reset(self, inputs: Any, expected: Tensors) -> None:
        """Puts the accumulators into the state that `results` assumes."""
        return

    def run(self, call: Callable[..., Any], steps: int) -> Any:
        """A provider's call, for `steps` microbatches if the variant has them."""
        return call()


def is_lopsided(format: Format) -> bool:
    """Integers have one more negative code than positive ones, so -x does not always get the opposite of x's."""
    return format.scheme == "integer"


def decoded(x: torch.Tensor, format: Format, seed: int | None = None) -> torch.Tensor:
    return quantized(x, format, seed).dequantize()


def with_margin(decode: Decode, margin: int) -> Decode:
    """As a delayed scale decodes, once it has seen the tensor."""

    def delayed(x: torch.Tensor, format: Format, seed: int | None = None) -> torch.Tensor:
        if not (amax := x.abs().amax().float()):
            return decode(x, format)
        return decoded_with(x, format, torch.full_like(amax, format.largest / 2**margin) / amax)

    return delayed if margin and decode is not unquantized else decode


def decoded_with(x: torch.Tensor, format: Format, multiplier: torch.Tensor) -> torch.Tensor:
    """For FP8 with a given scale."""
    codes = (x.float() * multiplier).clamp(-format.largest, format.largest).to(DTYPES[format.element])
    return codes.float() * (torch.ones_like(multiplier) / multiplier)


def unquantized(x: torch.Tensor, format: Format, seed: int | None = None) -> torch.Tensor:
    return x.float()


def quantized(x: torch.Tensor, format: Format, seed: int | None = None) -> Quantized:
    """Operands come from the reference quantizer, so that a fault in a kernel cannot be in the reference too."""
    return quantize(x, format, seed=seed, backend="reference")

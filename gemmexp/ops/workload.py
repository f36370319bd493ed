"""What the gate and the timers need to know about a variant of an op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from gemmexp.ops.data import Source
from gemmexp.spec.case import Case
from gemmexp.spec.messages import Accuracy
from gemmexp_kernels import Format, Quantized, quantize
from gemmexp_kernels.quantized import DTYPES

Tensors = Mapping[str, torch.Tensor]


class Decode(Protocol):
    """From a 16-bit matrix to the fp32 values that a product sees. A seed makes the rounding stochastic."""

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


class Workload(ABC):
    """One case on one draw of data. Methods take `inputs` so that a timer can rotate copies of them."""

    accumulators: tuple[str, ...] = ()
    """The fields of the inputs that a provider writes."""
    for_baseline: ClassVar["type[Workload] | None"] = None
    """Where the baseline does other work."""

    def __init__(self, case: Case, data: str, device: torch.device) -> None:
        self.case, self.formats, self.device = case, case.recipe.formats, device
        self.out_dtype = DTYPES[case.out_dtype]
        self.source = Source(data, case.seed, self.out_dtype, device)

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        """Why the case cannot be posed to any provider."""
        return None

    @abstractmethod
    def make_inputs(self, factor: float = 1.0) -> Any:
        """What a provider may not work on while preparing, such as the activations, is multiplied by `factor`."""

    @abstractmethod
    def exact(self, decode: Decode) -> Tensors:
        """The results in fp32. Plain PyTorch, sharing no code with any provider's product."""

    @abstractmethod
    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        """Keyed like `exact`."""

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

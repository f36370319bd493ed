"""The quantize op: one 16-bit matrix x [n, k] into the recipe's format for activations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmexp.ops.gemm import row_signs
from gemmexp.ops.workload import Decode, Draw, Result, Rows, Signs, Tensors, Workload, Wrong, decoded_with, unquantized
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized
from gemmexp_kernels.quantized import DTYPES, describe
from gemmexp_kernels.quantizers.reference import hadamard

_HISTORY = 16


@dataclass(frozen=True)
class QuantizeInputs:
    """The call returns x as a Quantized; for `dual`, that and its transpose, rotated first if `hadamard`.

    With one scale for the tensor, it casts x times `multiplier` and raises `amax` to x's largest magnitude.
    Both are [1] in fp32, and None for the other formats, which take their scales from x.
    """

    x: torch.Tensor
    format: Format
    multiplier: torch.Tensor | None
    amax: torch.Tensor | None
    hadamard: bool


@dataclass(frozen=True)
class RingInputs:
    """The call returns x times `multiplier` as a Quantized, and updates the rest as `DelayedScaling` does."""

    x: torch.Tensor
    format: Format
    multiplier: torch.Tensor
    history: torch.Tensor
    position: torch.Tensor
    margin: int


@dataclass(frozen=True)
class CastInputs:
    x: torch.Tensor
    dtype: torch.dtype


class Cast(Workload):
    """The baseline: PyTorch's bare cast to FP8, with no scale."""

    def _x(self) -> torch.Tensor:
        # Not every release of PyTorch saturates.
        return self.source.draw("x", self.case.n, self.case.k).clamp_(-448, 448)

    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES["e5m2" if self.formats.x.element == "e5m2" else "e4m3"]

    def make_inputs(self, factor: float = 1.0) -> CastInputs:
        return CastInputs(self._x() * factor, self._dtype)

    def exact(self, decode: Decode) -> Tensors:
        return {"x": (self._x() if decode is unquantized else self._x().float().to(self._dtype)).float()}

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        return {"x": Result(returned, self._dtype, bitwise=True)}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        return row_signs(inputs.x, "x", draw, Format("e4m3", "tensor"))


class Plain(Workload):
    for_baseline = Cast
    accumulators: tuple[str, ...] = ("amax",)

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        format = case.recipe.x
        return f"{format.element} needs no quantizer" if format.bits == 16 else format.why_not(case.k)

    def x(self) -> torch.Tensor:
        return self.source.draw("x", self.case.n, self.case.k)

    def multiplier(self) -> torch.Tensor | None:
        """Slightly out of date, as a given scale is, so that a call that derives its own is found out."""
        if self.formats.x.scheme != "tensor":
            return None
        amax = float(self.x().abs().amax())
        return torch.full((1,), 0.9 * self.formats.x.largest / (amax or 1), device=self.device)

    def make_inputs(self, factor: float = 1.0) -> Any:
        multiplier = self.multiplier()
        amax = None if multiplier is None else torch.zeros_like(multiplier)
        return QuantizeInputs(self.x() * factor, self.formats.x, multiplier, amax, self.formats.hadamard)

    def values(self, x: torch.Tensor, decode: Decode) -> torch.Tensor:
        format, multiplier = self.formats.x, self.multiplier()
        return decode(x, format) if multiplier is None or decode is unquantized else decoded_with(x, format, multiplier)

    def exact(self, decode: Decode) -> Tensors:
        x = self.x()
        amax = {"amax": x.abs().amax().float().view(1, 1)} if self.formats.x.scheme == "tensor" else {}
        return {"x": self.values(x, decode), **amax}

    def reset(self, inputs: Any, expected: Tensors) -> None:
        if inputs.amax is not None:
            inputs.amax.zero_()

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        amax = {"amax": _exactly(inputs.amax.view(1, 1))} if "amax" in expected else {}
        return {"x": self.decoded(returned), **amax}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        return row_signs(inputs.x, "x", draw, self.formats.x)

    def some_rows(self, inputs: Any, returned: Any, steps: int, expected: Tensors, rows: Rows) -> Mapping[str, Result]:
        return {"x": self.decoded(returned, rows("x"))}

    def decoded(self, returned: Any, rows: slice = slice(None)) -> Result:
        if not isinstance(returned, Quantized) or returned.format != self.formats.x:
            found = returned.format.name if isinstance(returned, Quantized) else describe(returned)
            raise Wrong(f"it should return a Quantized in {self.formats.x.name}, not {found}")
        return _exactly(returned[rows].dequantize())


class Dual(Plain):
    @classmethod
    def why_not(cls, case: Case) -> str | None:
        if case.recipe.hadamard and case.n % 16:
            return "the Hadamard transform needs N to be a multiple of 16"
        return super().why_not(case) or case.recipe.x.why_not(case.n)

    def exact(self, decode: Decode) -> Tensors:
        x_t = hadamard(self.x().T) if self.formats.hadamard else self.x().T
        return {**super().exact(decode), "x_t": self.values(x_t, decode)}

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise Wrong(f"it should return both orientations, not {describe(returned)}")
        results = {**super().results(inputs, returned[0], steps, expected), "x_t": self.decoded(returned[1])}
        if min(expected["x"].shape) > 1 and returned[1].codes.stride(-1) != 1:
            raise Wrong("the transpose's codes must be row-major, not a view")
        return results

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """A Hadamard transform mixes runs of 16 rows, which so share their sign."""
        signs = super().signs(inputs, self._by_runs(draw) if self.formats.hadamard else draw)
        return replace(signs, results={**signs.results, "x_t": signs.results["x"].T})

    @staticmethod
    def _by_runs(draw: Draw) -> Draw:
        return lambda count: draw(count // 16).repeat_interleave(16, 0)

    def some_rows(self, inputs: Any, returned: Any, steps: int, expected: Tensors, rows: Rows) -> Mapping[str, Result]:
        return {name: self.decoded(each, rows(name)) for name, each in zip(("x", "x_t"), returned, strict=True)}

    def notes(self, results: Mapping[str, Result]) -> Mapping[str, Any]:
        return {"orientations_agree": torch.equal(results["x"].actual, results["x_t"].actual.T)}


class Ring(Plain):
    accumulators = ("multiplier", "history", "position")

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        return None if case.recipe.x.scheme == "tensor" else "delayed scaling is for FP8 with one scale for the tensor"

    def make_inputs(self, factor: float = 1.0) -> RingInputs:
        return RingInputs(self.x() * factor, self.formats.x, *self._start(), self.formats.margin)

    def _start(self) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """The entry that is due to go is the largest, and it is the last, so that the position wraps."""
        length, amax = self.formats.amax_history or _HISTORY, float(self.x().abs().amax()) or 1
        history = torch.full((length,), amax / 2, device=self.device)
        history[-1] = 4 * amax
        return self.multiplier(), history, torch.full((1,), length - 1, dtype=torch.int32, device=self.device)

    def exact(self, decode: Decode) -> Tensors:
        x, (multiplier, history, position) = self.x(), self._start()
        if amax := float(x.abs().amax()):
            history[-1], position[0] = amax, 0
            target = self.formats.x.largest / 2**self.formats.margin
            multiplier = torch.full_like(multiplier, target) / history[-1:]
        state = dict(zip(self.accumulators, (multiplier, history, position), strict=True))
        return {"x": self.values(x, decode), **{name: value.float()[None] for name, value in state.items()}}

    def reset(self, inputs: Any, expected: Tensors) -> None:
        for name, value in zip(self.accumulators, self._start(), strict=True):
            getattr(inputs, name).copy_(value)

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        state = {name: _exactly(getattr(inputs, name).float()[None]) for name in self.accumulators}
        return {"x": self.decoded(returned), **state}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """The multiplier moves on from call to call."""
        return replace(super().signs(inputs, draw), rounds_anew=True)


def _exactly(values: torch.Tensor) -> Result:
    return Result(values, torch.float32, bitwise=True)


WORKLOADS: Mapping[str, type[Workload]] = {"plain": Plain, "ring": Ring, "dual": Dual}

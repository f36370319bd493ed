"""The grouped op: group g has its own weights and the next `case.splits[g]` rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.ops.gemm import row_signs, why_not_summed
from gemmexp.ops.workload import (
    Decode,
    Draw,
    Result,
    Rows,
    Signs,
    Tensors,
    Workload,
    quantized,
    unquantized,
    with_margin,
)
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized, Recipe, quantize_dual, quantize_grouped
from gemmexp_kernels.quantized import DTYPES
from gemmexp_kernels.quantizers.reference import hadamard
from gemmexp_kernels.splits import row_ranges


@dataclass(frozen=True)
class FwdInputs:
    """x [m, k], w [groups, n, k] and bias [groups, n]. The call returns y [m, n]."""

    x: Quantized
    w: Quantized
    bias: torch.Tensor | None
    splits: tuple[int, ...]
    out_dtype: torch.dtype


@dataclass(frozen=True)
class DgradInputs:
    """dy [m, n] and the transposed weights w_t [groups, k, n]. The call returns dx [m, k]."""

    dy: Quantized
    w_t: Quantized
    splits: tuple[int, ...]
    out_dtype: torch.dtype


@dataclass(frozen=True)
class WgradInputs:
    """Columnwise copies of dy and x: see `split_columnwise`. The call adds dy_g^T x_g to grad [groups, n, k]."""

    dy: Quantized
    x: Quantized
    grad: torch.Tensor
    splits: tuple[int, ...]


@dataclass(frozen=True)
class LayerFwdInputs:
    """16-bit x [m, k], w [groups, n, k] and bias [groups, n].

    The call takes `is_first`, quantizes the weights if that is true, and returns y.
    """

    x: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor | None
    splits: tuple[int, ...]
    recipe: Recipe


@dataclass(frozen=True)
class LayerStepInputs(LayerFwdInputs):
    """Also dy [m, n]. The call returns (y, dx, dw, db), where dw and db sum the calls since the last `is_first`."""

    dy: torch.Tensor
    grad_dtype: torch.dtype
    seed: int | None = None
    """For dy's stochastic rounding by `quantize_grouped`. A call that draws other bits declares `own_quantizer`."""


class _Grouped(Workload):
    @classmethod
    def why_not(cls, case: Case) -> str | None:
        if case.variant in ("fwd", "layer_fwd"):
            return why_not_summed(case, case.k)
        if case.recipe.dy is None:
            return "this recipe is for inference: it has no format for gradients"
        return why_not_summed(case, case.k) or why_not_summed(case, case.n)

    @property
    def dy_format(self) -> Format:
        return self.formats.dy or self.formats.x

    def x(self) -> torch.Tensor:
        return self.source.draw("x", self.case.m, self.case.k)

    def dy(self) -> torch.Tensor:
        return self.source.draw("dy", self.case.m, self.case.n)

    def w(self) -> torch.Tensor:
        return self.source.draw("w", self.case.groups, self.case.n, self.case.k, size=self.case.k**-0.5)

    def bias(self) -> torch.Tensor | None:
        return self.source.draw("bias", self.case.groups, self.case.n) if self.case.bias else None

    @property
    def grad_dtype(self) -> torch.dtype:
        return DTYPES[self.case.grad_dtype or "fp32"]

    def dy_seed(self, group: int = 0) -> int | None:
        return self.case.seed % 2**31 + group if self.formats.stochastic_rounding else None

    def quantized_rows(
        self, x: torch.Tensor, format: Format, seed: int | None = None, columnwise: bool = False
    ) -> Quantized:
        options: Any = {"columnwise": columnwise, "hadamard": self.formats.hadamard, "seed": seed}
        return quantize_grouped(x, format, self.case.splits, **options, backend="reference")[columnwise]

    def _busy(self) -> list[tuple[int, slice]]:
        return [(group, rows) for group, rows in enumerate(row_ranges(self.case.splits)) if rows.stop > rows.start]

    def exact_y(self, decode: Decode) -> torch.Tensor:
        x, w, bias = self.x(), self.w(), self.bias()
        y = torch.empty(self.case.m, self.case.n, device=self.device)
        for group, rows in self._busy():
            torch.mm(decode(x[rows], self.formats.x), decode(w[group], self.formats.w).T, out=y[rows])
            if bias is not None:
                y[rows] += bias[group]
        return y

    def exact_dx(self, decode: Decode) -> torch.Tensor:
        dy, w = self.dy(), self.w()
        dx = torch.empty(self.case.m, self.case.k, device=self.device)
        for group, rows in self._busy():
            a = decode(dy[rows], self.dy_format, self.dy_seed(group))
            torch.mm(a, decode(w[group].T, self.formats.w).T, out=dx[rows])
        return dx

    def exact_dw(self, decode: Decode) -> torch.Tensor:
        dy, x = self.dy(), self.x()
        dw = torch.zeros(self.case.groups, self.case.n, self.case.k, device=self.device)
        for group, rows in self._busy():
            dw[group] = self._wgrad(dy[rows], x[rows], decode, self.dy_seed(group))
        return dw

    def _wgrad(self, dy: torch.Tensor, x: torch.Tensor, decode: Decode, seed: int | None) -> torch.Tensor:
        left = decode(self._transposed(dy, decode), self.dy_format, None if seed is None else ~seed)
        return left @ decode(self._transposed(x, decode), self.formats.x).T

    def _transposed(self, rows: torch.Tensor, decode: Decode) -> torch.Tensor:
        if self.formats.x.scheme != "nvfp4" or decode is unquantized:
            return rows.T
        padded = F.pad(rows.T, (0, -len(rows) % 16))
        return hadamard(padded) if self.formats.hadamard else padded


class Fwd(_Grouped):
    def make_inputs(self, factor: float = 1.0) -> Any:
        x, w = self.quantized_rows(self.x() * factor, self.formats.x), quantized(self.w(), self.formats.w)
        return FwdInputs(x, w, self.bias(), self.case.splits, self.out_dtype)

    def exact(self, decode: Decode) -> Tensors:
        return {"y": self.exact_y(decode)}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        return row_signs(inputs.x, "y", draw, self.formats.x)

    def biases(self) -> Tensors:
        bias, splits = self.bias(), torch.tensor(self.case.splits, device=self.device)
        return {} if bias is None else {"y": bias.repeat_interleave(splits, 0)}


class Dgrad(_Grouped):
    def make_inputs(self, factor: float = 1.0) -> DgradInputs:
        _, w_t = quantize_dual(self.w(), self.formats.w, backend="reference")
        dy = self.quantized_rows(self.dy() * factor, self.dy_format, self.dy_seed())
        return DgradInputs(dy, w_t, self.case.splits, self.out_dtype)

    def exact(self, decode: Decode) -> Tensors:
        return {"dx": self.exact_dx(decode)}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        return row_signs(inputs.dy, "dx", draw, self.dy_format)


class Wgrad(_Grouped):
    accumulators = ("grad",)

    def make_inputs(self, factor: float = 1.0) -> WgradInputs:
        dy = self.quantized_rows(self.dy() * factor, self.dy_format, self.dy_seed(), columnwise=True)
        x, case = self.quantized_rows(self.x() * factor, self.formats.x, columnwise=True), self.case
        grad = torch.zeros(case.groups, case.n, case.k, dtype=self.grad_dtype, device=self.device)
        return WgradInputs(dy, x, grad, case.splits)

    def exact(self, decode: Decode) -> Tensors:
        return {"dw": self.exact_dw(decode)}

    def reset(self, inputs: Any, expected: Tensors) -> None:
        inputs.grad.copy_(self._start(expected))

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        return {"dw": Result(inputs.grad, self.grad_dtype, start=self._start(expected))}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """A column of dy makes a row of dw. In a columnwise copy of under 16 bits it is a row already."""
        signs = draw(self.case.n)
        return Signs([(inputs.dy, signs.T if self.dy_format.bits == 16 else signs)], {"dw": signs})

    def totals(self, inputs: Any) -> Tensors:
        return {"dw": inputs.grad}

    def _start(self, expected: Tensors) -> torch.Tensor:
        """Large enough that overwriting shows, and small enough not to round the product away."""
        start = (expected["dw"] / 2).to(self.grad_dtype)
        start[[group for group, rows in enumerate(self.case.splits) if not rows]] = 1
        return start


class LayerFwd(Fwd):
    """With no microbatches, as in inference, the weights are quantized before the timing."""

    def make_inputs(self, factor: float = 1.0) -> Any:
        w = self.w().mul_(factor if self.case.microbatches else 1)
        return LayerFwdInputs(self.x().mul_(factor), w, self.bias(), self.case.splits, self.formats)

    def exact(self, decode: Decode) -> Tensors:
        return super().exact(with_margin(decode, self.formats.margin))

    def begin(self, call: Callable[..., Any]) -> None:
        # A delayed scale fits the weights only once it has seen them.
        for _ in range(bool(self.formats.amax_history) + (not self.case.microbatches)):
            call(True)

    def run(self, call: Callable[..., Any], steps: int) -> Any:
        for step in range(steps - 1):
            call(step == 0)
        return call(steps == 1 and bool(self.case.microbatches))


class LayerStep(LayerFwd):
    def make_inputs(self, factor: float = 1.0) -> LayerStepInputs:
        forward = vars(super().make_inputs(factor))
        return LayerStepInputs(**forward, dy=self.dy().mul_(factor), grad_dtype=self.grad_dtype, seed=self.dy_seed())

    def exact(self, decode: Decode) -> Tensors:
        decode = with_margin(decode, self.formats.margin)
        results = {"y": self.exact_y(decode), "dx": self.exact_dx(decode), "dw": self.exact_dw(decode)}
        if self.case.bias:
            results["db"] = torch.stack([part.float().sum(0) for part in self.dy().split(self.case.splits)])
        return results

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        y, dx, dw, db = returned if isinstance(returned, tuple | list) and len(returned) == 4 else [returned] * 4
        gradients = {"dw": dw, "db": db} if self.case.bias else {"dw": dw}
        summed = {name: Result(value, self.grad_dtype, additions=steps) for name, value in gradients.items()}
        return {"y": Result(y, self.out_dtype), "dx": Result(dx, self.out_dtype), **summed}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        """A token that is negated in both x and dy leaves dw as it was, so dy has one more sign, for all tokens."""
        of_x, of_dw = draw(self.case.m), draw(1)
        of_dy, rounds_anew = of_x * of_dw, self.formats.hadamard or self.formats.stochastic_rounding
        return Signs([(inputs.x, of_x), (inputs.dy, of_dy)], {"y": of_x, "dx": of_dy, "dw": of_dw}, rounds_anew)

    def some_rows(self, inputs: Any, returned: Any, steps: int, expected: Tensors, rows: Rows) -> Mapping[str, Result]:
        """db does not follow from the signs."""
        results = super().some_rows(inputs, returned, steps, expected, rows)
        return {name: result for name, result in results.items() if name != "db"}


WORKLOADS: Mapping[str, type[Workload]] = {
    "fwd": Fwd,
    "dgrad": Dgrad,
    "wgrad": Wgrad,
    "layer_fwd": LayerFwd,
    "layer_step": LayerStep,
}

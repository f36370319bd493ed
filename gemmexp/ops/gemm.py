"""The gemm op: y[m, n] = x[m, k] w[n, k]^T + bias[n]."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gemmexp.ops.workload import (
    Decode,
    Draw,
    Signs,
    Tensors,
    Workload,
    decoded,
    is_lopsided,
    quantized,
    with_margin,
)
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized, Recipe
from gemmexp_kernels.spec import LONGEST_INTEGER_K


@dataclass(frozen=True)
class MatmulInputs:
    """x [m, k], w [n, k] and bias [n]. The call returns y."""

    x: Quantized
    w: Quantized
    bias: torch.Tensor | None
    out_dtype: torch.dtype


@dataclass(frozen=True)
class LayerInputs:
    """16-bit x, which the call quantizes. It returns y in x's type."""

    x: torch.Tensor
    w: Quantized
    bias: torch.Tensor | None
    recipe: Recipe


def why_not_summed(case: Case, length: int) -> str | None:
    """Why the case's formats cannot hold a K of this length."""
    if case.recipe.x.scheme == "integer" and length > LONGEST_INTEGER_K:
        return f"integer sums of more than {LONGEST_INTEGER_K} terms can overflow"
    return case.recipe.w.why_not(length)


def row_signs(operand: torch.Tensor | Quantized, result: str, draw: Draw, format: Format) -> Signs:
    """For a result each of whose rows comes from that row of the operand, which is in `format` or is to be."""
    signs = draw(operand.shape[0])
    return Signs([(operand, signs)], {result: signs}, isinstance(operand, torch.Tensor) and is_lopsided(format))


class Matmul(Workload):
    @classmethod
    def why_not(cls, case: Case) -> str | None:
        return why_not_summed(case, case.k)

    @property
    def is_lossless(self) -> bool:
        return self.formats.x == self.formats.w == Format(self.case.out_dtype) and not self.formats.margin

    def forget(self) -> None:
        super().forget()
        vars(self).pop("_quantized_w", None)

    def x(self) -> torch.Tensor:
        return self.source.draw("x", self.case.m, self.case.k)

    def w(self) -> torch.Tensor:
        return self.source.draw("w", self.case.n, self.case.k, size=self.case.k**-0.5)

    def bias(self) -> torch.Tensor | None:
        return self.source.draw("bias", 1, self.case.n)[0] if self.case.bias else None

    @functools.cached_property
    def _quantized_w(self) -> Quantized:
        return quantized(self.w(), self.formats.w)

    def _parameters(self) -> tuple[Quantized, torch.Tensor | None]:
        """The weights and the bias, in memory of their own. The format is shared, since plans are looked up by it."""
        return copy.deepcopy(self._quantized_w, {id(self.formats.w): self.formats.w}), self.bias()

    def make_inputs(self, factor: float = 1.0) -> Any:
        return MatmulInputs(quantized(self.x().mul_(factor), self.formats.x), *self._parameters(), self.out_dtype)

    def exact(self, decode: Decode) -> Tensors:
        w = self._quantized_w.dequantize() if decode is decoded else decode(self.w(), self.formats.w)
        y, bias = self._activations(self.x(), decode) @ w.T, self.bias()
        return {"y": y if bias is None else y + bias}

    def _activations(self, x: torch.Tensor, decode: Decode) -> torch.Tensor:
        return decode(x, self.formats.x)

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        return row_signs(inputs.x, "y", draw, self.formats.x)

    def biases(self) -> Tensors:
        return {} if (bias := self.bias()) is None else {"y": bias[None]}


class Layer(Matmul):
    def _activations(self, x: torch.Tensor, decode: Decode) -> torch.Tensor:
        return with_margin(decode, self.formats.margin)(x, self.formats.x)

    def make_inputs(self, factor: float = 1.0) -> LayerInputs:
        return LayerInputs(self.x().mul_(factor), *self._parameters(), self.formats)


WORKLOADS: Mapping[str, type[Workload]] = {"matmul": Matmul, "layer": Layer}

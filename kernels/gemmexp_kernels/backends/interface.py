"""What a backend of the GEMMs must answer, and the tensors that its launches get."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from gemmexp_kernels.quantized import Quantized, row_scales
from gemmexp_kernels.sparse_matrix import Matrix
from gemmexp_kernels.spec import Config, GemmSpec, Problem
from gemmexp_kernels.splits import Splits


class Operands(NamedTuple):
    """Of a dense or grouped GEMM. A K-grouped one's a and b are columnwise copies."""

    a: Quantized
    b: Quantized
    out: torch.Tensor
    splits: Splits | None = None
    """For a GPU's backends, contiguous int32 on the device."""
    bias: torch.Tensor | None = None
    """Contiguous [n] or [groups, n]."""
    gathered_scales: tuple[torch.Tensor | None, torch.Tensor | None] | None = None
    """The row scales, where a and b do not have them in that form."""

    def row_scales(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Of a `row_scaled` spec's a and b: [rows] or [groups, rows], perhaps expanded."""
        return self.gathered_scales or (row_scales(self.a), row_scales(self.b))


class QuantizingOperands(NamedTuple):
    """Of a dense GEMM whose spec has a `source`. x and the bias are contiguous."""

    x: torch.Tensor
    w: Quantized
    out: torch.Tensor
    bias: torch.Tensor | None = None


class SparseOperands(NamedTuple):
    """out = a[m, k] b[k, n], of which one is a `Matrix`."""

    a: torch.Tensor | Matrix
    b: torch.Tensor | Matrix
    out: torch.Tensor | Matrix


class ExpertOperands(NamedTuple):
    """Of an M-grouped GEMM with an `ActivationEpilogue`. All but b and the scales are contiguous."""

    a: Quantized
    b: Quantized
    out: torch.Tensor
    splits: torch.Tensor
    bias: torch.Tensor | None = None
    tokens: torch.Tensor | None = None
    """The row of a for each row of `out`, if the GEMM gathers."""
    pre: torch.Tensor | None = None
    by_block: torch.Tensor | None = None
    """[blocks of 128 columns, ...] in fp32: the scales of `out`, or the parts of the router weights' gradient."""
    choices: torch.Tensor | None = None
    router: torch.Tensor | None = None
    weighted: torch.Tensor | None = None


Launcher = Callable[[Any], None]
"""Runs one spec and problem on one kind of operands above, which differ only in address from call to call."""


class GemmBackend(Protocol):
    def candidates(self, spec: GemmSpec) -> Sequence[Config[Any]]:
        """The configs that exist for the spec's formats and schedule."""

    def why_not(self, spec: GemmSpec, config: Config[Any], problem: Problem, device: torch.device) -> str | None:
        """Why a candidate cannot run this call; None if it can."""

    def cost(self, spec: GemmSpec, config: Config[Any], problem: Problem, device: torch.device) -> float:
        """Orders one problem's candidates: the least is expected to be the fastest."""

    def build(self, spec: GemmSpec, config: Config[Any], problem: Problem, device: torch.device) -> Launcher:
        """May compile, and may be called from several threads at once."""

"""The gradients of a grouped layer's parameters."""

from dataclasses import dataclass

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format
from gemmexp_kernels.matmul.api import grouped_wgrad
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits, row_ranges


@dataclass(frozen=True)
class WeightGradient:
    """Where one goes: `out` is [groups, out, in] or, if `transposed`, [groups, in, out]. One matrix is one group."""

    out: torch.Tensor
    accumulate: bool = False
    transposed: bool = False

    def write(self, dy: Quantized, x: Quantized, splits: Splits, backend: Backend) -> None:
        """From the columnwise copies."""
        left, right = (x, dy) if self.transposed else (dy, x)
        out = self.out[None] if self.out.ndim == 2 else self.out
        grouped_wgrad(left, right, splits, out, accumulate=self.accumulate, backend=backend)


def bias_gradient(dy: torch.Tensor, splits: Splits, format: Format, backend: Backend) -> torch.Tensor:
    """Each group's column sums, in fp32."""
    if not len(dy):
        return dy.new_zeros(len(splits), dy.shape[1], dtype=torch.float32)
    if backends.choose_memory_bound(backend, dy.device, format) == "reference":
        return torch.stack([dy[rows].sum(0, dtype=torch.float32) for rows in row_ranges(splits)])
    from gemmexp_kernels.column_sums import column_sums

    with backends.on(dy.device):
        return column_sums(dy, splits)

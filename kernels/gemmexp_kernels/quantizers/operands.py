"""A layer's grouped activations and output gradients, quantized as its recipe says."""

from dataclasses import dataclass
from typing import Any

import torch

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format, Recipe
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers.api import quantize_grouped
from gemmexp_kernels.quantizers.scaled import cast
from gemmexp_kernels.splits import Splits


@dataclass(frozen=True)
class RowQuantizer:
    """For one call, on one operand."""

    format: Format
    recipe: Recipe
    backend: Backend
    state: list[torch.Tensor] | None = None
    """That of a DelayedScaling. Without it, scales come from the data."""
    seed: int | torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, splits: Splits, columnwise: bool) -> tuple[Quantized, Any]:
        """As `quantize_grouped`."""
        if self.state:
            made = cast(x.detach(), self.format, columnwise, self.state, self.recipe.margin, splits, self.backend)
            return made if columnwise else (made, None)
        hadamard, seed, backend = self.recipe.hadamard, self.seed, self.backend
        return quantize_grouped(
            x, self.format, splits, columnwise=columnwise, hadamard=hadamard, seed=seed, backend=backend
        )

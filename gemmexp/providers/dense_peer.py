"""The gemm variants for a peer that has a GEMM but no quantizer. Its `layer` uses ours, in the timed call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.providers.base import Prepared, Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import DelayedScaling, Format, Quantized, Recipe, quantize
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import DTYPES, copy_into
from gemmexp_kernels.quantizers.api import quantize_into


@dataclass(frozen=True)
class PeerGemm:
    """A peer's GEMM, with the weights already in its layout."""

    multiply: Callable[[Quantized], Any]
    """From the activations to y, or to rows of which y's are the first."""
    staging: Quantized | None = None
    """Where the activations must be, if their strides or padding matter: m rows or more. `multiply` gets all of it."""
    emulated: bool = False
    own_quantizer: bool = False

    def prepared(self, call: Callable[[], Any], m: int) -> Prepared:
        return Prepared(call, unpack=lambda y: y[:m], emulated=self.emulated, own_quantizer=self.own_quantizer)


class DensePeer(Provider, ABC):
    @abstractmethod
    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        """The ways worth trying, by name."""

    def gemm_matmul(self, case: Case, inputs: MatmulInputs) -> dict[str, Prepared]:
        gemms = self.dense_gemms(case, inputs.w, inputs.bias, inputs.out_dtype)
        return {name: prepare_matmul(gemm, inputs.x) for name, gemm in gemms.items()}

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> dict[str, Prepared]:
        gemms = self.dense_gemms(case, inputs.w, inputs.bias, inputs.x.dtype)
        return {name: prepare_layer(gemm, inputs.x, inputs.recipe) for name, gemm in gemms.items()}


def biased(y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """In place, for a GEMM that takes no bias."""
    return y if bias is None else y.add_(bias)


def column_scaled_zeros(rows: int, columns: int, format: Format, device: torch.device) -> Quantized:
    """A staging buffer. Its scales, if it has any, are for blocks of 128, column-major and not padded."""
    codes = torch.zeros(rows, columns, dtype=DTYPES[format.element], device=device)
    scales = None if format.bits == 16 else torch.ones(-(-columns // BLOCK), rows, device=device).T
    return Quantized(codes, scales, format)


def activation_quantizer(recipe: Recipe, device: torch.device, backend: Any = "auto") -> Callable[[Any], Quantized]:
    if recipe.amax_history:
        options = {"amax_history": recipe.amax_history, "margin": recipe.margin}
        return DelayedScaling(recipe.x, **options, backend=backend, device=device)
    return lambda x: quantize(x, recipe.x, backend=backend)


def prepare_matmul(gemm: PeerGemm, x: Quantized) -> Prepared:
    staging, m = gemm.staging, x.shape[0]
    operand = x if staging is None else staging
    prepared = gemm.prepared(lambda: gemm.multiply(operand), m)
    return prepared if staging is None else replace(prepared, reload=lambda: copy_into(x, staging[:m]))


def prepare_layer(gemm: PeerGemm, x: torch.Tensor, recipe: Recipe) -> Prepared:
    staging, quantizer = gemm.staging, activation_quantizer(recipe, x.device)
    real = None if staging is None else staging[: len(x)]

    def call() -> Any:
        if staging is None or real is None:
            return gemm.multiply(quantizer(x))
        if recipe.amax_history or recipe.x.bits == 16:
            copy_into(quantizer(x), real)
        else:
            quantize_into(x, real, None)
        return gemm.multiply(staging)

    return gemm.prepared(call, len(x))

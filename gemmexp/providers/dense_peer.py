"""The gemm variants for a peer that has a product but no quantizer. Its `layer` uses ours, in the timed call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.providers.base import Prepared, Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import DelayedScaling, Quantized, Recipe, quantize
from gemmexp_kernels.quantized import copy_into
from gemmexp_kernels.quantizers.api import quantize_into


@dataclass(frozen=True)
class Product:
    """A peer's product, with the weights already in its layout."""

    multiply: Callable[[Quantized], Any]
    """From the activations to y, or to rows of which y's are the first."""
    room: Quantized | None = None
    """Where the activations must be, if their strides or padding matter: m rows or more. `multiply` gets all of it."""
    emulated: bool = False
    own_quantizer: bool = False

    def prepared(self, call: Callable[[], Any], m: int) -> Prepared:
        return Prepared(call, unpack=lambda y: y[:m], emulated=self.emulated, own_quantizer=self.own_quantizer)


class DensePeer(Provider, ABC):
    @abstractmethod
    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        """The ways worth trying, by name."""

    def gemm_matmul(self, case: Case, inputs: MatmulInputs) -> dict[str, Prepared]:
        products = self.dense_products(case, inputs.w, inputs.bias, inputs.out_dtype)
        return {name: prepare_matmul(product, inputs.x) for name, product in products.items()}

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> dict[str, Prepared]:
        products = self.dense_products(case, inputs.w, inputs.bias, inputs.x.dtype)
        return {name: prepare_layer(product, inputs.x, inputs.recipe) for name, product in products.items()}


def activation_quantizer(recipe: Recipe, device: torch.device, backend: Any = "auto") -> Callable[[Any], Quantized]:
    if recipe.amax_history:
        options = {"amax_history": recipe.amax_history, "margin": recipe.margin}
        return DelayedScaling(recipe.x, **options, backend=backend, device=device)
    return lambda x: quantize(x, recipe.x, backend=backend)


def prepare_matmul(product: Product, x: Quantized) -> Prepared:
    room, m = product.room, x.shape[0]
    operand = x if room is None else room
    prepared = product.prepared(lambda: product.multiply(operand), m)
    return prepared if room is None else replace(prepared, reload=lambda: copy_into(x, room[:m]))


def prepare_layer(product: Product, x: torch.Tensor, recipe: Recipe) -> Prepared:
    room, quantizer = product.room, activation_quantizer(recipe, x.device)
    real = None if room is None else room[: len(x)]

    def call() -> Any:
        if room is None or real is None:
            return product.multiply(quantizer(x))
        if recipe.amax_history or recipe.x.bits == 16:
            copy_into(quantizer(x), real)
        else:
            quantize_into(x, real, None)
        return product.multiply(room)

    return product.prepared(call, len(x))

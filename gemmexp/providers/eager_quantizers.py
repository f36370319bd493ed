"""The quantize variants as PyTorch operations, which the torch provider runs eagerly and inductor compiles."""

from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.quantize import QuantizeInputs, RingInputs
from gemmexp.providers.base import Prepared, Provider
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized
from gemmexp_kernels.quantized import DTYPES
from gemmexp_kernels.quantizers import reference


class EagerQuantizers(Provider):
    def wrap(self, call: Callable[[], Any]) -> Prepared:
        return Prepared(call)

    def quantize_plain(self, case: Case, inputs: QuantizeInputs) -> Prepared:
        return self.wrap(lambda: _plain(inputs))

    def quantize_dual(self, case: Case, inputs: QuantizeInputs) -> Prepared:
        def call() -> tuple[Quantized, Quantized]:
            first, x_t = _plain(inputs), inputs.x.T
            if inputs.multiplier is not None:
                return first, Quantized(first.codes.T.contiguous(), first.scales, inputs.format)
            return first, reference.quantize(
                reference.hadamard(x_t) if inputs.hadamard else x_t.contiguous(), inputs.format
            )

        return self.wrap(call)

    def quantize_ring(self, case: Case, inputs: RingInputs) -> Prepared:
        ring = reference.Ring(inputs.history, inputs.position, inputs.position, inputs.margin)

        def call() -> Quantized:
            cast = _cast(inputs.x, inputs.format, inputs.multiplier)
            reference.update_rings(ring, inputs.multiplier, _amax(inputs.x), inputs.format)
            return cast

        return self.wrap(call)


def _plain(inputs: QuantizeInputs) -> Quantized:
    if inputs.multiplier is None or inputs.amax is None:
        return reference.quantize(inputs.x, inputs.format)
    inputs.amax.clamp_min_(_amax(inputs.x))
    return _cast(inputs.x, inputs.format, inputs.multiplier)


def _amax(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax().float()


def _cast(x: torch.Tensor, format: Format, multiplier: torch.Tensor) -> Quantized:
    codes = (x * multiplier).clamp_(-format.largest, format.largest).to(DTYPES[format.element])
    return Quantized(codes, multiplier.reciprocal().view(1, 1), format)

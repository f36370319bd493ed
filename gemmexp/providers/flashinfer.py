"""FlashInfer's block-scaled FP8 GEMM on Hopper, which swaps its operands under 32 rows, and its kernel for decode."""

import functools
import importlib
import inspect
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp.providers.requirements import needs
from gemmexp.spec.case import Case
from gemmexp_kernels import Quantized, backends
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import allocate

_MOST_DECODE_ROWS = 24


class FlashInfer(DensePeer):
    def version(self) -> str | None:
        return importlib.import_module("flashinfer").__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = [] if backends.capability(device) == (9, 0) else ["a GPU of compute capability 9.0"]
        try:
            _gemm()
        except (ImportError, AttributeError) as error:
            missing.append(f"FlashInfer: pip install flashinfer-python ({error})")
        return needs(missing)

    def why_not(self, case: Case) -> str | None:
        x, w = case.recipe.x, case.recipe.w
        if x.scheme != "block" or (x.element, w.element, case.out_dtype) != ("e4m3", "e4m3", "bf16"):
            return f"FlashInfer's GEMM for Hopper multiplies e4m3 in blocks of {BLOCK} into bf16"
        return f"FlashInfer needs N to be a multiple of 64, and K of {BLOCK}" if case.n % 64 or case.k % BLOCK else None

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        # It ignores the strides of x's scales, and reads them as `allocate` lays them out.
        gemm, room = _gemm(), allocate((case.m, case.k), case.recipe.x, w.device)
        return {"deepgemm": Product(lambda x: _multiply(gemm, x.codes, x.scales, w, bias), room)}

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> dict[str, Prepared]:
        ways, gemm = super().gemm_layer(case, inputs), _gemm()
        if case.recipe.x.scale != "fp32":
            return ways
        forms = {"own_quantizer": gemm}
        if "backend" in inspect.signature(gemm).parameters:
            forms = {"own_quantizer": functools.partial(gemm, backend="deepgemm")}
            if case.m <= _MOST_DECODE_ROWS:
                forms["decode"] = functools.partial(gemm, backend="specialized")
        for name, form in forms.items():
            call = functools.partial(_multiply, form, inputs.x, None, inputs.w, inputs.bias)
            ways[name] = Prepared(call, own_quantizer=True)
        return ways


def _gemm() -> Any:
    return importlib.import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90


def _multiply(
    gemm: Any, x: torch.Tensor, scales: torch.Tensor | None, w: Quantized, bias: torch.Tensor | None
) -> torch.Tensor:
    """With no `scales`, x is in bf16 and FlashInfer quantizes it."""
    y = gemm(x, w.codes, scales, w.scales)
    return y if bias is None else y.add_(bias)

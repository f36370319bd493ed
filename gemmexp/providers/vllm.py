"""vLLM's CUTLASS products on Hopper."""

import importlib
from typing import Any

import torch
from torch.torch_version import TorchVersion

from gemmexp.planning.case import Case
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp_kernels import Quantized, backends
from gemmexp_kernels.formats import BLOCK


class Vllm(DensePeer):
    def version(self) -> str:
        return importlib.import_module("vllm").__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        missing = [] if backends.capability(device) == (9, 0) else ["a GPU of compute capability 9.0"]
        try:
            importlib.import_module("vllm._custom_ops")
        except ImportError as error:
            missing.append(f"vLLM: pip install vllm, which brings its own version of torch ({error})")
        return "needs " + ", and ".join(missing) if missing else None

    def why_not(self, case: Case) -> str | None:
        x, w = case.recipe.x, case.recipe.w
        if x.element != w.element or x.element not in ("e4m3", "int8") or x.scheme == "mx":
            return "vLLM's cutlass_scaled_mm multiplies e4m3 by e4m3 or int8 by int8, with fp32 scales"
        if x.scheme in ("tensor", "row") and not case.recipe.fast_accumulation:
            return "vLLM keeps the whole FP8 sum in the tensor cores, so it needs recipe.fast_accumulation=true"
        multiple = BLOCK if x.scheme == "block" else 16
        if case.n % 16 or case.k % multiple:
            return f"vLLM's CUTLASS kernels need N to be a multiple of 16, and K of {multiple}"
        return None

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        assert w.scales is not None
        scaled_mm = importlib.import_module("vllm._custom_ops").cutlass_scaled_mm
        codes, scales = w.codes.contiguous().T, w.scales.contiguous().T
        bias = None if bias is None else bias.to(out_dtype)
        if w.format.scheme != "block":
            return {"cutlass": Product(lambda x: scaled_mm(x.codes, codes, x.scales, scales, out_dtype, bias))}

        def multiply(x: Any) -> torch.Tensor:
            y = scaled_mm(x.codes, codes, x.scales, scales, out_dtype)
            return y if bias is None else y.add_(bias)

        ways = {"cutlass": Product(multiply, block_room(case, w, case.m + -case.m % 4))}
        # Older versions take only multiples of 4 rows.
        if case.m % 4 and TorchVersion(self.version()) >= "0.35":
            ways["unpadded"] = Product(multiply, block_room(case, w, case.m))
        return ways


def block_room(case: Case, w: Quantized, rows: int) -> Quantized:
    """Activations as CUTLASS's block-scaled kernels read them: the scales are column-major, with no gaps."""
    scales = torch.ones(case.k // BLOCK, rows, device=w.device).T
    return Quantized(w.codes.new_zeros(rows, case.k), scales, case.recipe.x)

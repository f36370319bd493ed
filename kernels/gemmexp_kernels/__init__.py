"""Low-precision quantizers and matrix multiplications for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemmexp_kernels.formats import Format, Recipe

if TYPE_CHECKING:
    from gemmexp_kernels.columnwise import split_columnwise
    from gemmexp_kernels.conversion import convert
    from gemmexp_kernels.matmul.api import gemm, grouped_gemm, grouped_wgrad
    from gemmexp_kernels.nn import Experts, GroupedLinear, Linear
    from gemmexp_kernels.packed import Packed, prepack
    from gemmexp_kernels.precompile import warm_up
    from gemmexp_kernels.quantized import Quantized
    from gemmexp_kernels.quantizers.api import quantize, quantize_dual, quantize_grouped
    from gemmexp_kernels.quantizers.scaled import DelayedScaling, quantize_scaled

__all__ = [
    "DelayedScaling",
    "Experts",
    "Format",
    "GroupedLinear",
    "Linear",
    "Packed",
    "Quantized",
    "Recipe",
    "convert",
    "gemm",
    "grouped_gemm",
    "grouped_wgrad",
    "prepack",
    "quantize",
    "quantize_dual",
    "quantize_grouped",
    "quantize_scaled",
    "split_columnwise",
    "warm_up",
]

# Imported on first use, so that formats can be validated without loading torch.
_EXPORTS = {
    "nn": ("Experts", "GroupedLinear", "Linear"),
    "conversion": ("convert",),
    "matmul.api": ("gemm", "grouped_gemm", "grouped_wgrad"),
    "packed": ("Packed", "prepack"),
    "precompile": ("warm_up",),
    "quantized": ("Quantized",),
    "quantizers.api": ("quantize", "quantize_dual", "quantize_grouped"),
    "columnwise": ("split_columnwise",),
    "quantizers.scaled": ("DelayedScaling", "quantize_scaled"),
}


def __getattr__(name: str) -> Any:
    if name == "sparse":
        return import_module(f"{__name__}.sparse")
    for module, names in _EXPORTS.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

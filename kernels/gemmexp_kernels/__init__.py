"""Low-precision quantizers and matrix multiplications for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemmexp_kernels.formats import Format, Recipe

if TYPE_CHECKING:
    from gemmexp_kernels.grouped.api import grouped_gemm, grouped_wgrad
    from gemmexp_kernels.nn import GroupedLinear
    from gemmexp_kernels.quantized import Quantized
    from gemmexp_kernels.quantizers.api import quantize, quantize_dual, quantize_grouped
    from gemmexp_kernels.quantizers.columnwise import split_columnwise

__all__ = [
    "Format",
    "GroupedLinear",
    "Quantized",
    "Recipe",
    "grouped_gemm",
    "grouped_wgrad",
    "quantize",
    "quantize_dual",
    "quantize_grouped",
    "split_columnwise",
]

# Imported on first use, so that formats can be validated without loading torch.
_EXPORTS = {
    "grouped.api": ("grouped_gemm", "grouped_wgrad"),
    "nn": ("GroupedLinear",),
    "quantized": ("Quantized",),
    "quantizers.api": ("quantize", "quantize_dual", "quantize_grouped"),
    "quantizers.columnwise": ("split_columnwise",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

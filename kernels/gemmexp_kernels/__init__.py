"""Low-precision quantizers and matrix multiplications for PyTorch."""

from gemmexp_kernels.formats import Format, Recipe

__all__ = ["Format", "Recipe"]

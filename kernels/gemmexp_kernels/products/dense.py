"""The public dense product."""

import torch

from gemmexp_kernels import traced
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.products import dispatch
from gemmexp_kernels.quantized import Quantized


def gemm(
    x: Quantized,
    w: Quantized,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accumulation: bool = False,
    backend: Backend = "auto",
) -> torch.Tensor:
    """y[m, n] = x[m, k] w[n, k]^T + bias[n]. Not differentiable.

    FP8 sums go to fp32 after every 128 terms. With one scale for each tensor or row, `fast_accumulation` leaves
    the whole sum in the tensor cores' narrower accumulator instead.
    """
    multiply = traced.multiply if torch.compiler.is_compiling() else dispatch.multiply
    return multiply(x, w, None, bias, out_dtype, fast_accumulation, backend)

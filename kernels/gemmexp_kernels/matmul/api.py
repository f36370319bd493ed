"""The public dense and grouped GEMMs. None is differentiable: `GroupedLinear` is.

All take `config`, the id of a config to use in place of the fastest known, and `sm_margin`, a number of SMs to leave
free for the kernels of other streams.
"""

import torch

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.matmul import eager, operators
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


def gemm(
    x: Quantized,
    w: Quantized,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """y[m, n] = x[m, k] w[n, k]^T + bias[n], in `out`, or else in a new tensor of `out_dtype`, by default bf16.

    FP8 accumulators are promoted to fp32 after every 128 of K. With one scale for each tensor or row,
    `fast_accumulation` leaves all of K in the tensor cores' narrower accumulator instead.
    """
    multiply = operators.multiply if torch.compiler.is_compiling() else eager.multiply
    return multiply(x, w, None, bias, out, out_dtype, fast_accumulation, backend, config, sm_margin)


def grouped_gemm(
    x: Quantized,
    w: Quantized,
    splits: Splits,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """y[m, n] = x[m, k] w[g, n, k]^T + bias[g, n], where group g has the next `splits[g]` rows of x.

    For the input gradient, pass dy and the transposed weights from `quantize_dual`. The rest is as in `gemm`.
    """
    if splits is None:
        raise ValueError("splits must count each group's rows; for one matrix of weights, use gemm")
    multiply = operators.multiply if torch.compiler.is_compiling() else eager.multiply
    return multiply(x, w, splits, bias, out, out_dtype, fast_accumulation, backend, config, sm_margin)


def grouped_wgrad(
    dy: Quantized,
    x: Quantized,
    splits: Splits,
    out: torch.Tensor,
    *,
    accumulate: bool = True,
    backend: Backend = "auto",
    config: str | None = None,
    sm_margin: int = 0,
) -> torch.Tensor:
    """Adds dy_g^T x_g to out[g, n, k], or with `accumulate=False` overwrites it. Returns `out`.

    dy [m, n] and x [m, k] are the columnwise copies from `quantize_grouped`. FP8 is promoted after every 128 rows.
    """
    wgrad = operators.wgrad if torch.compiler.is_compiling() else eager.wgrad
    wgrad(dy, x, splits, out, accumulate, backend, config, sm_margin)
    return out

"""The public grouped products. Neither is differentiable: `GroupedLinear` is."""

import torch

from gemmexp_kernels import backends, traced
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.products import dispatch, hopper_fit
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers.columnwise import checked_splits
from gemmexp_kernels.splits import Splits


def grouped_gemm(
    x: Quantized,
    w: Quantized,
    splits: Splits,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accumulation: bool = False,
    backend: Backend = "auto",
) -> torch.Tensor:
    """y[m, n] = x[m, k] w[g, n, k]^T + bias[g, n], where group g has the next `splits[g]` rows of x.

    For the input gradient, pass dy and the transposed weights from `quantize_dual`.
    """
    if torch.compiler.is_compiling():
        return traced.multiply(x, w, splits, bias, out_dtype, fast_accumulation, backend)
    if splits is None:
        raise ValueError("splits must count each group's rows; for one matrix of weights, use gemm")
    return dispatch.multiply(x, w, splits, bias, out_dtype, fast_accumulation, backend)


def grouped_wgrad(
    dy: Quantized,
    x: Quantized,
    splits: Splits,
    out: torch.Tensor,
    *,
    accumulate: bool = True,
    backend: Backend = "auto",
) -> torch.Tensor:
    """Adds dy_g^T x_g to out[g, n, k], or with `accumulate=False` overwrites it. Returns `out`.

    dy [m, n] and x [m, k] are the columnwise copies from `quantize_grouped`.
    """
    if torch.compiler.is_compiling():
        return traced.grouped_wgrad(dy, x, splits, out, accumulate, backend)
    dispatch.check_operands(dy, x, "dy and x")
    if not (dy.format.block == x.format.block == (1, BLOCK) or (dy.format == x.format and x.format.bits == 16)):
        raise ValueError(f"dy and x need one 16-bit type, or blocks of (1, {BLOCK}), not {dy.format} and {x.format}")
    splits = checked_splits(x, checked_splits(dy, splits, None), None)
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy and x must come from the same rows, but are {list(dy.shape)} and {list(x.shape)}")
    dispatch.check_float(out, "out", (len(splits), dy.shape[1], x.shape[1]), x.device)
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is an expanded tensor, whose elements share memory")
    if x.shape[0] == 0 or not out.numel():
        return out if accumulate else out.zero_()
    chosen = backends.choose(backend, x.device, x.format, hopper_fit.why_not_wgrad(dy, x, out))
    with backends.on(x.device):
        dispatch.implementation(chosen).wgrad(dy, x, splits, out.detach(), accumulate)
    return out

"""The public grouped products. Neither is differentiable: `GroupedLinear` is."""

import torch

from gemmexp_kernels import backends, traced
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.products import dispatch, hopper_fit, reference
from gemmexp_kernels.products.options import pair
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.quantizers.columnwise import checked_splits, group_factors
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

    dy [m, n] and x [m, k] are the columnwise copies from `quantize_grouped`. FP8 sums go to fp32 every 128 terms.
    """
    if torch.compiler.is_compiling():
        return traced.grouped_wgrad(dy, x, splits, out, accumulate, backend)
    dispatch.check_operands(dy, x, "dy and x")
    if reason := _why_not_summed(dy.format, x.format):
        raise ValueError(reason)
    splits = checked_splits(x, checked_splits(dy, splits))
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy and x must come from the same rows, but are {list(dy.shape)} and {list(x.shape)}")
    dispatch.check_float(out, "out", (len(splits), dy.shape[1], x.shape[1]), x.device)
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is an expanded tensor, whose elements share memory")
    if x.shape[0] == 0 or not out.numel():
        return out if accumulate else out.zero_()
    if backends.choose(backend, x.device, x.format) == "reference":
        reference.wgrad(dy, x, splits, out.detach(), accumulate)
        return out
    with backends.on(x.device):
        counts = split_rules.on_device(splits, x.device)
        factors = pair(group_factors(dy, counts), group_factors(x, counts))
        if dispatch.is_widened(x.format):
            from gemmexp_kernels.products.widen import widen_columnwise

            dy, x, counts = widen_columnwise(dy), widen_columnwise(x), split_rules.tiles_of(counts, BLOCK) * BLOCK
        chosen = backends.choose(backend, x.device, x.format, hopper_fit.why_not_wgrad(dy, x, out))
        dispatch.implementation(chosen).wgrad(dy, x, counts, factors, out.detach(), accumulate)
    return out


def _why_not_summed(dy: Format, x: Format) -> str | None:
    if dy.block != x.block or (x.bits == 16 and dy != x):
        return f"dy and x need one 16-bit type or the same blocks, not {dy.name} and {x.name}"
    if "integer" in (dy.scheme, x.scheme) or (isinstance(x.block, tuple) and x.block[0] > 1):
        return f"{dy.name} and {x.name} are not formats of a columnwise copy from quantize_grouped"
    return None

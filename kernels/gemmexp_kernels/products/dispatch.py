"""Checks a product's arguments, and hands it to a backend in a form that the backend has an instruction for."""

import functools
import math
from importlib import import_module
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format, why_not_multiplied
from gemmexp_kernels.products import hopper_fit, reference, repeats
from gemmexp_kernels.products.options import Options, pair
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, describe, row_factors
from gemmexp_kernels.splits import Splits

LONGEST_INTEGER_SUM = 2**31 // 128**2 - 1
_FEW_ROWS = 128
"""With more of them in a group, widening int4 activations once beats widening them in each of Hopper's tiles."""
_MODULES = {"hopper": "on_hopper", "triton": "portable"}


def multiply(
    x: Quantized,
    w: Quantized,
    splits: Splits | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
    backend: Backend,
) -> torch.Tensor:
    """Dense if there are no splits."""
    call = x, w, splits, bias, (out_dtype, fast, backend)
    if isinstance(x, Quantized) and isinstance(w, Quantized) and (repeated := repeats.repeat(*call)) is not None:
        return repeated
    check_operands(x, w, "x and w")
    x_shape, w_shape, device = x.shape, w.shape, x.device
    if len(x_shape) != 2 or len(w_shape) != (2 if splits is None else 3) or x_shape[1] != w_shape[-1]:
        wanted = "[n, k]" if splits is None else "[groups, n, k]"
        raise ValueError(f"x and w must be [m, k] and {wanted}, not {list(x_shape)} and {list(w_shape)}")
    if reason := _why_not(x.format, w.format, x_shape[1], fast, out_dtype):
        raise ValueError(reason)
    if splits is not None:
        splits = split_rules.checked(splits, w_shape[0], x_shape[0])
    if bias is not None:
        check_float(bias, "bias", w_shape[:-1], device)
        bias = bias.detach().contiguous()
    out = torch.empty((x_shape[0], w_shape[-2]), dtype=out_dtype, device=device)
    if backends.choose(backend, device, x.format) == "reference" or 0 in x_shape or 0 in w_shape:
        reference.gemm(x, w, splits, bias, out)
        return out
    options = Options(bias, pair(row_factors(x), row_factors(w)), fast)
    with backends.on(device):
        if is_widened(x.format):
            x, w = _widened(x), _widened(w)
        elif x.format.element == "int4" and x_shape[0] > _FEW_ROWS * math.prod(w_shape[:-2]):
            x = _widened(x)
        chosen = backends.choose(backend, device, x.format, hopper_fit.why_not_gemm(x, w, out))
        if x.format.element == "int4" and chosen == "triton":
            x = _widened(x)
        if launched := implementation(chosen).gemm(x, w, splits, options, out):
            repeats.remember(*call, launched, out)
    return out


def is_widened(activations: Format) -> bool:
    """We have no instruction for these. Each code times its block's scale is exact in bf16."""
    return activations.element == "e2m1" or activations.scale == "e8m0"


def _widened(operand: Quantized) -> Quantized:
    from gemmexp_kernels.products.widen import widen

    return widen(operand)


@functools.cache
def implementation(backend: Backend) -> Any:
    return import_module(f"gemmexp_kernels.products.{_MODULES[backend]}")


def check_operands(a: Quantized, b: Quantized, names: str) -> None:
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        raise TypeError(f"{names} must be Quantized, as `quantize` returns, not {describe(a)} and {describe(b)}")
    if a.device != b.device:
        raise ValueError(f"{names} must be on one device, not on {a.device} and {b.device}")


def check_float(tensor: torch.Tensor, name: str, shape: tuple[int, ...], device: torch.device) -> None:
    is_float = isinstance(tensor, torch.Tensor) and tensor.dtype in FLOAT_NAMES
    if not is_float or tensor.shape != shape or tensor.device != device:
        raise ValueError(f"{name} must be bf16, fp16 or fp32 {list(shape)} on {device}, not {describe(tensor)}")


@functools.lru_cache(maxsize=1024)
def _why_not(x: Format, w: Format, k: int, fast: bool, out_dtype: torch.dtype) -> str | None:
    if out_dtype not in FLOAT_NAMES:
        return f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {out_dtype!r}"
    if fast and x.scheme not in ("tensor", "row"):
        return "fast_accumulation is for FP8 with a scale for each tensor or each row"
    if x.scheme == "integer" and k > LONGEST_INTEGER_SUM:
        return f"a sum of {k} integer products could overflow 32 bits; the limit is {LONGEST_INTEGER_SUM}"
    return why_not_multiplied(x, w)

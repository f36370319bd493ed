"""The public grouped products. Neither is differentiable: `GroupedLinear` is."""

from importlib import import_module
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.grouped import hopper_fit
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, describe
from gemmexp_kernels.quantizers.columnwise import checked_splits
from gemmexp_kernels.splits import Splits

_MODULES = {"hopper": "on_hopper", "triton": "portable", "reference": "reference"}


def grouped_gemm(
    x: Quantized,
    w: Quantized,
    splits: Splits,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: Backend = "auto",
) -> torch.Tensor:
    """y[m, n] = x[m, k] w[g, n, k]^T + bias[g, n], where group g has the next `splits[g]` rows of x.

    For the input gradient, pass dy and the transposed weights from `quantize_dual`.
    """
    _check_pair(x, w, "x and w", ((1, BLOCK), (BLOCK, BLOCK)))
    if len(x.shape) != 2 or len(w.shape) != 3 or x.shape[1] != w.shape[2]:
        raise ValueError(f"x and w must be [m, k] and [groups, n, k], not {list(x.shape)} and {list(w.shape)}")
    (m, k), (groups, n, _) = x.shape, w.shape
    splits = split_rules.checked(splits, groups, m)
    if out_dtype not in FLOAT_NAMES:
        raise ValueError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {out_dtype!r}")
    if bias is not None:
        _check_float(bias, "bias", (groups, n), x.device)
        bias = bias.detach().contiguous()
    out = torch.empty(m, n, dtype=out_dtype, device=x.device)
    if out.numel():
        chosen = backends.choose(backend if k else "reference", x.device, x.format, hopper_fit.why_not_gemm(x, w, out))
        with backends.on(x.device):
            _implementation(chosen).gemm(x, w, splits, bias, out)
    return out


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
    _check_pair(dy, x, "dy and x", ((1, BLOCK), (1, BLOCK)))
    splits = checked_splits(x, checked_splits(dy, splits, None), None)
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy and x must come from the same rows, but are {list(dy.shape)} and {list(x.shape)}")
    _check_float(out, "out", (len(splits), dy.shape[1], x.shape[1]), x.device)
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is an expanded tensor, whose elements share memory")
    if x.shape[0] == 0 or out.numel() == 0:
        return out if accumulate else out.zero_()
    chosen = backends.choose(backend, x.device, x.format, hopper_fit.why_not_wgrad(dy, x, out))
    with backends.on(x.device):
        _implementation(chosen).wgrad(dy, x, splits, out.detach(), accumulate)
    return out


def _implementation(backend: Backend) -> Any:
    return import_module(f"gemmexp_kernels.grouped.{_MODULES[backend]}")


def _check_pair(a: Quantized, b: Quantized, names: str, blocks: tuple[tuple[int, int], tuple[int, int]]) -> None:
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        raise TypeError(f"{names} must be Quantized, as `quantize` returns, not {describe(a)} and {describe(b)}")
    if a.device != b.device:
        raise ValueError(f"{names} must be on one device, not on {a.device} and {b.device}")
    if 16 in (a.format.bits, b.format.bits):
        if a.format != b.format:
            raise ValueError(f"{names} cannot be {a.format.element} and {b.format.element}: 16-bit types do not mix")
    elif (a.format.block, b.format.block) != blocks:
        found = f"{a.format.block} and {b.format.block}"
        raise ValueError(f"{names} need blocks of {blocks[0]} and {blocks[1]}, not {found}")


def _check_float(tensor: torch.Tensor, name: str, shape: tuple[int, ...], device: torch.device) -> None:
    if not (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in FLOAT_NAMES
        and (tensor.shape, tensor.device) == (shape, device)
    ):
        raise ValueError(f"{name} must be bf16, fp16 or fp32 {list(shape)} on {device}, not {describe(tensor)}")

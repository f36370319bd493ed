"""Runs a dense or grouped GEMM. A call like an earlier one skips the checks, which take longer than a small GEMM."""

import functools
from typing import Any

import torch

from gemmexp_kernels.backends import Backend
from gemmexp_kernels.backends.interface import Operands
from gemmexp_kernels.matmul import describe, plan
from gemmexp_kernels.matmul.checks import check_gemm, check_not_in_place, check_wgrad
from gemmexp_kernels.matmul.plan import cached, operand_key, tensor_key
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits

_operands = functools.partial(tuple.__new__, Operands)
"""From all the fields, in half the time of the constructor."""


def multiply(
    x: Quantized,
    w: Quantized,
    splits: Splits | None,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    fast: bool,
    backend: Backend,
    config: str | None,
    sm_margin: int,
    expected_m: int = 0,
) -> torch.Tensor:
    """Dense if there are no splits."""
    if not _can_be_keyed(x, w, splits):
        splits = check_gemm(x, w, splits, bias, out, out_dtype, fast)
    has_none = splits is None and bias is None and out is None
    optional = None if has_none else (tensor_key(splits), tensor_key(bias), tensor_key(out))
    key = operand_key(x), operand_key(w), optional, out_dtype, fast, backend, config, sm_margin, expected_m
    if (found := cached(key)) is None:
        check_gemm(x, w, splits, bias, out, out_dtype, fast)
    if out is not None:
        check_not_in_place(out, x.codes, w.codes)
    elif found:
        out = found.allocate()
    else:
        out = x.codes.new_empty((x.shape[0], w.shape[-2]), dtype=out_dtype or torch.bfloat16)
    operands = _operands((x, w, out, splits, bias, None))
    if found is None:
        spec, problem = describe.m_grouped(operands, fast)
        found = plan.make(key, (spec, problem._replace(expected_m=expected_m)), operands, backend, config, sm_margin)
    found.launch(operands)
    return out


def wgrad(
    dy: Quantized,
    x: Quantized,
    splits: Splits,
    out: torch.Tensor,
    accumulate: bool,
    backend: Backend,
    config: str | None,
    sm_margin: int,
) -> None:
    if not _can_be_keyed(dy, x, splits):
        splits = check_wgrad(dy, x, splits, out)
    operands = Operands(dy, x, out, splits)
    key = operand_key(dy), operand_key(x), tensor_key(splits), tensor_key(out), accumulate, backend, config, sm_margin
    if (found := cached(key)) is None:
        check_wgrad(dy, x, splits, out)
        found = plan.make(key, describe.k_grouped(operands, accumulate), operands, backend, config, sm_margin)
    check_not_in_place(out, dy.codes, x.codes)
    found.launch(operands)


def _can_be_keyed(a: Any, b: Any, splits: Any) -> bool:
    """Splits on the host have values that no key holds, so they are checked in every call."""
    on_device = splits is None or (isinstance(splits, torch.Tensor) and splits.is_cuda)
    return on_device and isinstance(a, Quantized) and isinstance(b, Quantized)

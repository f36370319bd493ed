"""The dense and grouped GEMMs as PyTorch operators, which is how torch.compile sees them."""

from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.matmul import eager
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits
from gemmexp_kernels.traced import flat, one_way, packed_size, two_ways, weights, whole


def multiply(
    x: Quantized,
    w: Quantized,
    splits: Splits | None,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    *options: Any,
) -> Tensor:
    """Takes what `eager.multiply` does."""
    inputs = flat(x), x.format.name, flat(w), w.format.name, *two_ways(splits), None if bias is None else bias.detach()
    if out is None:
        return _multiply(*inputs, out_dtype or torch.bfloat16, *options, packed_size(w))
    _multiply_out(*inputs, out, out_dtype, *options, packed_size(w))
    return out


def wgrad(dy: Quantized, x: Quantized, splits: Splits, *rest: Any) -> None:
    """Takes what `eager.wgrad` does."""
    _grouped_wgrad(flat(dy), dy.format.name, flat(x), x.format.name, *two_ways(splits), *rest)


@torch.library.custom_op("gemmexp::multiply", mutates_args=())
def _multiply(
    x: list[Tensor],
    x_format: str,
    w: list[Tensor],
    w_format: str,
    splits: Tensor | None,
    counts: list[int] | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
    backend: str,
    config: str | None = None,
    sm_margin: int = 0,
    w_size: list[int] | None = None,
) -> Tensor:
    options: Any = (out_dtype, fast, backend, config, sm_margin)
    operands = whole(x, NAMED[x_format]), weights(w, NAMED[w_format], w_size)
    return eager.multiply(*operands, one_way(splits, counts), bias, None, *options)


@_multiply.register_fake
def _(x: list[Tensor], x_format: str, w: list[Tensor], *rest: Any) -> Tensor:
    w_size = rest[9] if len(rest) > 9 else None
    return x[0].new_empty((x[0].shape[0], w_size[0] if w_size else w[0].shape[-2]), dtype=rest[4])


@torch.library.custom_op("gemmexp::multiply_out", mutates_args=("out",))
def _multiply_out(
    x: list[Tensor],
    x_format: str,
    w: list[Tensor],
    w_format: str,
    splits: Tensor | None,
    counts: list[int] | None,
    bias: Tensor | None,
    out: Tensor,
    out_dtype: torch.dtype | None,
    fast: bool,
    backend: str,
    config: str | None,
    sm_margin: int,
    w_size: list[int] | None,
) -> None:
    options: Any = (out_dtype, fast, backend, config, sm_margin)
    operands = whole(x, NAMED[x_format]), weights(w, NAMED[w_format], w_size)
    eager.multiply(*operands, one_way(splits, counts), bias, out, *options)


@torch.library.custom_op("gemmexp::grouped_wgrad", mutates_args=("out",))
def _grouped_wgrad(
    dy: list[Tensor],
    dy_format: str,
    x: list[Tensor],
    x_format: str,
    splits: Tensor | None,
    counts: list[int] | None,
    out: Tensor,
    accumulate: bool,
    backend: str,
    config: str | None = None,
    sm_margin: int = 0,
) -> None:
    options: Any = (accumulate, backend, config, sm_margin)
    eager.wgrad(whole(dy, NAMED[dy_format]), whole(x, NAMED[x_format]), one_way(splits, counts), out, *options)

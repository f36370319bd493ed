"""The public functions as PyTorch operators, which is how torch.compile sees them. Eager calls skip this layer.

A Quantized travels as a list of its tensors and its format's name.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels.formats import NAMED, Format
from gemmexp_kernels.quantized import Quantized, allocate
from gemmexp_kernels.quantizers.columnwise import allocate_grouped
from gemmexp_kernels.splits import Splits


def _flat(*operands: Quantized) -> list[Tensor]:
    return [
        t.detach() if t.requires_grad else t
        for q in operands
        for t in (q.codes, q.scales, q.tensor_scale)
        if t is not None
    ]


def _whole(tensors: list[Tensor], format: Format) -> Quantized:
    return Quantized(tensors[0], tensors[1] if len(tensors) > 1 else None, format, *tensors[2:])


def _pair(tensors: list[Tensor], format: Format) -> tuple[Quantized, Quantized]:
    half = len(tensors) // 2
    return _whole(tensors[:half], format), _whole(tensors[half:], format)


def _two_ways(splits: Splits | None) -> tuple[Any, Any]:
    """An operator's argument is either a tensor or a list."""
    return (splits, None) if splits is None or isinstance(splits, Tensor) else (None, list(splits))


def _library() -> Any:
    return import_module("gemmexp_kernels")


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
) -> Tensor:
    operands = _whole(x, NAMED[x_format]), _whole(w, NAMED[w_format])
    options = {"bias": bias, "out_dtype": out_dtype, "fast_accumulation": fast, "backend": backend}
    if splits is None and counts is None:
        return _library().gemm(*operands, **options)
    return _library().grouped_gemm(*operands, counts if splits is None else splits, **options)


@_multiply.register_fake
def _(x: list[Tensor], x_format: str, w: list[Tensor], *rest: Any) -> Tensor:
    return x[0].new_empty((x[0].shape[0], w[0].shape[-2]), dtype=rest[4])


def multiply(x: Quantized, w: Quantized, splits: Splits | None, bias: Tensor | None, *rest: Any) -> Tensor:
    bias = None if bias is None else bias.detach()
    return _multiply(_flat(x), x.format.name, _flat(w), w.format.name, *_two_ways(splits), bias, *rest)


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
) -> None:
    operands = _whole(dy, NAMED[dy_format]), _whole(x, NAMED[x_format])
    _library().grouped_wgrad(
        *operands, counts if splits is None else splits, out, accumulate=accumulate, backend=backend
    )


def grouped_wgrad(dy: Quantized, x: Quantized, splits: Splits, out: Tensor, *rest: Any) -> Tensor:
    _grouped_wgrad(_flat(dy), dy.format.name, _flat(x), x.format.name, *_two_ways(splits), out, *rest)
    return out


@torch.library.custom_op("gemmexp::quantize", mutates_args=())
def _quantize(x: Tensor, format: str, dual: bool, hadamard: bool, seed: Tensor | None, backend: str) -> list[Tensor]:
    options = {"hadamard": hadamard, "seed": seed, "backend": backend}
    if dual:
        return _flat(*_library().quantize_dual(x, NAMED[format], **options))
    return _flat(_library().quantize(x, NAMED[format], **options))


@_quantize.register_fake
def _(x: Tensor, format: str, dual: bool, *rest: Any) -> list[Tensor]:
    return _flat(*(allocate(each.shape, NAMED[format], x.device) for each in ((x, x.mT) if dual else (x,))))


def quantize(x: Tensor, format: Format, dual: bool, *rest: Any) -> Any:
    return (_pair if dual else _whole)(_quantize(x, format.name, dual, *rest), format)


@torch.library.custom_op("gemmexp::quantize_grouped", mutates_args=())
def _quantize_grouped(
    x: Tensor,
    format: str,
    splits: Tensor | None,
    counts: list[int] | None,
    columnwise: bool,
    hadamard: bool,
    seed: Tensor | None,
    backend: str,
) -> list[Tensor]:
    options = {"columnwise": columnwise, "hadamard": hadamard, "seed": seed, "backend": backend}
    results = _library().quantize_grouped(x, NAMED[format], counts if splits is None else splits, **options)
    return _flat(*results[: 1 + columnwise])


@_quantize_grouped.register_fake
def _(x: Tensor, format: str, splits: Tensor | None, counts: list[int], columnwise: bool, *rest: Any) -> list[Tensor]:
    return _flat(*allocate_grouped(x, NAMED[format], len(counts) if splits is None else splits.shape[0], columnwise))


def quantize_grouped(x: Tensor, format: Format, splits: Splits, columnwise: bool, *rest: Any) -> tuple[Quantized, Any]:
    tensors = _quantize_grouped(x, format.name, *_two_ways(splits), columnwise, *rest)
    return _pair(tensors, format) if columnwise else (_whole(tensors, format), None)


@torch.library.custom_op("gemmexp::fill_scaled", mutates_args=("results", "state"))
def _fill_scaled(
    x: Tensor,
    format: str,
    results: list[Tensor],
    splits: Tensor | None,
    counts: list[int] | None,
    state: list[Tensor],
    margin: int,
    backend: str,
) -> None:
    operands = [_whole(results[i : i + 2], NAMED[format]) for i in range(0, len(results), 2)]
    fill = import_module("gemmexp_kernels.quantizers.scaled").fill
    fill(x, operands, counts if splits is None else splits, state, margin, backend)


def fill_scaled(x: Tensor, results: list[Quantized], splits: Splits | None, *rest: Any) -> None:
    _fill_scaled(x, results[0].format.name, _flat(*results), *_two_ways(splits), *rest)

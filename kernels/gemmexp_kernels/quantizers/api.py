"""The public quantizers that take their scales from the data. None is differentiable."""

import functools
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.columnwise import allocate_grouped
from gemmexp_kernels.formats import NAMED, WEIGHTS_ONLY, Format
from gemmexp_kernels.quantized import DTYPES, FLOAT_NAMES, Quantized, allocate, describe
from gemmexp_kernels.quantizers import hopper, reference
from gemmexp_kernels.quantizers.reference import Rounding
from gemmexp_kernels.splits import Splits
from gemmexp_kernels.traced import flat, one_way, pair, two_ways, whole

Seed = int | torch.Tensor | None

_MOST_MATRICES = 65535  # CUDA's limit on a grid's second dimension


def quantize(
    x: torch.Tensor, format: Format, *, hadamard: bool = False, seed: Seed = None, backend: Backend = "auto"
) -> Quantized:
    """x [rows, columns], or each matrix of x [batch, rows, columns], in `format`.

    For NVFP4, `hadamard` first rotates each run of 16 along a row, and a `seed` makes the rounding stochastic.
    A seed in an int64 tensor can change between replays of a CUDA graph.
    """
    x, seed = checked(x, format, (2, 3)), _checked_options(x, format, hadamard, seed)
    if format.bits == 16:
        return Quantized(x.to(DTYPES[format.element]), None, format)
    if torch.compiler.is_compiling():
        return whole(_quantize(x, format.name, False, hadamard, seed, backend), format)
    rowwise = allocate(x.shape, format, x.device)
    if hadamard and x.shape[-1] % 16:
        raise ValueError(f"the Hadamard transform takes runs of 16, which do not divide a length of {x.shape[-1]}")
    if hadamard and x.numel():
        with backends.on(x.device):
            x = implementation(backend, x.device, format).hadamard(x)
    quantize_into(x, rowwise, None, backend, seed)
    return rowwise


def quantize_dual(
    x: torch.Tensor, format: Format, *, hadamard: bool = False, seed: Seed = None, backend: Backend = "auto"
) -> tuple[Quantized, Quantized]:
    """`quantize(x)` and `quantize(x.mT)`. `hadamard` is for the second alone, which also has its own random bits."""
    x, seed = checked(x, format, (2, 3)), _checked_options(x, format, hadamard, seed)
    if format.bits == 16:
        rowwise = quantize(x, format)
        return rowwise, Quantized(rowwise.codes.mT, None, format)
    if torch.compiler.is_compiling():
        return pair(_quantize(x, format.name, True, hadamard, seed, backend), format)
    if hadamard or seed is not None:
        second = quantize(x.mT, format, hadamard=hadamard, seed=None if seed is None else ~seed, backend=backend)
        return quantize(x, format, seed=seed, backend=backend), second
    rowwise, transposed = allocate(x.shape, format, x.device), allocate(x.mT.shape, format, x.device)
    quantize_into(x, rowwise, transposed, backend)
    return rowwise, transposed


def quantize_grouped(
    x: torch.Tensor,
    format: Format,
    splits: Splits,
    *,
    columnwise: bool = True,
    hadamard: bool = False,
    seed: Seed = None,
    backend: Backend = "auto",
) -> tuple[Quantized, Any]:
    """x [rows, columns] for `grouped_gemm`, and its columnwise copy for `grouped_wgrad` (None if not `columnwise`).

    Each group's rows are quantized by themselves, as `quantize_dual` would with `seed` plus the group's number.
    """
    x, seed = checked(x, format, (2,)), _checked_options(x, format, hadamard, seed)
    if isinstance(format.block, tuple) and format.block[0] > 1:
        raise ValueError(f"grouped rows cannot share their scales in blocks of {format.block}")
    if columnwise and format.scheme in ("integer", *WEIGHTS_ONLY):
        raise ValueError("integer formats and MXFP4 are for inference, so they have no columnwise copy")
    if not torch.compiler.is_compiling():
        splits = split_rules.checked(splits, None, len(x))
    if format.bits == 16 or not (columnwise or format.scheme in ("tensor", "nvfp4")):
        rowwise = quantize(x, format, backend=backend)
        return rowwise, rowwise if columnwise else None
    if torch.compiler.is_compiling():
        tensors = _quantize_grouped(x, format.name, *two_ways(splits), columnwise, hadamard, seed, backend)
        return pair(tensors, format) if columnwise else (whole(tensors, format), None)
    results = allocate_grouped(x, format, len(splits), columnwise)
    quantize_grouped_into(x, splits, results, Rounding(hadamard, seed), backend)
    return results[0], results[1] if columnwise else None


def quantize_grouped_into(
    x: torch.Tensor, splits: Splits, results: list[Quantized], rounding: Rounding, backend: Backend
) -> None:
    """Fills what `allocate_grouped` returned."""
    if x.numel():
        if len(results) > 1 and hopper.filled(backend, x, results[0], results[1], splits):
            return
        fill = implementation(backend, x.device, results[0].format, grouped=True).fill_grouped
        with backends.on(x.device):
            fill(x, splits, results[0], results[1] if len(results) > 1 else None, rounding)
    else:
        for result in results:
            quantize_into(x, result, None)


def quantize_into(
    x: torch.Tensor,
    rowwise: Quantized,
    transposed: Quantized | None,
    backend: Backend = "auto",
    seed: torch.Tensor | None = None,
) -> None:
    """Fills destinations of x's shape and of its transpose's. Their codes need only be contiguous along a row."""
    destinations = [to for to in (rowwise, transposed) if to is not None]
    if x.numel():
        if transposed is not None and hopper.filled(backend, x, rowwise, transposed):
            return
        with backends.on(x.device):
            fill = implementation(backend, x.device, rowwise.format).fill
            fill(x, rowwise, transposed, *(() if seed is None else (seed,)))
    else:
        for scales in (each for to in destinations for each in (to.scales, to.tensor_scale) if each is not None):
            scales.fill_(1)
        for zeros in (to.zeros for to in destinations if to.zeros is not None):
            zeros.zero_()


@functools.cache
def implementation(backend: Backend, device: torch.device, format: Format, grouped: bool = False) -> Any:
    if backends.choose_memory_bound(backend, device, format) != "triton":
        return reference
    from gemmexp_kernels.quantizers import blocks, groups, micro, rows, tensors, weights

    by_scheme = {"block": blocks, "tensor": tensors, "row": rows, "integer": rows, "mx": micro, "nvfp4": micro}
    by_scheme |= dict.fromkeys(WEIGHTS_ONLY, weights)
    return groups if grouped else by_scheme[format.scheme]


def checked(x: torch.Tensor, format: Format, ranks: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(format, Format):
        raise TypeError(f"format must be a Format, not {describe(format)}")
    if not isinstance(x, torch.Tensor) or x.dtype not in FLOAT_NAMES or x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"x must be a bf16, fp16 or fp32 tensor of {wanted} dimensions, not {describe(x)}")
    if x.ndim == 3 and len(x) > _MOST_MATRICES:
        raise ValueError(f"a batch holds at most {_MOST_MATRICES} matrices, not {len(x)}")
    return x.detach()


def _checked_options(x: torch.Tensor, format: Format, hadamard: bool, seed: Seed) -> torch.Tensor | None:
    if (hadamard or seed is not None) and format.scheme != "nvfp4":
        raise ValueError(f"hadamard and seed are for NVFP4, not {format.name}")
    if isinstance(seed, int):
        return torch.full((), seed % 2**32, dtype=torch.int64, device=x.device)
    is_tensor = isinstance(seed, torch.Tensor)
    if seed is not None and not (is_tensor and (seed.dtype, seed.numel(), seed.device) == (torch.int64, 1, x.device)):
        raise ValueError(f"seed must be an int, or one int64 on {x.device}, not {describe(seed)}")
    return seed


@torch.library.custom_op("gemmexp::quantize", mutates_args=())
def _quantize(
    x: torch.Tensor, format: str, dual: bool, hadamard: bool, seed: torch.Tensor | None, backend: str
) -> list[torch.Tensor]:
    options: dict[str, Any] = {"hadamard": hadamard, "seed": seed, "backend": backend}
    return flat(*quantize_dual(x, NAMED[format], **options)) if dual else flat(quantize(x, NAMED[format], **options))


@_quantize.register_fake
def _(x: torch.Tensor, format: str, dual: bool, *rest: Any) -> list[torch.Tensor]:
    return flat(*(allocate(each.shape, NAMED[format], x.device) for each in ((x, x.mT) if dual else (x,))))


@torch.library.custom_op("gemmexp::quantize_grouped", mutates_args=())
def _quantize_grouped(
    x: torch.Tensor,
    format: str,
    splits: torch.Tensor | None,
    counts: list[int] | None,
    columnwise: bool,
    hadamard: bool,
    seed: torch.Tensor | None,
    backend: str,
) -> list[torch.Tensor]:
    options: dict[str, Any] = {"columnwise": columnwise, "hadamard": hadamard, "seed": seed, "backend": backend}
    return flat(*quantize_grouped(x, NAMED[format], one_way(splits, counts), **options)[: 1 + columnwise])


@_quantize_grouped.register_fake
def _(x: torch.Tensor, format: str, splits: Any, counts: list[int], columnwise: bool, *rest: Any) -> list[torch.Tensor]:
    return flat(*allocate_grouped(x, NAMED[format], len(counts) if splits is None else splits.shape[0], columnwise))

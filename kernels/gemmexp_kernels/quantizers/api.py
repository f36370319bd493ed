"""The public quantizers. None is differentiable."""

from importlib import import_module
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.quantized import DTYPES, FLOAT_NAMES, Quantized, describe
from gemmexp_kernels.splits import Splits

_MOST_MATRICES = 65535  # CUDA's limit on a grid's second dimension


def quantize(x: torch.Tensor, format: Format, *, backend: Backend = "auto") -> Quantized:
    """x [rows, columns], or each matrix of x [batch, rows, columns], in `format`."""
    x = _checked(x, format, (2, 3))
    if format.bits == 16:
        return Quantized(x.to(DTYPES[format.element]), None, format)
    rowwise = allocate(x.shape, format, x.device)
    quantize_into(x, rowwise, None, backend)
    return rowwise


def quantize_dual(x: torch.Tensor, format: Format, *, backend: Backend = "auto") -> tuple[Quantized, Quantized]:
    """`quantize(x)` and `quantize(x.mT)`, from one read of x."""
    x = _checked(x, format, (2, 3))
    if format.bits == 16:
        rowwise = quantize(x, format)
        return rowwise, Quantized(rowwise.codes.mT, None, format)
    rowwise, transposed = allocate(x.shape, format, x.device), allocate(x.mT.shape, format, x.device)
    quantize_into(x, rowwise, transposed, backend)
    return rowwise, transposed


def quantize_grouped(
    x: torch.Tensor, format: Format, splits: Splits, *, backend: Backend = "auto"
) -> tuple[Quantized, Quantized]:
    """x [rows, columns] for `grouped_gemm`, and its columnwise copy for `grouped_wgrad`, from one read."""
    x = _checked(x, format, (2,))
    splits = split_rules.checked(splits, None, len(x))
    if format.bits == 16:
        rowwise = quantize(x, format)
        return rowwise, rowwise
    if format.block != (1, BLOCK):
        raise ValueError(f"blocks of {format.block} would span groups; grouped rows need blocks of (1, {BLOCK})")
    blocks = split_rules.most_tiles(len(x), len(splits), BLOCK)
    rowwise, columnwise = allocate(x.shape, format, x.device), allocate((blocks, x.shape[1], BLOCK), format, x.device)
    if x.numel():
        with backends.on(x.device):
            _implementation(backend, x.device, format).fill_grouped(x, splits, rowwise, columnwise)
    return rowwise, columnwise


def allocate(shape: tuple[int, ...], format: Format, device: torch.device) -> Quantized:
    """Unfilled. Scales by row are column-major and 16-byte aligned, which is how GEMM kernels read them."""
    *batch, rows, columns = shape
    down, across = format.scales_shape(rows, columns)
    if format.block == (1, BLOCK):
        scales = torch.empty(*batch, across, down + -down % 4, dtype=torch.float32, device=device)[..., :down].mT
    else:
        scales = torch.empty(*batch, down, across, dtype=torch.float32, device=device)
    return Quantized(torch.empty(shape, dtype=DTYPES[format.element], device=device), scales, format)


def quantize_into(
    x: torch.Tensor, rowwise: Quantized | None, transposed: Quantized | None, backend: Backend = "auto"
) -> None:
    """Fills destinations of x's shape and of its transpose's. Their codes need only be contiguous along a row."""
    either = rowwise or transposed
    if either is not None and x.numel():
        with backends.on(x.device):
            _implementation(backend, x.device, either.format).fill(x, rowwise, transposed)


def _implementation(backend: Backend, device: torch.device, format: Format) -> Any:
    name = "blocks" if backends.choose_memory_bound(backend, device, format) == "triton" else "reference"
    return import_module(f"gemmexp_kernels.quantizers.{name}")


def _checked(x: torch.Tensor, format: Format, ranks: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(format, Format):
        raise TypeError(f"format must be a Format, not {describe(format)}")
    if not isinstance(x, torch.Tensor) or x.dtype not in FLOAT_NAMES or x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"x must be a bf16, fp16 or fp32 tensor of {wanted} dimensions, not {describe(x)}")
    if x.ndim == 3 and len(x) > _MOST_MATRICES:
        raise ValueError(f"a batch holds at most {_MOST_MATRICES} matrices, not {len(x)}")
    return x.detach()

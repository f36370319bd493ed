"""The specs of a linear layer's GEMMs, from its recipe and sizes alone, for operands as our quantizers lay them out."""

from dataclasses import replace

import torch

from gemmexp_kernels.backends.interface import Operands
from gemmexp_kernels.formats import BLOCK, Format, Recipe
from gemmexp_kernels.matmul import describe
from gemmexp_kernels.matmul.describe import Described
from gemmexp_kernels.quantized import DTYPES, Quantized, allocate
from gemmexp_kernels.spec import layout_for
from gemmexp_kernels.splits import most_tiles

_META = torch.device("meta")


def forward(
    recipe: Recipe, m: int, n: int, k: int, groups: int | None, dtype: torch.dtype, bias: bool, prepacked: bool = True
) -> Described:
    batch = () if groups is None else (groups,)
    x, w, y = unfilled(recipe.x, m, k), unfilled(recipe.w, *batch, n, k), _tensor(dtype, m, n)
    operands = Operands(x, w, y, None if groups is None else [0] * groups, _tensor(dtype, *batch, n) if bias else None)
    spec, problem = describe.m_grouped(operands, recipe.fast_accumulation)
    if prepacked and (layout := layout_for(recipe.x, recipe.w)):
        spec = replace(spec, packed=layout, unaligned=tuple(name for name in spec.unaligned if name != "b"))
    return spec, problem


def dgrad(recipe: Recipe, m: int, n: int, k: int, groups: int, dtype: torch.dtype) -> Described:
    w_t = unfilled(recipe.w, groups, k, n)
    if recipe.w.bits == 16:
        w_t = Quantized(unfilled(recipe.w, groups, n, k).codes.mT, None, recipe.w)
    operands = Operands(unfilled(recipe.dy or recipe.x, m, n), w_t, _tensor(dtype, m, k), [0] * groups)
    return describe.m_grouped(operands, recipe.fast_accumulation)


def wgrad(recipe: Recipe, m: int, n: int, k: int, groups: int, dtype: torch.dtype) -> Described:
    dy, x = (
        unfilled(format, *((m, columns) if format.bits == 16 else (most_tiles(m, groups, BLOCK), columns, BLOCK)))
        for format, columns in ((recipe.dy or recipe.x, n), (recipe.x, k))
    )
    return describe.k_grouped(Operands(dy, x, _tensor(dtype, groups, n, k)), accumulate=True)


def unfilled(format: Format, *shape: int, device: torch.device = _META) -> Quantized:
    if format.bits == 16:
        return Quantized(torch.empty(shape, dtype=DTYPES[format.element], device=device), None, format)
    return allocate(shape, format, device)


def _tensor(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)

"""Compiles ahead all that a layer's shape can need, so that a server does not stall on a new token count."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Recipe, as_recipe, is_mixed
from gemmexp_kernels.matmul import layer, select
from gemmexp_kernels.matmul.api import gemm, grouped_gemm
from gemmexp_kernels.matmul.plan import checked_margin
from gemmexp_kernels.packed import Packed, prepack
from gemmexp_kernels.quantized import DTYPES, FLOAT_NAMES, Quantized
from gemmexp_kernels.quantizers.api import quantize, quantize_grouped
from gemmexp_kernels.quantizers.scaled import DelayedScaling
from gemmexp_kernels.quantizing_gemm import BATCHES, quantize_and_multiply
from gemmexp_kernels.splits import on_device


def warm_up(
    recipe: Recipe | str,
    n: int,
    k: int,
    groups: int | None = None,
    max_m: int = 8192,
    *,
    dtype: torch.dtype | None = None,
    bias: bool = False,
    sm_margin: int = 0,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
) -> None:
    """Afterwards, quantizing up to `max_m` tokens and multiplying them by [n, k] or [groups, n, k] compiles nothing.

    `dtype` is that of the activations, the bias and the result: bf16, or the recipe's own 16-bit type.
    Weights that must be dequantized are taken to be prepacked.
    It needs memory for one call's tensors, weights included. `device` is the current GPU unless given.
    """
    recipe = as_recipe(recipe)
    for name, size in {"n": n, "k": k, "groups": 1 if groups is None else groups, "max_m": max_m}.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive whole number, not {size!r}")
    dtype = dtype or DTYPES[recipe.x.element if recipe.x.bits == 16 else "bf16"]
    if dtype not in FLOAT_NAMES:
        raise ValueError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    sm_margin = checked_margin(sm_margin, device)
    if backends.choose(backend, device, recipe.x) == "reference":
        return
    batch = () if groups is None else (groups,)
    plain = layer.unfilled(recipe.w, *batch, n, k, device=device)
    packed = prepack(plain, recipe.x)
    added = torch.zeros(*batch, n, dtype=dtype, device=device) if bias else None
    for w in dict.fromkeys([packed] if is_mixed(recipe.x, recipe.w) else [packed, plain]):
        _compile(recipe, w, added, max_m, dtype, sm_margin, backend)


def _compile(
    recipe: Recipe,
    w: Quantized,
    bias: torch.Tensor | None,
    max_m: int,
    dtype: torch.dtype,
    sm_margin: int,
    backend: Backend,
) -> None:
    (*batch, n, k), device = w.shape, w.device
    groups = batch[0] if batch else None
    spec, problem = layer.forward(recipe, max_m, n, k, groups, dtype, bias is not None, isinstance(w, Packed))
    problem = problem._replace(sm_margin=sm_margin)
    counts = range(max_m, 0, -1)
    chosen = {m: select.select(spec, problem._replace(m=m), device, backend, None) for m in counts}
    fewest = {chosen[m].config.id: m for m in counts}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda m: chosen[m].build(spec, problem._replace(m=m), device), fewest.values()))

    # Triton compiles on a launch, and anew by whether m, or the stride of its scales, is 1 or a multiple of 16.
    kinds = {(chosen[m].config.id, m == 1, m % 16 == 0, -m % 16 < 4): m for m in counts}
    options: dict[str, Any] = {"bias": bias, "out_dtype": dtype, "fast_accumulation": recipe.fast_accumulation}
    options |= {"backend": backend, "sm_margin": sm_margin}
    for m in kinds.values():
        x = torch.zeros(m, k, dtype=dtype, device=device)
        splits = None if groups is None else on_device([m] + [0] * (groups - 1), device)
        if recipe.amax_history:
            ring: dict[str, Any] = {"amax_history": recipe.amax_history, "margin": recipe.margin, "groups": groups}
            DelayedScaling(recipe.x, **ring, backend=backend, device=device)(x, splits=splits)
        x_q = quantize(x, recipe.x, backend=backend)
        if splits is None:
            gemm(x_q, w, **options)
            continue
        for each in (x_q, quantize_grouped(x, recipe.x, splits, columnwise=False, backend=backend)[0]):
            grouped_gemm(each, w, splits, **options)
    if groups is None and recipe.x.scheme == "block":
        for m in {min(max_m, most) for most in BATCHES}:
            x = torch.zeros(m, k, dtype=dtype, device=device)
            quantize_and_multiply(x, recipe.x, w, bias, dtype, backend=backend)

"""The products on the Hopper main loop: which kernel, its tensor maps, and its arguments."""

import functools
from dataclasses import replace

import torch

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK, FP8, Format
from gemmexp_kernels.hopper import tile_choice
from gemmexp_kernels.hopper.config import KernelConfig, Tiling
from gemmexp_kernels.hopper.launch import ARGUMENTS, Kernel, Scales, load
from gemmexp_kernels.hopper.tensor_maps import batched_map, window_map
from gemmexp_kernels.products.hopper_fit import is_transposed
from gemmexp_kernels.products.options import Options
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized
from gemmexp_kernels.splits import Splits

_TRANSPOSED_BOX, _OUT_BOX = 64, 16
OVERRIDE = None


def gemm_config(
    x: Format,
    w: Format,
    out: torch.dtype,
    bias: torch.dtype | None,
    transposed: bool,
    fast: bool,
    factors: bool,
    tiling: Tiling,
) -> KernelConfig:
    in_blocks = x.scheme == "block"
    config = KernelConfig(
        x.element,
        w.element,
        FLOAT_NAMES[out],
        "rows",
        tiling,
        a_scaling="row" if in_blocks else "none",
        b_scaling="block" if in_blocks else "none",
        promote=x.element in FP8 and not fast,
        factors=factors,
        b_transposed=transposed,
        bias=None if bias is None else FLOAT_NAMES[bias],
    )
    if tiling.swapped:
        return replace(config, a=config.b, b=config.a, a_scaling=config.b_scaling, b_scaling=config.a_scaling)
    return config


def gemm(x: Quantized, w: Quantized, splits: Splits | None, options: Options, out: torch.Tensor) -> None:
    (m, k), n, groups = x.shape, w.shape[-2], 1 if splits is None else len(splits)
    bias, transposed, factors = options.bias, is_transposed(w), options.factors
    kind = (
        x.format,
        w.format,
        out.dtype,
        None if bias is None else bias.dtype,
        transposed,
        options.fast,
        bool(factors),
    )
    kernel, tiles = _plan(kind, m, n, k, groups, x.device.index, OVERRIDE)
    tiling, x_scales = kernel.config.tiling, _by_row(x)
    a_box, b_box = tiling.tile_m // tiling.cluster_n, tiling.tile_n // tiling.cluster_m
    if factors:
        scales = [Scales(f.data_ptr(), 0, f.stride(-1), f.stride(0) if f.ndim > 1 else 0) for f in factors]
    elif x_scales is not None and w.scales is not None:
        *group, row, step = w.scales.stride()
        scales = [Scales(x_scales.data_ptr(), x_scales.stride(1)), Scales(w.scales.data_ptr(), step, row, *group)]
    else:
        scales = [Scales(), Scales()]
    if tiling.swapped:
        # A swapped kernel stores without TMA, so any map will do for its output.
        a, b = batched_map(w.codes, a_box), batched_map(x.codes, b_box)
        maps, scales = (a, b, b), scales[::-1]
    else:
        b = batched_map(w.codes.mT, _TRANSPOSED_BOX) if transposed else batched_map(w.codes, b_box)
        maps = (batched_map(x.codes, a_box), b, batched_map(out, _OUT_BOX))
    counts = None if splits is None else split_rules.on_device(splits, x.device)
    pointers = (_address(counts), _address(bias), out.data_ptr())
    kernel.launch(maps, ARGUMENTS.pack(*pointers, *scales[0], *scales[1], m, n, k, groups), tiles)


@functools.lru_cache(maxsize=4096)
def _plan(kind: tuple, m: int, n: int, k: int, groups: int, device_index: int, tiling=None) -> tuple[Kernel, int]:
    tiling = tiling or (Tiling(128, 256, cluster_m=2) if kind[0].bits == 16 else Tiling(256, 128, cluster_n=2))
    down, across = tiling.tile_m * tiling.cluster_m, tiling.tile_n * tiling.cluster_n
    if tiling.swapped:
        down, across = across, down
    return load(gemm_config(*kind, tiling), device_index), split_rules.most_tiles(m, groups, down) * -(-n // across)


def wgrad_config(dy: Format, x: Format, out: torch.dtype, accumulate: bool, tiling: Tiling) -> KernelConfig:
    config = KernelConfig(dy.element, x.element, FLOAT_NAMES[out], "sum", tiling, accumulate=accumulate)
    if x.bits == 16:
        return replace(config, a_transposed=True, b_transposed=True)
    return replace(config, a_scaling="row", b_scaling="row", promote=True)


def wgrad(dy: Quantized, x: Quantized, splits: Splits, out: torch.Tensor, accumulate: bool) -> None:
    (groups, n, k), wide = out.shape, x.scales is None
    tiling = OVERRIDE or (Tiling(128, 256, cluster_m=2) if wide else Tiling(128, 128, cluster_m=2))
    maps = (
        window_map(dy.codes, _TRANSPOSED_BOX) if wide else batched_map(dy.codes, tiling.tile_m // tiling.cluster_n),
        window_map(x.codes, _TRANSPOSED_BOX) if wide else batched_map(x.codes, tiling.tile_n // tiling.cluster_m),
        batched_map(out, _OUT_BOX),
    )
    counts, by_row = split_rules.on_device(splits, x.device), (_by_row(dy), _by_row(x))
    a, b = (Scales() if scales is None else Scales(scales.data_ptr(), scales.stride(0)) for scales in by_row)
    arguments = ARGUMENTS.pack(counts.data_ptr(), 0, 0, *a, *b, n, k, x.shape[0] * (1 if wide else BLOCK), groups)
    tiles = -(-n // (tiling.tile_m * tiling.cluster_m)) * -(-k // (tiling.tile_n * tiling.cluster_n))
    kernel = load(wgrad_config(dy.format, x.format, out.dtype, accumulate, tiling), x.device.index)
    kernel.launch(maps, arguments, groups * tiles)


def _by_row(operand: Quantized) -> torch.Tensor | None:
    """Block scales with those of consecutive rows adjacent, as our quantizers write them."""
    scales = operand.scales if operand.format.scheme == "block" else None
    return scales if scales is None or scales.stride(-2) == 1 else scales.mT.contiguous().mT


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

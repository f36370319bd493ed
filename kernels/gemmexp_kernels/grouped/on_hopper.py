"""The grouped products on the Hopper main loop: tile choice, tensor maps and arguments."""

from typing import Any

import torch

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.grouped.hopper_fit import is_transposed
from gemmexp_kernels.hopper.config import KernelConfig, Tiling
from gemmexp_kernels.hopper.launch import Arguments, launch
from gemmexp_kernels.hopper.tensor_maps import batched_map, window_map
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized
from gemmexp_kernels.splits import Splits

_TRANSPOSED_BOX, _OUT_BOX = 64, 16
OVERRIDE = None


def tiling_for(bits: int, rows: int, columns: int) -> Tiling:
    """For products whose outputs are about `rows` x `columns`."""
    if OVERRIDE:
        return OVERRIDE
    if bits == 16:
        return Tiling(128, 256, stages=4, chunk_slots=2, cluster_m=2)
    return Tiling(256, 128, stages=3, chunk_slots=4, cluster_n=2)


def gemm(x: Quantized, w: Quantized, splits: Splits, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    (m, k), (groups, n, _), transposed = x.shape, w.shape, is_transposed(w)
    tiling = tiling_for(x.format.bits, m // groups, n)
    config = KernelConfig(
        x.format.element,
        w.format.element,
        FLOAT_NAMES[out.dtype],
        "group_rows",
        "none" if x.scales is None else "row_by_block",
        tiling,
        b_transposed=transposed,
        bias=None if bias is None else FLOAT_NAMES[bias.dtype],
    )
    maps = (
        batched_map(x.codes, tiling.tile_m // tiling.cluster_n),
        batched_map(w.codes.mT, _TRANSPOSED_BOX)
        if transposed
        else batched_map(w.codes, tiling.tile_n // tiling.cluster_m),
        window_map(out, _OUT_BOX),
    )
    counts, x_scales = split_rules.on_device(splits, x.device), _by_row(x)
    arguments = Arguments(counts.data_ptr(), _address(x_scales), _address(w.scales), _address(bias), m, n, k, groups)
    if x_scales is not None and w.scales is not None:
        arguments.a_scale_step_stride = x_scales.stride(1)
        arguments.b_scale_group_stride, arguments.b_scale_block_stride, arguments.b_scale_step_stride = (
            w.scales.stride()
        )
    tiles_down = split_rules.most_tiles(m, groups, tiling.tile_m * tiling.cluster_m)
    launch(config, maps, arguments, tiles_down * -(-n // (tiling.tile_n * tiling.cluster_n)), x.device)


def wgrad(dy: Quantized, x: Quantized, splits: Splits, out: torch.Tensor, accumulate: bool) -> None:
    (groups, n, k), wide = out.shape, x.scales is None
    tiling = tiling_for(x.format.bits, n, k)
    config = KernelConfig(
        dy.format.element,
        x.format.element,
        FLOAT_NAMES[out.dtype],
        "group_sum",
        "none" if wide else "row_by_row",
        tiling,
        a_transposed=wide,
        b_transposed=wide,
        accumulate=accumulate,
    )
    maps = (
        window_map(dy.codes, _TRANSPOSED_BOX) if wide else batched_map(dy.codes, tiling.tile_m // tiling.cluster_n),
        window_map(x.codes, _TRANSPOSED_BOX) if wide else batched_map(x.codes, tiling.tile_n // tiling.cluster_m),
        window_map(out.flatten(0, 1), _OUT_BOX),
    )
    counts, dy_scales, x_scales = split_rules.on_device(splits, x.device), _by_row(dy), _by_row(x)
    rows = x.shape[0] * (1 if wide else BLOCK)
    arguments = Arguments(counts.data_ptr(), _address(dy_scales), _address(x_scales), None, n, k, rows, groups)
    if dy_scales is not None and x_scales is not None:
        arguments.a_scale_step_stride, arguments.b_scale_step_stride = dy_scales.stride(0), x_scales.stride(0)
    tiles = -(-n // (tiling.tile_m * tiling.cluster_m)) * -(-k // (tiling.tile_n * tiling.cluster_n))
    launch(config, maps, arguments, groups * tiles, x.device)


def _by_row(operand: Quantized) -> torch.Tensor | None:
    """The scales with those of consecutive rows adjacent, as our quantizers write them."""
    scales = operand.scales
    return scales if scales is None or scales.stride(-2) == 1 else scales.mT.contiguous().mT


def _address(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.data_ptr()

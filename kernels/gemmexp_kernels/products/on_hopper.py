"""The products on the Hopper main loop: which kernel, its tensor maps, and its arguments."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.formats import BLOCK, FP8, Format
from gemmexp_kernels.hopper import tile_choice
from gemmexp_kernels.hopper.config import EDGE_ROWS, KernelConfig, Tiling
from gemmexp_kernels.hopper.launch import ARGUMENTS, HeadStart, Kernel, Launch, Scales, card, head_start, load
from gemmexp_kernels.hopper.tensor_maps import OUT_BOX, TRANSPOSED_BOX, TensorMap, batched_map, window_map
from gemmexp_kernels.hopper.tile_choice import Problem
from gemmexp_kernels.products.hopper_fit import is_transposed
from gemmexp_kernels.products.options import Factors, Options
from gemmexp_kernels.products.repeats import Addresses, Launched
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized
from gemmexp_kernels.splits import Splits

WGRAD_TILINGS = {
    16: (Tiling(128, 256, cluster_m=2), Tiling(128, 128)),
    8: (Tiling(256, 128, cluster_m=2), Tiling(128, 128)),
}
"""By the operands' bits: for gradients that fill the card with the larger tile, and for those that do not."""


class Kind(NamedTuple):
    """All that selects a kernel for `gemm`, but the sizes."""

    x: Format
    w: Format
    out: torch.dtype = torch.bfloat16
    bias: torch.dtype | None = None
    w_transposed: bool = False
    fast: bool = False
    factors: bool = False

    def config(self, tiling: Tiling) -> KernelConfig:
        in_blocks = self.x.scheme == "block"
        config = KernelConfig(
            self.x.element,
            self.w.element,
            FLOAT_NAMES[self.out],
            "rows",
            tiling,
            a_scaling="row" if in_blocks else "none",
            b_scaling="block" if in_blocks else "none",
            promote=self.x.element in FP8 and not self.fast,
            factors=self.factors,
            b_transposed=self.w_transposed,
            bias=None if self.bias is None else FLOAT_NAMES[self.bias],
        )
        if tiling.swapped:
            return replace(config, a=config.b, b=config.a, a_scaling=config.b_scaling, b_scaling=config.a_scaling)
        return config


@functools.cache
def candidates(kind: Kind) -> list[KernelConfig]:
    return list(filter(tile_choice.is_possible, map(kind.config, tile_choice.tilings(kind.w.element == "int4"))))


@dataclass(frozen=True, eq=False)
class Gemm:
    """A launch with all but its addresses. The maps and the scales are x's, w's and then out's."""

    kernel: Kernel
    most_tiles: int
    problem: Problem
    ahead: HeadStart
    maps: tuple[TensorMap, TensorMap, TensorMap]
    scales: tuple[Scales, Scales]

    def at(self, addresses: Addresses, out: int) -> Launch:
        x, x_scales, w, w_scales, counts, bias = addresses
        a, b, to = (each._replace(address=at) for each, at in zip(self.maps, (x, w, out), strict=True))
        edge = a._replace(box_rows=EDGE_ROWS if counts else self.problem.m % a.box_rows or a.box_rows)
        a_scales, b_scales = (x_scales, *self.scales[0][1:]), (w_scales, *self.scales[1][1:])
        if self.kernel.config.tiling.swapped:
            a, b, a_scales, b_scales = b, a, b_scales, a_scales
        arguments = ARGUMENTS.pack(counts, *self.ahead, *self.problem, bias, out, *a_scales, *b_scales)
        return Launch(self.kernel, (a, b, to, edge), arguments, self.most_tiles)


def gemm(x: Quantized, w: Quantized, splits: Splits | None, options: Options, out: torch.Tensor) -> Launched:
    (m, k), n, groups = x.shape, w.shape[-2], 1 if splits is None else len(splits)
    bias, transposed, factors, problem = options.bias, is_transposed(w), options.factors, Problem(m, n, k, groups)
    bias_type = None if bias is None else bias.dtype
    kind = Kind(x.format, w.format, out.dtype, bias_type, transposed, options.fast, factors is not None)
    kernel, tiles = _plan(kind, problem, x.device.index)
    tiling, x_scales = kernel.config.tiling, _by_row(x)
    boxes = tiling.tile_m // tiling.cluster_n, tiling.tile_n // tiling.cluster_m
    x_box, w_box = boxes[::-1] if tiling.swapped else boxes
    if factors:
        scales = _whole_sum_scales(factors[0]), _whole_sum_scales(factors[1])
    elif x_scales is not None and w.scales is not None:
        *group, row, step = w.scales.stride()
        scales = Scales(x_scales.data_ptr(), x_scales.stride(1)), Scales(w.scales.data_ptr(), step, row, *group)
    else:
        scales = Scales(), Scales()
    w_map = batched_map(w.codes.mT, TRANSPOSED_BOX) if transposed else batched_map(w.codes, w_box)
    maps = batched_map(x.codes, x_box), w_map, batched_map(out, OUT_BOX)
    counts = None if splits is None else split_rules.on_device(splits, x.device)
    addresses = maps[0].address, scales[0].first, w_map.address, scales[1].first, _address(counts), _address(bias)
    ahead = head_start(kernel.config, problem) if counts is None else HeadStart()
    product = Gemm(kernel, tiles, problem, ahead, maps, scales)
    product.at(addresses, out.data_ptr())()
    return Launched(product.at, addresses)


@functools.lru_cache(maxsize=4096)
def _plan(kind: Kind, problem: Problem, device_index: int) -> tuple[Kernel, int]:
    """The kernel, and the most tiles that it can have."""
    config = min(candidates(kind), key=lambda each: tile_choice.predicted_us(each, problem, card(device_index)))
    down, across = config.tiling.spans
    return load(config, device_index), split_rules.most_tiles(problem.m, problem.groups, down) * -(-problem.n // across)


def wgrad_config(
    dy: Format, x: Format, out: torch.dtype, accumulate: bool, tiling: Tiling, factors: bool = False
) -> KernelConfig:
    config = KernelConfig(
        dy.element, x.element, FLOAT_NAMES[out], "sum", tiling, factors=factors, accumulate=accumulate
    )
    if x.bits == 16:
        return replace(config, a_transposed=True, b_transposed=True)
    return replace(config, promote=True) if factors else replace(config, a_scaling="row", b_scaling="row", promote=True)


def wgrad(
    dy: Quantized, x: Quantized, counts: torch.Tensor, factors: Factors, out: torch.Tensor, accumulate: bool
) -> None:
    (groups, n, k), wide = out.shape, x.scales is None
    large, small = WGRAD_TILINGS[x.format.bits]
    tiling = large if groups * n * k >= card(x.device.index).sms * large.tile_m * large.tile_n else small
    maps = (
        window_map(dy.codes, TRANSPOSED_BOX) if wide else batched_map(dy.codes, tiling.tile_m // tiling.cluster_n),
        window_map(x.codes, TRANSPOSED_BOX) if wide else batched_map(x.codes, tiling.tile_n // tiling.cluster_m),
        batched_map(out, OUT_BOX),
    )
    by_row = _by_row(dy), _by_row(x)
    by_block = (Scales() if scales is None else Scales(scales.data_ptr(), scales.stride(0)) for scales in by_row)
    a, b = map(_whole_sum_scales, factors) if factors else by_block
    problem = Problem(n, k, x.shape[0] * (1 if wide else BLOCK), groups)
    arguments = ARGUMENTS.pack(counts.data_ptr(), *HeadStart(), *problem, 0, 0, *a, *b)
    tiles = -(-n // tiling.spans[0]) * -(-k // tiling.spans[1])
    kernel = load(wgrad_config(dy.format, x.format, out.dtype, accumulate, tiling, factors is not None), x.device.index)
    kernel.launch(maps, arguments, groups * tiles)


def _whole_sum_scales(factors: torch.Tensor) -> Scales:
    return Scales(factors.data_ptr(), 0, factors.stride(-1), factors.stride(0) if factors.ndim > 1 else 0)


def _by_row(operand: Quantized) -> torch.Tensor | None:
    """Block scales with those of consecutive rows adjacent, as our quantizers write them."""
    scales = operand.scales if operand.format.scheme == "block" else None
    return scales if scales is None or scales.stride(-2) == 1 else scales.mT.contiguous().mT


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

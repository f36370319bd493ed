"""The candidate configs of each spec."""

import functools
import math
from dataclasses import replace
from typing import Any

from gemmexp_kernels.backends.hopper.config import KernelConfig, Tiling
from gemmexp_kernels.formats import BLOCK, Element
from gemmexp_kernels.spec import FOLDED, FOR_8_BITS, FOR_16_BITS, ActivationEpilogue, Config, GemmSpec

_FEW_TOKEN_TILES = [
    Tiling(64, 16, True, ctas_per_sm=2, in_turns=True),  # Where it costs what the next does, the first of equals wins.
    *(Tiling(64, 16, True, split_k=split, ctas_per_sm=2) for split in (1, 2, 4, 8)),
]
_M_GROUPED = [
    *_FEW_TOKEN_TILES,
    *(Tiling(64, 32, True, split_k=split, ctas_per_sm=2) for split in (1, 2, 4)),
    *(Tiling(64, n, split_k=split, ctas_per_sm=2) for n in (32, 64) for split in (1, 2, 4)),
    *(Tiling(64, n, split_k=split, ctas_per_sm=2) for n, split in ((48, 1), (80, 1), (80, 2))),
    Tiling(128, 32),
    *(Tiling(128, n, split_k=2) for n in (64, 80, 96, 112, 128, 144, 160, 192, 256)),
    *(Tiling(128, n, split_k=split) for n, split in ((64, 3), (64, 4), (96, 4), (128, 3), (128, 4))),
    Tiling(256, 128, cluster_n=2),  # The cost model cannot tell it from 128x256, and the first of equals wins.
    *(Tiling(128, n, cluster_m=cluster) for n in (64, 80, 96, 112, 128, 144, 176, 192, 256) for cluster in (1, 2)),
    *(Tiling(m, n, cluster_n=2) for m, n in ((128, 128), (128, 192), (128, 256), (256, 112))),
    Tiling(128, 160),
    Tiling(128, 160, True),
]
# int4 weights go through registers, which only wgmma's operand a can.
_INT4_WEIGHTS = [
    *(Tiling(64, n, True, split_k=split, ctas_per_sm=2) for n in (16, 32) for split in (1, 4)),
    *(Tiling(64, 16, True, split_k=split, ctas_per_sm=3) for split in (1, 2)),
    *(Tiling(m, n, True, split_k=2, ctas_per_sm=2) for m, n in ((64, 32), (128, 16), (128, 32))),
    Tiling(128, 160, True),
    *(Tiling(m, n, True, split_k=split) for m, n in ((64, 64), (64, 128), (128, 128)) for split in (1, 2)),
    Tiling(64, 64, True, split_k=4),
    *(Tiling(m, n, True, split_k=2) for m, n in ((128, 64), (192, 64), (192, 128), (256, 64))),
    *(Tiling(m, n, True) for m, n in ((128, 64), (128, 96), (128, 176), (192, 96), (192, 128), (256, 64), (256, 128))),
]
# So do packed ones. A tall tile reads the tokens fewer times.
_PACKED_WEIGHTS = [
    *(Tiling(m, n, True, split_k=split, ctas_per_sm=2) for m in (64, 128) for n in (16, 32) for split in (1, 2, 4)),
    *(Tiling(64, 16, True, split_k=split, ctas_per_sm=3) for split in (1, 2)),
    *(Tiling(m, 16, True, split_k=8, ctas_per_sm=2) for m in (64, 128)),
    *(Tiling(m, n, True, split_k=split) for m, n in ((128, 64), (256, 64)) for split in (1, 2, 4)),
    *(Tiling(m, n, True, split_k=split) for m, n in ((64, 64), (192, 64), (128, 128), (192, 128)) for split in (1, 2)),
    *(Tiling(128, n, True, split_k=3, ctas_per_sm=2) for n in (16, 32)),
    *(Tiling(m, n, True) for m, n in ((64, 128), (128, 192), (256, 96), (256, 128), (256, 160))),
]
# Folding gains only where the tensor cores are the limit.
_FOLDED_WEIGHTS = [
    *(Tiling(m, 128, True, split_k=split) for m in (128, 192) for split in (1, 2)),
    *(Tiling(m, n, True) for m, n in ((128, 160), (128, 192), (128, 256), (256, 128))),
    Tiling(128, 256, True, cluster_m=2),
    Tiling(128, 256, True, split_k=2),
]
# An activation's tile has a whole block of 128 gates, and of their up-projections. Multicast does not speed it up.
_ACTIVATIONS = [Tiling(128, 256)]
_FEW_TOKENS = 32
_K_GROUPED = [Tiling(128, 256, cluster_m=2), Tiling(128, 128)]
_K_GROUPED_PROMOTED = [Tiling(256, 128, cluster_m=2), Tiling(128, 128)]
# A sparse tile is one block row high. Two CTAs share that row's loads, or take neighbouring block rows.
_SDD = [Tiling(BLOCK, width, cluster_n=across) for width in (128, 256) for across in (1, 2)]
_DSD = [*_SDD, Tiling(BLOCK, 256, cluster_m=2)]
_DDS = [Tiling(t.tile_n, t.tile_m, cluster_m=t.cluster_n, cluster_n=t.cluster_m) for t in _DSD]


@functools.cache
def candidates(spec: GemmSpec) -> list[Config[KernelConfig]]:
    """int4 activations are upconverted either in the kernel or before it."""
    ways = [spec.emulated or (spec.dequantizes and spec.a.bits < 16 and spec.packed != FOR_8_BITS)]
    if spec.a.element == "int4":
        ways = [True] if spec.packed else [False, True]
    return [
        Config(
            f"hopper_{tiling.name}{'_upconverted' * upconverts}{'_folded' * (spec.packed == FOLDED)}",
            kernel,
            upconverts,
        )
        for upconverts in ways
        for tiling in _tilings(spec)
        if _is_possible(kernel := _kernel(spec, tiling, upconverts))
    ]


def _tilings(spec: GemmSpec) -> list[Tiling]:
    if spec.schedule == "k_grouped":
        return _K_GROUPED_PROMOTED if spec.promotes else _K_GROUPED
    if isinstance(spec.epilogue, ActivationEpilogue):
        return _ACTIVATIONS
    if spec.source:
        return _FEW_TOKEN_TILES
    if spec.dequantizes and spec.packed != FOR_8_BITS:
        return _PACKED_WEIGHTS
    if spec.packed == FOLDED:
        return _FOLDED_WEIGHTS
    sparse = {"sdd": _SDD, "dsd": _DSD, "dds": _DDS}
    return sparse.get(spec.schedule, _INT4_WEIGHTS if spec.b.element == "int4" else _M_GROUPED)


def _kernel(spec: GemmSpec, tiling: Tiling, upconverts: bool) -> KernelConfig:
    if spec.dequantizes or spec.packed:
        return _packed_kernel(spec, tiling, upconverts)
    a: Element = "bf16" if spec.emulated else "int8" if upconverts else spec.a.element
    b: Element = "bf16" if spec.emulated else spec.b.element
    k_grouped = spec.schedule == "k_grouped"
    kernel = KernelConfig(
        a,
        b,
        spec.out,
        "m_grouped" if spec.schedule == "dense" else spec.schedule,
        tiling,
        spec.epilogue,
        promote=spec.promotes,
        row_scaled=spec.row_scaled,
        a_transposed=spec.a_transposed or (k_grouped and spec.emulated),
        b_transposed=spec.b_transposed or (k_grouped and spec.emulated),
        ragged=spec.ragged,
        gathers=spec.gathers,
        source=spec.source,
    )
    if spec.block_scaled:
        kernel = replace(kernel, a_scaling="row", b_scaling="row" if k_grouped else "block")
    if tiling.swapped:
        return replace(kernel, a=b, b=a, a_scaling=kernel.b_scaling, b_scaling=kernel.a_scaling)
    return kernel


def _packed_kernel(spec: GemmSpec, tiling: Tiling, upconverts: bool) -> KernelConfig:
    """With few tokens, scaling each group's result takes fewer instructions than scaling its weights."""
    w, layout = spec.b, spec.packed or FOR_16_BITS
    if layout == FOR_16_BITS:
        a = b = "bf16" if upconverts else spec.a.element
        promote = w.scheme == "group" and w.block in ("row", (1, BLOCK)) and tiling.tile_n <= _FEW_TOKENS
    elif w.scheme == "integer":
        a, b, promote = "int4", "int8", False
    else:
        a, b, promote = "e4m3", spec.a.element, layout != FOLDED
    options: dict[str, Any] = {"row_scaled": spec.row_scaled, "ragged": spec.ragged, "packed": w, "layout": layout}
    return KernelConfig(a, b, spec.out, "m_grouped", tiling, spec.epilogue, promote=promote, **options)


def _is_possible(kernel: KernelConfig) -> bool:
    tiling = kernel.tiling
    if kernel.b_transposed and (tiling.swapped or tiling.tile_n // tiling.cluster_m % 64):
        return False
    if tiling.in_turns and not kernel.promote:
        return False
    # The kernel reads two of b's block scales.
    if kernel.b_scaling == "block" and tiling.tile_n - math.gcd(tiling.tile_n, 128) > 128:
        return False
    # Promotion needs a second accumulator.
    if kernel.promote and kernel.packed and tiling.tile_n > (64 if tiling.tile_m == 192 else 160):
        return False
    if kernel.promote and tiling.tile_n == 256 and tiling.split_k > 1:
        return False
    return kernel.shared["stages"] >= 3

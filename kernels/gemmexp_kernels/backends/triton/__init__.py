"""The portable GEMMs, in Triton, which is imported only when one is built.

They are not persistent, so another stream's kernel gets the next SM that falls free, and `sm_margin` changes nothing.
"""

import functools
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends.interface import Launcher
from gemmexp_kernels.backends.triton.tiling import Tiling, tilings
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.spec import SPARSE, Config, GemmSpec, Problem

_DATA_CENTRE = ((8, 0), (9, 0), (10, 0), (10, 3))


def candidates(spec: GemmSpec) -> list[Config[Tiling | None]]:
    """A sparse kernel's tile is the matrix's block."""
    if spec.schedule in SPARSE:
        return [Config("triton", None)]
    in_16_bits = spec.a.bits == 16 or spec.emulated or spec.dequantizes
    tile_k, upconverts = (64, spec.a.bits < 16) if in_16_bits else (BLOCK, spec.a.element == "int4")
    return [Config(f"triton_{t.name}", t, upconverts) for t in tilings(tile_k, spec.schedule != "k_grouped")]


def why_not(spec: GemmSpec, config: Config[Tiling | None], problem: Problem, device: torch.device) -> str | None:
    too_large = config.kernel and config.kernel.needs_large_shared_memory
    if too_large and backends.capability(device) not in _DATA_CENTRE:
        return "the GPU has too little shared memory"
    return backends.why_not("triton", device, spec.b)


def cost(spec: GemmSpec, config: Config[Tiling | None], problem: Problem, device: torch.device) -> float:
    """The smallest tile that holds a group's tokens, or else the largest; then the deepest pipeline."""
    if (tiling := config.kernel) is None:
        return 0
    rows = min((problem.expected_m or problem.m) // problem.groups, 128)
    return (tiling.tile_m if tiling.tile_m >= rows else float("inf")) - tiling.stages


def build(spec: GemmSpec, config: Config[Tiling | None], problem: Problem, device: torch.device) -> Launcher:
    from gemmexp_kernels.backends.triton import gemm, sparse

    if config.kernel is None:
        sparse_gemm: Any = {"sdd": sparse.sdd, "dsd": sparse.dsd, "dds": sparse.dds}[spec.schedule]
        run: Launcher = lambda operands: sparse_gemm(*operands)  # noqa: E731
    else:
        grouped = gemm.k_grouped if spec.schedule == "k_grouped" else gemm.m_grouped
        run = functools.partial(grouped, spec, config.kernel, problem)

    def launch(operands: Any) -> None:
        with backends.on(device):
            run(operands)

    return launch

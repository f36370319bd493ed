"""The plain PyTorch twin of every GEMM. It runs anywhere."""

from typing import Any

import torch

from gemmexp_kernels.backends.interface import Launcher
from gemmexp_kernels.backends.reference import gemm, sparse
from gemmexp_kernels.sparse_matrix import stored
from gemmexp_kernels.spec import SPARSE, Config, GemmSpec, Problem

_GEMMS = {"dense": gemm.m_grouped, "m_grouped": gemm.m_grouped, "k_grouped": gemm.k_grouped}
_SPARSE_GEMMS: dict[str, Any] = {"sdd": sparse.sdd, "dsd": sparse.dsd, "dds": sparse.dds}


def candidates(spec: GemmSpec) -> list[Config[None]]:
    return [Config("reference", None)]


def why_not(spec: GemmSpec, config: Config[None], problem: Problem, device: torch.device) -> str | None:
    return None


def cost(spec: GemmSpec, config: Config[None], problem: Problem, device: torch.device) -> float:
    return 0


def build(spec: GemmSpec, config: Config[None], problem: Problem, device: torch.device) -> Launcher:
    def launch(operands: Any) -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if spec.schedule not in SPARSE:
                _GEMMS[spec.schedule](spec, operands)
            elif problem.m and problem.n and problem.k and problem.blocks:
                _SPARSE_GEMMS[spec.schedule](*operands)
            else:
                stored(operands.out).zero_()

    return launch

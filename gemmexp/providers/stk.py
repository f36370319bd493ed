"""The block-sparse GEMMs of stk, which MegaBlocks uses."""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.block_sparse import HiddenInputs, TokensInputs, WeightsInputs, padded
from gemmexp.providers.requirements import Peer, lacks_gpu
from gemmexp.spec.case import Case
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.sparse import Topology

Call = Callable[[], torch.Tensor]

_SDD_STEP = 32


class Stk(Peer):
    module, cure = "stk", 'stk: in the gemmexp folder, pip install ".[stk]"'

    def version(self) -> str | None:
        # Another distribution has the same import name.
        return next((each.version for each in importlib.metadata.distributions(name="stanford-stk")), None)

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        return lacks_gpu(device, (8, 0))

    def missing_library(self, case: Case) -> str | None:
        return None if self.version() else self.cure

    def why_not(self, case: Case) -> str | None:
        multiple = _SDD_STEP if case.variant in ("up_fwd", "down_dgrad") else BLOCK
        if case.k % multiple:
            return f"stk needs k to be a multiple of {multiple} in this GEMM"
        if max(sum(padded(case.splits)) * max(case.n, case.k), case.groups * case.n * case.k) > 2**31:
            return "stk's offsets have 32 bits, so a matrix can have at most 2^31 elements"
        return None

    def block_sparse_up_fwd(self, case: Case, inputs: HiddenInputs) -> Call:
        # Only the shape of these blocks is read.
        blocks = inputs.x.new_empty(inputs.topology.blocks, BLOCK, BLOCK, device="meta")
        sdd, topology, w_t = _stk().ops.sdd, _matrix(blocks, inputs.topology), inputs.w.T
        return lambda: sdd(inputs.x, w_t, topology).data

    def block_sparse_down_fwd(self, case: Case, inputs: TokensInputs) -> Call:
        dsd, s = _stk().ops.dsd, _matrix(inputs.s.data, inputs.s.topology)
        return lambda: dsd(s, inputs.w)

    def block_sparse_up_wgrad(self, case: Case, inputs: WeightsInputs) -> Call:
        dsd, s_t = _stk().ops.dsd, _matrix(inputs.s.data, inputs.s.topology).t()
        return lambda: dsd(s_t, inputs.x)

    block_sparse_down_dgrad = block_sparse_up_fwd
    block_sparse_up_dgrad = block_sparse_down_fwd
    block_sparse_down_wgrad = block_sparse_up_wgrad


def _stk() -> Any:
    return importlib.import_module("stk")


def _matrix(blocks: torch.Tensor, topology: Topology) -> Any:
    """Our indices are int32. With the int16 ones that stk asks for, its kernels overflow as they scale them to rows."""
    return _stk().Matrix(topology.shape, blocks, **topology.indices._asdict())

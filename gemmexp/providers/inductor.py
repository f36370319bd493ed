"""The PyTorch quantizers, fused by torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from gemmexp.providers.base import Prepared
from gemmexp.providers.eager_quantizers import EagerQuantizers
from gemmexp.providers.requirements import why_no_triton
from gemmexp.spec.case import Case


class Inductor(EagerQuantizers):
    tunes_by_timing = True

    def version(self) -> str:
        return torch.__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        return why_no_triton(device, case.recipe.x)

    def wrap(self, call: Callable[[], Any]) -> Prepared:
        # Every case compiles the same few functions for sizes of its own, which would soon pass the usual limit.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 2**31
        # Inductor's division is approximate, so a scale can differ from ours in its last bit.
        return Prepared(torch.compile(call, fullgraph=True, dynamic=False), own_quantizer=True)

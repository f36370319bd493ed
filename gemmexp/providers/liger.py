"""Liger's fused MoE layer in Triton. It reads a count on the host, so no CUDA graph can hold it."""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmexp.ops.moe import LayerFwdInputs, LayerStepInputs
from gemmexp.providers.peer_moe import drops_choices
from gemmexp.providers.pytorch_moe import autograd_step
from gemmexp.providers.requirements import Peer
from gemmexp.spec.case import Case


class Liger(Peer):
    module, cure = "liger_kernel", "Liger: pip install liger-kernel"
    tunes_by_timing = True

    def version(self) -> str | None:
        return next((each.version for each in importlib.metadata.distributions(name="liger-kernel")), None)

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        return None if device.type == "cuda" else "a GPU"

    def why_not(self, case: Case) -> str | None:
        if case.recipe.w.bits < 16 or case.activation != "swiglu" or case.bias:
            return "Liger's MoE layer is 16-bit, with swiglu and no bias"
        return "Liger takes no choices of other ranks" if drops_choices(case) else None

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], Tensor]:
        layer = _layer(inputs, inputs.w_up, inputs.w_down)
        return lambda is_first: layer(inputs.x, inputs.top_k_weights)

    def moe_layer_step(self, case: Case, inputs: LayerStepInputs) -> Callable[[bool], Any]:
        parameters = [each.detach().requires_grad_() for each in (inputs.w_up, inputs.w_down)]
        return autograd_step(inputs, _layer(inputs, *parameters), parameters)


def _layer(inputs: LayerFwdInputs, w_up: Tensor, w_down: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return lambda x, weights: function.apply(x, w_up, w_down, inputs.top_k_index, weights.to(x.dtype))

"""transformers' own experts module, with each of its implementations that suits the case."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs, LayerStepInputs
from gemmexp.providers.base import Provider
from gemmexp.providers.pytorch_moe import autograd_step
from gemmexp.providers.requirements import why_not_multiples
from gemmexp.spec.case import Case

_HIDDEN_ACT = {"swiglu": "silu", "geglu": "gelu_pytorch_tanh"}


class Transformers(Provider):
    def version(self) -> str:
        return importlib.metadata.version("transformers")

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        return None if importlib.util.find_spec("transformers") else "needs transformers: pip install 'gemmexp[models]'"

    def why_not(self, case: Case) -> str | None:
        if case.recipe.w.bits < 16 or case.bias or case.activation not in _HIDDEN_ACT:
            return "this provider runs Qwen3-MoE's module: 16 bits, swiglu or geglu, and no bias"
        return why_not_multiples(case, "grouped_mm", 8, 8)

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], Any]]:
        def way(name: str) -> Callable[[bool], Any]:
            layer = _layer(case, inputs, _module(case, inputs, name).requires_grad_(False))
            return lambda is_first: layer(inputs.x, inputs.top_k_weights)

        # batched_mm, which transformers decodes with, copies the weights of every choice.
        few = inputs.top_k_index.numel() <= case.groups
        return {name: way(name) for name in ("grouped_mm", *["batched_mm"] * few)}

    def moe_layer_step(self, case: Case, inputs: LayerStepInputs) -> Callable[[bool], Any]:
        module = _module(case, inputs, "grouped_mm")
        return autograd_step(inputs, _layer(case, inputs, module), [module.gate_up_proj, module.down_proj])


def _module(case: Case, inputs: LayerFwdInputs, implementation: str) -> Any:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes: Any = {"num_experts": case.groups, "hidden_size": case.k, "moe_intermediate_size": case.n}
    config = qwen.Qwen3MoeConfig(**sizes, hidden_act=_HIDDEN_ACT[inputs.activation])
    config._experts_implementation = implementation
    with torch.device("meta"):
        module: Any = qwen.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = torch.nn.Parameter(inputs.w_up), torch.nn.Parameter(inputs.w_down)
    module._is_expert_parallel = sum(case.splits) < inputs.top_k_index.numel()
    return module


def _layer(case: Case, inputs: LayerFwdInputs, module: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    def layer(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        index = inputs.top_k_index.long()
        if module._is_expert_parallel:
            # It knows another rank's choice by the index after the last, and a weight of zero.
            index, weights = index.masked_fill(index < 0, case.groups), weights.masked_fill(index < 0, 0)
        return module(x, index, weights.to(x.dtype))

    return layer

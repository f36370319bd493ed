"""The MoE op with `gemmexp_kernels.Experts`."""

from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs, LayerStepInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.own_configs import Configured
from gemmexp.spec.case import Case
from gemmexp_kernels import Experts


class OwnMoe(Configured):
    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Prepared:
        layer = self._experts(case, inputs).requires_grad_(False)
        if not (case.microbatches or inputs.recipe.amax_history):
            layer.freeze()
        call = inputs.x, inputs.top_k_index, inputs.top_k_weights
        return self._prepared(case, inputs.x.device, lambda is_first: layer(*call, is_first))

    def moe_layer_step(self, case: Case, inputs: LayerStepInputs) -> Prepared:
        layer = self._experts(case, inputs, inputs.grad_dtype)
        layer.seed, layer.fuse_wgrad_accumulation = inputs.seed, True
        weights: Any = layer.gate_up_proj, layer.down_proj
        biases = [bias for bias in (layer.gate_up_proj_bias, layer.down_proj_bias) if bias is not None]
        for weight in weights:
            weight.main_grad = torch.empty_like(weight, dtype=inputs.grad_dtype)

        def step(is_first: bool) -> tuple[torch.Tensor | None, ...]:
            if is_first:
                layer.zero_grad()
            x, top_k_weights = (each.detach().requires_grad_() for each in (inputs.x, inputs.top_k_weights))
            y = layer(x, inputs.top_k_index, top_k_weights, is_first)
            y.backward(inputs.dy)
            summed = *(weight.main_grad for weight in weights), *(bias.grad for bias in biases)
            return y.detach(), x.grad, top_k_weights.grad, *summed

        return self._prepared(case, inputs.x.device, step)

    def _experts(self, case: Case, inputs: LayerFwdInputs, bias_dtype: torch.dtype | None = None) -> Experts:
        """Autograd gives a bias's gradient the bias's own type."""
        options: Any = {"recipe": inputs.recipe, "activation": inputs.activation, "backend": self.backend}
        options["expert_parallel_size"] = round(inputs.top_k_index.numel() / max(sum(case.splits), 1))
        layer = Experts(case.groups, case.k, case.n, **options, device=inputs.x.device, dtype=inputs.x.dtype)
        layer.gate_up_proj, layer.down_proj = torch.nn.Parameter(inputs.w_up), torch.nn.Parameter(inputs.w_down)
        if inputs.bias_up is not None and inputs.bias_down is not None:
            layer.gate_up_proj_bias = torch.nn.Parameter(inputs.bias_up.to(bias_dtype))
            layer.down_proj_bias = torch.nn.Parameter(inputs.bias_down.to(bias_dtype))
        return layer

"""The MoE op in PyTorch: a sort, a gather, two grouped GEMMs and a weighted sum, with no atomics."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmexp.ops.moe import ACTIVATIONS, LayerFwdInputs, LayerStepInputs
from gemmexp.providers.pytorch_experts import has_grouped_kernel
from gemmexp.spec.case import Case


class Sorted:
    """The router's choices in the order of their experts. Other ranks' come last, and their rows may hold anything."""

    def __init__(self, case: Case, index: Tensor) -> None:
        # A model knows whether it has expert parallelism, and pays for dropping choices only then.
        self.drops = sum(case.splits) < index.numel()
        self.live = index >= 0 if self.drops else None
        keys = index if self.live is None else torch.where(self.live, index, case.groups)
        self.experts, self.choices = keys.flatten().sort()
        groups = torch.arange(case.groups, dtype=index.dtype, device=index.device)
        self.ends = torch.searchsorted(self.experts, groups, right=True, out_int32=True)
        self.tokens, last = self.choices // index.shape[1], index.numel() - 1
        rows = torch.empty_like(self.choices).scatter_(0, self.choices, torch.arange(last + 1, device=index.device))
        self._rows = rows.view_as(index) if self.live is None else torch.where(self.live, rows.view_as(index), last)
        self._skipped = last if self.drops else None

    def gather(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        options: Any = {"mode": "sum", "per_sample_weights": weights, "padding_idx": self._skipped}
        return F.embedding_bag(self._rows, rows.detach(), **options)


class _Adjoint(torch.autograd.Function):
    """Gathering and combining are each other's gradients. Autograd's own would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return move(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.back(gradient.contiguous()), None, None


class TorchMoe:
    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Callable[[bool], Tensor]:
        layer = functools.partial(_layer, case, inputs, inputs.x, inputs.top_k_weights, *_parameters(inputs))
        return lambda is_first: layer()

    def moe_layer_step(self, case: Case, inputs: LayerStepInputs) -> Callable[[bool], Any]:
        # The sum over an expert's rows, which is a bias's gradient, would lose too much in 16 bits.
        parameters = [(each.float() if each.ndim == 2 else each.detach()) for each in _parameters(inputs)]
        parameters = [each.requires_grad_() for each in parameters]
        return autograd_step(inputs, lambda x, weights: _layer(case, inputs, x, weights, *parameters), parameters)


def autograd_step(
    inputs: LayerStepInputs, layer: Callable[[Tensor, Tensor], Tensor], parameters: Sequence[Tensor]
) -> Callable[[bool], Any]:
    """`moe_layer_step` for a differentiable `layer(x, top_k_weights)` of `parameters`."""
    totals: list[Tensor] = []

    def step(is_first: bool) -> tuple[Tensor, ...]:
        x, weights = (each.detach().requires_grad_() for each in (inputs.x, inputs.top_k_weights))
        y = layer(x, weights)
        dx, dweights, *gradients = torch.autograd.grad(y, (x, weights, *parameters), inputs.dy)
        if is_first:
            totals[:] = [gradient.to(inputs.grad_dtype) for gradient in gradients]
        else:
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient)
        return y.detach(), dx, dweights, *totals

    return step


def _parameters(inputs: LayerFwdInputs) -> list[Tensor]:
    return [each for each in (inputs.w_up, inputs.w_down, inputs.bias_up, inputs.bias_down) if each is not None]


def _layer(
    case: Case,
    inputs: LayerFwdInputs,
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
) -> Tensor:
    routing = Sorted(case, inputs.top_k_index)

    def project(rows: Tensor, w: Tensor, bias: Tensor | None, weights: Tensor | None = None) -> Tensor:
        if has_grouped_kernel(case, x.device):
            out = F.grouped_mm(rows, w.mT, offs=routing.ends)
        else:
            *parts, dropped = rows.tensor_split(routing.ends.tolist())
            out = torch.cat([*map(F.linear, parts, w.unbind()), dropped.new_zeros(len(dropped), w.shape[1])])
        if bias is None:
            return out
        biases = F.pad(bias, (0, 0, 0, 1)).index_select(0, routing.experts)
        return (out + (biases if weights is None else biases * weights)).to(out.dtype)

    if not x.requires_grad:
        a = ACTIVATIONS[inputs.activation](project(routing.gather(x), w_up, bias_up))
        return routing.combine(project(a, w_down, bias_down), weights.to(x.dtype))
    # Weighting the narrower side saves memory traffic, and the down-projection's output need not be kept.
    a = ACTIVATIONS[inputs.activation](project(_Adjoint.apply(x, routing.gather, routing.combine), w_up, bias_up))
    weights = weights if routing.live is None else torch.where(routing.live, weights, 0)
    weights = weights.flatten().gather(0, routing.choices).to(x.dtype)[:, None]
    return _Adjoint.apply(project(a * weights, w_down, bias_down, weights), routing.combine, routing.gather)

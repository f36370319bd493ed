"""The steps between the GEMMs in plain PyTorch. They compute in fp32, and round once into the tensors given."""

import torch
from torch import Tensor

from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.routing import Routing


def route(ids: Tensor, experts: int) -> Routing:
    keys, order = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().sort(stable=True)
    counts = torch.searchsorted(keys, torch.arange(experts + 1, dtype=keys.dtype, device=ids.device)).diff()
    live = keys < experts
    rows = torch.where(live, torch.arange(len(keys), device=ids.device), -1)[order.argsort()].view(ids.shape)
    tokens, choices = (torch.where(live, each, -1).int() for each in (order // max(ids.shape[1], 1), order))
    return Routing(counts.int(), tokens, choices, rows.int())


def gather(x: Tensor, routing: Routing, to: Tensor) -> None:
    to.copy_(x[routing.tokens])


def activate(pre: Tensor, routing: Routing, activation: Activation, to: Tensor) -> None:
    to.copy_(activated(pre, activation)[0])


def activation_gradient(
    pre: Tensor,
    da: Tensor,
    weights: Tensor,
    routing: Routing,
    activation: Activation,
    dpre: Tensor,
    weighted: Tensor | None,
) -> Tensor:
    """`da` lacks the router's weight. Fills `dpre` and the weighted activations; returns <da, a> for each choice."""
    a, slopes = activated(pre, activation)
    weight = weights.flatten()[routing.choices, None].float()
    halves = [da * weight * slope for slope in slopes]
    dpre.copy_(torch.stack(halves, 2 if activation.interleaved else 1).flatten(1))
    if weighted is not None:
        weighted.copy_(a * weight)
    return _by_choice((da * a).sum(1, keepdim=True), routing.rows)[..., 0]


def combine(sorted_rows: Tensor, routing: Routing, weights: Tensor | None) -> Tensor:
    total = sorted_rows.new_zeros(len(routing.rows), sorted_rows.shape[1], dtype=torch.float32)
    for choice, rows in enumerate(routing.rows.T):
        values = _by_choice(sorted_rows, rows)
        total += values if weights is None else values * torch.where(rows >= 0, weights[:, choice], 0).float()[:, None]
    return total.to(sorted_rows.dtype)


def activated(pre: Tensor, activation: Activation) -> tuple[Tensor, list[Tensor]]:
    """The activation, and its derivative by each half of the pre-activation."""
    pre = pre.float()
    if activation.function == "relu2":
        return pre.relu().square(), [2 * pre.relu()]
    gate, up = (pre[:, ::2], pre[:, 1::2]) if activation.interleaved else pre.chunk(2, 1)
    limit = torch.inf if activation.limit is None else activation.limit
    gate_clamped, up_clamped = gate > limit, up.abs() > limit
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + activation.offset
    slope, cubic = activation.sigmoid
    sigmoid = torch.sigmoid(slope * gate * (1 + cubic * gate * gate))
    by_gate = up * sigmoid * (1 + gate * (1 - sigmoid) * slope * (1 + 3 * cubic * gate * gate))
    return gate * sigmoid * up, [by_gate.masked_fill(gate_clamped, 0), (gate * sigmoid).masked_fill(up_clamped, 0)]


def _by_choice(sorted_rows: Tensor, rows: Tensor) -> Tensor:
    """Zeros for a dropped choice."""
    if not len(sorted_rows):
        return sorted_rows.new_zeros(*rows.shape, sorted_rows.shape[1])
    return torch.where(rows[..., None] >= 0, sorted_rows[rows], 0)

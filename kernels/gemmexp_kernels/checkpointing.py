"""Tells a forward pass whether it is running under activation checkpointing. PyTorch has no public way to ask."""

import weakref
from collections import deque
from dataclasses import dataclass
from types import FunctionType

import torch

_MOST_CALLS_IN_FLIGHT = 256


def is_recomputation() -> bool:
    """A forward pass within a backward one repeats an earlier call, and must leave no trace of its own."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def may_get_gradients() -> bool:
    """Reentrant checkpointing runs its first pass inside a Function, where gradients of both modes are off."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@dataclass(frozen=True)
class _Call:
    sequence: int
    """The number that autograd's next node would have got."""
    region: weakref.ref | None
    value: torch.Tensor


class CallLog:
    """Keeps a tensor from each checkpointed call of one module, and returns it when that call is recomputed.

    Autograd numbers its nodes in forward order, and a recomputation runs within one of them. A reentrant checkpoint's
    node comes just before its calls. Otherwise the node is a late one of the checkpointed region, whose calls all ran
    under one pair of saved-tensor hooks.
    """

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS_IN_FLIGHT)
        self._replaying, self._replayed = (-1, -1), 0

    def record(self, value: torch.Tensor) -> None:
        region = _region() if torch.is_grad_enabled() else None
        if region is not None or (not torch.is_grad_enabled() and may_get_gradients()):
            self._calls.append(_Call(torch.autograd._get_sequence_nr(), region, value.clone()))

    def recall(self) -> torch.Tensor | None:
        """None outside a recomputation, or if its call is not known."""
        if (node := torch._C._current_autograd_node()) is None:
            return None
        sequence = node._sequence_nr()
        replaying = torch._C._current_graph_task_id(), sequence
        self._replaying, self._replayed = replaying, self._replayed + 1 if replaying == self._replaying else 0
        last = next((call for call in reversed(self._calls) if call.sequence <= sequence), None)
        if _region() is not None and last is not None and last.region is not None:
            calls = [call for call in self._calls if call.region == last.region]
        else:
            calls = [call for call in self._calls if call.sequence > sequence and call.region is None]
        return calls[self._replayed].value if self._replayed < len(calls) else None


def _region() -> weakref.ref | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return weakref.ref(hooks[0]) if hooks and isinstance(hooks[0], FunctionType) else None

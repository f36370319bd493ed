"""Tells a forward pass whether it is running under activation checkpointing. PyTorch has no public way to ask."""

import torch


def is_recomputation() -> bool:
    """A forward pass within a backward one repeats an earlier call, and must leave no trace of its own."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def may_get_gradients() -> bool:
    """Reentrant checkpointing runs its first pass inside a Function, where gradients of both modes are off."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())

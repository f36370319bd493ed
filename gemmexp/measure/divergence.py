"""How far a converted model's predictions are from those of the 16-bit model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels import DelayedScaling

_TOKENS_AT_ONCE = 64


@dataclass(frozen=True)
class Divergence:
    """Each is over all the tokens that were predicted."""

    kl: float
    """The mean of KL(16-bit || converted), in nats."""
    top1: float
    """The share of tokens at which both models' likeliest next token is the same."""
    perplexity: float
    base_perplexity: float
    tokens: int


@torch.no_grad()
def predictions(model: Any, windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each window's logits for all its tokens but the first, on the host."""
    for window in windows:
        yield model(window.to(model.device), use_cache=False).logits[0, :-1].cpu()


def calibrate(model: Any, window: Tensor) -> None:
    """Lets delayed scales see one window, and then follow the text, as they follow the batches in training."""
    scalings = [module.train() for module in model.modules() if isinstance(module, DelayedScaling)]
    if scalings:
        next(predictions(model, [window]))


def divergence(windows: Sequence[Tensor], base: Iterable[Tensor], converted: Iterable[Tensor]) -> Divergence:
    totals = torch.zeros(4, dtype=torch.float64)
    for window, base_logits, logits in zip(windows, base, converted, strict=True):
        parts = (each.split(_TOKENS_AT_ONCE) for each in (window[0, 1:], base_logits, logits))
        for part in zip(*parts, strict=True):
            totals += _sums(*part)
    tokens = sum(window.shape[1] - 1 for window in windows)
    means = totals / tokens
    kl, top1, perplexity, base_perplexity = *means[:2].tolist(), *means[2:].exp().tolist()
    return Divergence(kl, top1, perplexity, base_perplexity, tokens)


def _sums(targets: Tensor, base_logits: Tensor, logits: Tensor) -> Tensor:
    log_p, log_q = base_logits.float().log_softmax(1), logits.float().log_softmax(1)
    # A token that the model rules out adds nothing, where 0 x inf would be NaN.
    kl = torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(1)
    losses = (-each.gather(1, targets[:, None])[:, 0] for each in (log_q, log_p))
    return torch.stack([kl, (log_p.argmax(1) == log_q.argmax(1)).float(), *losses]).sum(1, dtype=torch.float64)

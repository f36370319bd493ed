"""The public quantizers whose one scale is known beforehand, so that x is read only once."""

from collections.abc import Callable
from typing import Any, Self

import torch

from gemmexp_kernels import backends, traced
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import Quantized, allocate, describe
from gemmexp_kernels.quantizers.api import checked, implementation, quantize_into
from gemmexp_kernels.quantizers.reference import Ring

_MAILBOXES = 1024


def quantize_scaled(
    x: torch.Tensor,
    format: Format,
    multiplier: torch.Tensor,
    amax: torch.Tensor,
    *,
    dual: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Casts x [rows, columns] times `multiplier`, and raises `amax` to x's largest magnitude. Both are one fp32.

    Returns a Quantized or, if `dual`, that and its transpose.
    """
    for name, tensor in (("multiplier", multiplier), ("amax", amax)):
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32 or tensor.numel() != 1:
            raise ValueError(f"{name} must be a tensor of one fp32, not {describe(tensor)}")
    return _cast(x, format, dual, [multiplier, amax], 0, backend)


class DelayedScaling(torch.nn.Module):
    """Quantizes one tensor of a model step after step, with the scale that its earlier values call for.

    A call casts with `multiplier`, which starts at 1. In the same launch, x's largest magnitude replaces the oldest
    in `history`, and the multiplier becomes the format's largest code over 2^margin times the history's largest.
    A tensor of zeros changes nothing. One instance serves one stream at a time.
    """

    multiplier: torch.Tensor
    history: torch.Tensor
    position: torch.Tensor
    _mailboxes: torch.Tensor

    def __init__(
        self,
        format: Format,
        *,
        amax_history: int = 1024,
        margin: int = 0,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if amax_history < 1 or not 0 <= margin < 64:
            raise ValueError(f"amax_history must be positive and margin from 0 to 63, not {amax_history} and {margin}")
        self.format, self.margin = format, margin
        self.backend: Backend = backend
        self.register_buffer("multiplier", torch.ones(1, dtype=torch.float32, device=device))
        self.register_buffer("history", torch.zeros(amax_history, dtype=torch.float32, device=device))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int32, device=device))
        self.register_buffer("_mailboxes", torch.zeros(_MAILBOXES, dtype=torch.int32, device=device), persistent=False)

    def forward(self, x: torch.Tensor, dual: bool = False) -> Any:
        """A Quantized or, if `dual`, that and its transpose."""
        state = [self.multiplier, self.history, self.position, self._mailboxes]
        return _cast(x, self.format, dual, state, self.margin, self.backend)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """The state follows a model to another device, but not to another type."""
        for name, buffer in list(self.named_buffers()):
            moved = fn(buffer)
            setattr(self, name, moved if moved.dtype == buffer.dtype else buffer.to(moved.device))
        self._mailboxes.zero_()
        return self


def _cast(x: torch.Tensor, format: Format, dual: bool, state: list[torch.Tensor], margin: int, backend: Backend) -> Any:
    """`state` is the multiplier and then the amax, or the ring's tensors."""
    x = checked(x, format, (2,))
    if format.scheme != "tensor":
        raise ValueError(f'a given scale needs FP8 with block="tensor", not {format.name}')
    if any(tensor.device != x.device for tensor in state):
        raise ValueError(f"x is on {x.device}, so its multiplier and amax must be too")
    results = [allocate(each.shape, format, x.device) for each in ((x, x.T) if dual else (x,))]
    (traced.fill_scaled if torch.compiler.is_compiling() else fill)(x, results, state, margin, backend)
    return tuple(results) if dual else results[0]


def fill(x: torch.Tensor, results: list[Quantized], state: list[torch.Tensor], margin: int, backend: Backend) -> None:
    rowwise, transposed = results[0], results[1] if len(results) > 1 else None
    if not x.numel():
        quantize_into(x, rowwise, transposed)
        return
    to = state[1] if len(state) == 2 else Ring(state[1], state[2], state[3], margin)
    with backends.on(x.device):
        implementation(backend, x.device, rowwise.format).fill_scaled(x, rowwise, transposed, state[0], to)

"""The public quantizers whose one scale is known beforehand, so that x is read only once."""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.checkpointing import CallLog
from gemmexp_kernels.columnwise import allocate_grouped
from gemmexp_kernels.formats import NAMED, Format
from gemmexp_kernels.quantized import Quantized, allocate, describe
from gemmexp_kernels.quantizers.api import checked, implementation, quantize_grouped_into, quantize_into
from gemmexp_kernels.quantizers.reference import Ring, Rounding
from gemmexp_kernels.splits import Splits
from gemmexp_kernels.traced import flat, one_way, two_ways, whole

_MAILBOXES = 512
_CALLS: WeakKeyDictionary[torch.nn.Module, CallLog] = WeakKeyDictionary()
"""Outside the modules, since a copy or a pickle of one has no calls in flight."""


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
    return cast(checked(x, format, (2,)), format, dual, [multiplier, amax], 0, None, backend)


class DelayedScaling(torch.nn.Module):
    """Quantizes one tensor of a model step after step, with the scale that its earlier values call for.

    A call casts with `multiplier`, which starts at 1. In the same launch, x's largest magnitude replaces the oldest
    in `history`, and the multiplier becomes the format's largest code over 2^margin times the history's largest.
    A tensor of zeros changes nothing, nor does a call after `eval()`. One instance serves one stream at a time.
    With `groups`, each group has a multiplier and a history of its own, which a second launch renews.
    """

    multiplier: torch.Tensor
    history: torch.Tensor
    position: torch.Tensor
    _previous: torch.Tensor
    _mailboxes: torch.Tensor

    def __init__(
        self,
        format: Format,
        *,
        amax_history: int = 1024,
        margin: int = 0,
        groups: int | None = None,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if amax_history < 1 or not 0 <= margin < 64:
            raise ValueError(f"amax_history must be positive and margin from 0 to 63, not {amax_history} and {margin}")
        if groups is not None and groups < 1:
            raise ValueError(f"groups must be positive, not {groups}")
        self.format, self.margin, self.groups = format, margin, groups
        history = (amax_history,) if groups is None else (groups, amax_history)
        self.backend: Backend = backend
        self.register_buffer("multiplier", torch.ones(groups or 1, dtype=torch.float32, device=device))
        self.register_buffer("history", torch.zeros(history, dtype=torch.float32, device=device))
        self.register_buffer("position", torch.zeros(groups or 1, dtype=torch.int32, device=device))
        self.register_buffer("_previous", self.multiplier.clone(), persistent=False)
        self.register_buffer("_mailboxes", torch.zeros(_MAILBOXES, dtype=torch.int32, device=device), persistent=False)

    def reset_parameters(self) -> None:
        """Forgets all that it has seen."""
        self.multiplier.fill_(1)
        self._previous.fill_(1)
        for zeros in (self.history, self.position, self._mailboxes):
            zeros.zero_()

    def forward(self, x: torch.Tensor, dual: bool = False, splits: Splits | None = None, again: bool = False) -> Any:
        """A Quantized or, if `dual`, that and its transpose.

        With `groups`, x is a batch of one matrix for each, or rows divided by `splits` as in `quantize_grouped`.
        There `again` changes nothing, and casts with an earlier multiplier: that of the call which activation
        checkpointing is recomputing, or else that of the previous call.
        """
        x = checked(x, self.format, (3,) if self.groups and splits is None else (2,))
        if (count := len(splits) if splits is not None else len(x) if x.ndim == 3 else None) != self.groups:
            raise ValueError(f"this DelayedScaling was made with groups={self.groups}, but was given {count}")
        if again and not self.groups:
            raise ValueError("only a DelayedScaling with groups keeps its previous multiplier, which `again` needs")
        return cast(x, self.format, dual, state_for_call(self, again), self.margin, splits, self.backend)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """With `assign=True` the state may arrive on another device."""
        super()._load_from_state_dict(*args, **kwargs)
        if self._mailboxes.device != self.multiplier.device:
            self._mailboxes = torch.zeros_like(self._mailboxes, device=self.multiplier.device)
            self._previous = self.multiplier.clone()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """The state follows a model to another device, but not to another type."""
        for name, buffer in list(self.named_buffers()):
            moved = fn(buffer)
            setattr(self, name, moved if moved.dtype == buffer.dtype else buffer.to(moved.device))
        self._mailboxes.zero_()
        return self


def state_for_call(scaling: DelayedScaling, again: bool) -> list[torch.Tensor]:
    """What `cast` takes for one call. Ask outside an autograd Function, within which checkpointing cannot be seen."""
    log = _CALLS.setdefault(scaling, CallLog()) if scaling.groups and not torch.compiler.is_compiling() else None
    if again:
        own = log.recall() if log else None
        return [scaling._previous if own is None else own, torch.zeros_like(scaling.multiplier)]
    if scaling.groups:
        scaling._previous.copy_(scaling.multiplier)
    if log:
        log.record(scaling.multiplier)
    if scaling.training:
        return [scaling.multiplier, scaling.history, scaling.position, scaling._mailboxes]
    return [scaling.multiplier, torch.zeros_like(scaling.multiplier)]


def cast(
    x: torch.Tensor,
    format: Format,
    dual: bool,
    state: list[torch.Tensor],
    margin: int,
    splits: Splits | None,
    backend: Backend,
) -> Any:
    """`state` is the multiplier and then the amax, or the ring's tensors."""
    if format.scheme != "tensor":
        raise ValueError(f'a given scale needs FP8 with block="tensor", not {format.name}')
    if any(tensor.device != x.device for tensor in state):
        raise ValueError(f"x is on {x.device}, so its multiplier and amax must be too")
    if splits is None:
        results = [allocate(each.shape, format, x.device) for each in ((x, x.mT) if dual else (x,))]
    else:
        results = allocate_grouped(x, format, len(splits), dual)
    if torch.compiler.is_compiling():
        _fill_scaled(x, format.name, flat(*results), *two_ways(splits), state, margin, backend)
    else:
        fill(x, results, splits, state, margin, backend)
    return tuple(results) if dual else results[0]


def fill(
    x: torch.Tensor,
    results: list[Quantized],
    splits: Splits | None,
    state: list[torch.Tensor],
    margin: int,
    backend: Backend,
) -> None:
    rowwise, transposed = results[0], results[1] if len(results) > 1 else None
    splits = None if splits is None else split_rules.checked(splits, None, len(x))
    if not x.numel():
        quantize_into(x, rowwise, transposed)
        return
    multiplier, kernels = state[0], implementation(backend, x.device, rowwise.format)
    to = state[1] if len(state) == 2 else Ring(state[1], state[2], state[3], margin)
    with backends.on(x.device):
        if x.ndim == 2 and splits is None:
            kernels.fill_scaled(x, rowwise, transposed, multiplier, to)
            return
        amax = torch.zeros_like(multiplier) if isinstance(to, Ring) else to
        if splits is None:
            kernels.fill_scaled(x, rowwise, transposed, multiplier, amax)
        else:
            quantize_grouped_into(x, splits, results, Rounding(multiplier=multiplier, amax=amax), backend)
        if isinstance(to, Ring):
            kernels.update_rings(to, multiplier, amax, rowwise.format)


@torch.library.custom_op("gemmexp::fill_scaled", mutates_args=("results", "state"))
def _fill_scaled(
    x: torch.Tensor,
    format: str,
    results: list[torch.Tensor],
    splits: torch.Tensor | None,
    counts: list[int] | None,
    state: list[torch.Tensor],
    margin: int,
    backend: str,
) -> None:
    operands = [whole(results[i : i + 2], NAMED[format]) for i in range(0, len(results), 2)]
    fill(x, operands, one_way(splits, counts), state, margin, backend)  # type: ignore[arg-type]

"""Repeats a product without checking and planning it again, which takes longer than a small one runs.

Calls are alike if their tensors differ only in their addresses. No tensor is kept alive.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from gemmexp_kernels.quantized import Quantized

Addresses = tuple[int, int, int, int, int, int]
"""Of x's codes and scales, of w's, of the splits and of the bias; 0 for what is absent."""
_Bind = Callable[[Addresses, int], Callable[[], None]]

_MOST_REMEMBERED = 4096


class Launched(NamedTuple):
    bind: _Bind
    """From the addresses, and the result's, to the same launch on those."""
    addresses: Addresses


class _Known(NamedTuple):
    bind: _Bind
    allocate: Callable[[], torch.Tensor]


_known: dict[Hashable, _Known] = {}


def repeat(x: Quantized, w: Quantized, splits: Any, bias: Any, settings: Hashable) -> torch.Tensor | None:
    """The product, if one like it has been remembered."""
    kind, addresses = _describe(x, w, splits, bias, settings)
    if (known := _known.get(kind)) is None:
        return None
    out = known.allocate()
    _bound(known.bind, addresses, out.data_ptr())()
    return out


def remember(
    x: Quantized, w: Quantized, splits: Any, bias: Any, settings: Hashable, launched: Launched, out: torch.Tensor
) -> None:
    """Unless the launch read a converted copy of an argument, which the next call would have to make too."""
    kind, addresses = _describe(x, w, splits, bias, settings)
    if addresses == launched.addresses:
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        # `torch.empty` takes twice as long to parse its arguments.
        allocate = functools.partial(
            torch.empty_strided, (*out.shape,), out.stride(), dtype=out.dtype, device=out.device
        )
        _known[kind] = _Known(launched.bind, allocate)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _bound(bind: _Bind, addresses: Addresses, out: int) -> Callable[[], None]:
    return bind(addresses, out)


def _describe(x: Quantized, w: Quantized, splits: Any, bias: Any, settings: Hashable) -> tuple[Hashable, Addresses]:
    x_kind, x_codes, x_scales = _operand(x)
    w_kind, w_codes, w_scales = _operand(w)
    splits_kind, splits_at = (None, 0) if splits is None else _tensor(splits)
    bias_kind, bias_at = (None, 0) if bias is None else _tensor(bias)
    return (x_kind, w_kind, splits_kind, bias_kind, settings), (
        x_codes,
        x_scales,
        w_codes,
        w_scales,
        splits_at,
        bias_at,
    )


def _operand(operand: Quantized) -> tuple[Hashable, int, int]:
    codes, scales = operand.codes, operand.scales
    at = codes.data_ptr()
    kind = operand.format.name, codes.shape, codes.stride(), codes.get_device(), at % 16
    if scales is None:
        return kind, at, 0
    return (kind, scales.shape, scales.stride()), at, scales.data_ptr()


def _tensor(value: Any) -> tuple[Hashable, int]:
    """Anything but a tensor has no address that a launch could have read."""
    if not isinstance(value, torch.Tensor):
        return "other", -1
    return (value.dtype, value.shape, value.stride(), value.get_device()), value.data_ptr()

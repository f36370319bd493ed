"""A plan is a GEMM that is ready to launch. One cache holds them, by all that a call has but its tensors' addresses."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.backends.interface import ExpertOperands, Launcher, Operands, QuantizingOperands, SparseOperands
from gemmexp_kernels.columnwise import group_scales
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.matmul import select
from gemmexp_kernels.matmul.describe import Described
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.sparse_matrix import stored
from gemmexp_kernels.spec import GemmSpec, Problem

_MOST_PLANS = 4096


@dataclass(frozen=True, eq=False)
class Plan:
    """Keeps no tensor alive."""

    spec: GemmSpec
    problem: Problem
    id: str
    """Of its config."""
    launch: Launcher
    allocate: Callable[[], torch.Tensor]
    """Makes another output like that of the call which was planned."""


_plans: dict[Hashable, Plan] = {}
cached = _plans.get


def make(
    key: Hashable,
    described: Described,
    operands: Operands | ExpertOperands | QuantizingOperands | SparseOperands,
    backend: Backend,
    config: str | None,
    sm_margin: int,
) -> Plan:
    """Plans a call whose arguments have been checked, and keeps the plan under `key`."""
    (spec, problem), out = described, stored(operands.out)
    problem = problem._replace(sm_margin=checked_margin(sm_margin, out.device))
    choice = select.select(spec, problem, out.device, backend, config)
    launch = choice.build(spec, problem, out.device)
    if isinstance(operands, Operands) and choice.backend != "reference":
        as_given = choice.backend == "hopper" and not choice.config.upconverts and _is_ready(spec, operands)
        launch = launch if as_given else functools.partial(_staged, spec, choice.config.upconverts, launch)
    # `torch.empty` takes twice as long to parse its arguments.
    allocate = functools.partial(torch.empty_strided, (*out.shape,), out.stride(), dtype=out.dtype, device=out.device)
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    return _plans.setdefault(key, Plan(spec, problem, choice.config.id, launch, allocate))


def forget() -> None:
    """Later calls are planned again, from the tables as they are then."""
    _plans.clear()
    select.forget()


@contextlib.contextmanager
def recording() -> Iterator[list[Plan]]:
    """When the block ends, the list has the plans that it used, on any thread."""
    earlier = dict(_plans)
    used: list[Plan] = []
    _plans.clear()
    try:
        yield used
    finally:
        used += _plans.values()
        _plans.update(earlier)


def checked_margin(sm_margin: int, device: torch.device) -> int:
    sms = backends.sm_count(device)
    with contextlib.suppress(TypeError):
        if (margin := operator.index(sm_margin)) >= 0 and (sms is None or margin < sms):
            return margin
    fewer = "" if sms is None else f", and fewer than the GPU's {sms}"
    raise ValueError(f"sm_margin is a number of SMs to leave free: 0 or more{fewer}, not {sm_margin!r}")


def operand_key(operand: Quantized) -> Hashable:
    codes, scales, format, whole = operand.codes, operand.scales, operand.format, operand.tensor_scale
    key = format.name, codes.shape, codes.stride(), codes.get_device(), codes.data_ptr() % 16
    if isinstance(operand, Packed):
        return key, operand.size, operand.layout, tensor_key(scales), tensor_key(whole)
    if scales is None:
        return key
    # Every call pays for each look-up, and the codes decide the scales' shape unless one may be repeated for each row.
    return key, scales.stride(), format.block != "tensor" or scales.shape, whole is None or tensor_key(whole)


def tensor_key(value: Any) -> Hashable:
    """What is no tensor matches no plan, unless it is None or checked splits."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.get_device(), value.data_ptr() % 16
    return len(value) if isinstance(value, list) else "other"


def _is_ready(spec: GemmSpec, operands: Operands) -> bool:
    """Whether `_staged` would change nothing."""
    splits, bias, device = operands.splits, operands.bias, operands.out.device
    counted = isinstance(splits, torch.Tensor) and (splits.dtype, splits.device) == (torch.int32, device)
    contiguous = all(each.is_contiguous() for each in (splits, bias) if isinstance(each, torch.Tensor))
    return (splits is None or counted) and contiguous and not (spec.schedule == "k_grouped" and spec.row_scaled)


def _staged(spec: GemmSpec, upconverts: bool, launch: Launcher, operands: Operands) -> None:
    """Launches after the copies and conversions that a GPU's backends need."""
    a, b, out, splits, bias, _ = operands
    counts = None if splits is None else split_rules.on_device(splits, out.device)
    columnwise, scales = spec.schedule == "k_grouped", operands.gathered_scales
    if spec.row_scaled and columnwise and counts is not None:
        scales = group_scales(a, counts), group_scales(b, counts)
    elif spec.row_scaled and (spec.emulated or spec.dequantizes):
        scales = operands.row_scales()
    if upconverts:
        from gemmexp_kernels.backends.triton.upconvert import upconvert, upconvert_columnwise

        with backends.on(out.device):
            if columnwise and counts is not None:
                a, b = upconvert_columnwise(a), upconvert_columnwise(b)
                counts = split_rules.tiles_of(counts, BLOCK) * BLOCK
            else:
                a, b = upconvert(a), upconvert(b) if spec.emulated else b
    launch(Operands(a, b, out.detach(), counts, None if bias is None else bias.detach().contiguous(), scales))

"""What a provider's `reload` and `unpack` may do outside its timed call, and how that is found out."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemmexp.measure.gate import Gate, tensors_in
from gemmexp.measure.timers import synchronize
from gemmexp.ops.workload import Wrong
from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.spec.case import Case

_ATTEMPTS = 5
_ONLY_MOVES = "its {} is not timed, so it may only move data; it {}"
_MATMULS = {"mv", "addmv", "dot", "vdot", "matmul", "linear", "einsum", "tensordot", "convolution", "conv1d", "conv2d"}
_COPIES = {"clone", "copy", "copy_", "_to_copy"}
_SELECTIONS = {"where", "masked_fill", "fill", "zero"}
_SUMS = {"sum", "cumsum", "mean", "amax", "max", "norm", "add", "reduce"}
_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_MOST_PASSES, _FREE_ELEMENTS = 16, 1 << 16
_HOST_US, _HOST_US_PER_OPERATOR, _LAUNCH_US = 300.0, 100.0, 20.0
_SLOW_COPY_BYTES_PER_US = {"cpu": 500.0, "cuda": 250e3}


def with_timed_hooks(way: Prepared, case: Case, working: Collection[str] = ()) -> Prepared:
    """A hook is part of the call if it is in `working`, or if a pass over the activations is part of the work."""
    variant = OPS[case.op][case.variant]
    reload = way.reload if variant.layer or not variant.flops or "reload" in working else None
    unpack = way.unpack if not variant.flops or "unpack" in working else None
    if reload is None and unpack is None:
        return way

    def call(*arguments: Any) -> Any:
        if reload is not None:
            reload()
        returned = way.call(*arguments)
        return returned if unpack is None else unpack(returned)

    return replace(way, call=call, reload=None if reload else way.reload, unpack=None if unpack else way.unpack)


def require_cheap_kernels(gate: Gate, hook: str, kernels_us: float, call_us: float) -> None:
    """A small kernel takes as long as its launch, so a hook's may take as long as a short call."""
    _require_cheap(gate, hook, kernels_us, min(call_us, _LAUNCH_US))


def _require_cheap(gate: Gate, hook: str, spent_us: float, slack_us: float) -> None:
    allowed_us = slack_us + _nbytes(gate, hook) / _SLOW_COPY_BYTES_PER_US[gate.workload.device.type]
    if spent_us > allowed_us:
        spent = f"{spent_us:.3g} us outside PyTorch's operators, and a slow copy would take {allowed_us:.3g} us"
        raise Wrong(_ONLY_MOVES.format(hook, f"spent {spent}"))


def _nbytes(gate: Gate, hook: str) -> int:
    """Of what the hook has to lay out."""
    return gate.operands.activation_bytes if hook == "reload" else sum(2 * y.numel() for y in gate.expected.values())


def inspect_hook(gate: Gate, name: str, run: Callable[[], object], data: list[torch.Tensor], emulated: bool) -> str:
    """An operator that converts `data` or computes with it, if any. Raises Wrong if the hook could be the GEMM.

    The least of several times counts, since a busy host can delay any one.
    """
    device = gate.workload.device
    for attempts_left in reversed(range(_ATTEMPTS)):
        if name == "reload":
            gate.operands.scramble()  # Or it could skip its work.
        synchronize(device)
        with _Operators(device, data, emulated) as operators:
            started = time.perf_counter()
            run()
            synchronize(device)
            spent_us = (time.perf_counter() - started - operators.seconds) * 1e6
        if operators.matmul:
            raise Wrong(_ONLY_MOVES.format(name, f"calls {operators.matmul}"))
        if operators.computed > _MOST_PASSES * _nbytes(gate, name) + _FREE_ELEMENTS:
            raise Wrong(_ONLY_MOVES.format(name, f"computes {operators.computed} values"))
        try:
            _require_cheap(gate, name, spent_us, _HOST_US + _HOST_US_PER_OPERATOR * operators.count)
            break
        except Wrong:
            if not attempts_left:
                raise
    return operators.work


class _Operators(TorchDispatchMode):
    """What PyTorch's own operators do within it, and how long they take."""

    def __init__(self, device: torch.device, data: Iterable[torch.Tensor], emulated: bool) -> None:
        super().__init__()
        self._device, self._emulated, self.matmul, self.work = device, emulated, "", ""
        # Holding each copy keeps its address from going to another tensor.
        self._data = {_memory(tensor): tensor for tensor in data}
        self.count, self.computed, self.seconds = 0, 0, 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it means importing it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.count += 1
        # Views are timed too: in inference mode `to`, `contiguous` and `reshape` arrive as views, and may copy.
        if func.namespace != "aten":
            return self._follow(func, args, func(*args, **kwargs or {}))
        synchronize(self._device)
        started, name = time.perf_counter(), func.overloadpacket.__name__
        result = self._follow(func, args, func(*args, **kwargs or {}))
        if any(word.endswith("mm") or word in _MATMULS for word in name.split("_")):
            self.matmul = f"torch's {name}"
        if torch.Tag.pointwise in func.tags and name not in _COPIES and isinstance(result, torch.Tensor):
            self.computed += result.numel()
        synchronize(self._device)
        self.seconds += time.perf_counter() - started
        return result

    def _follow(self, func: Any, args: Sequence[Any], result: Any) -> Any:
        """Follows the data through its copies, and notes an operator that changes its type or its values."""
        name = func.overloadpacket.__name__.rstrip("_")
        read = [tensor for tensor in tensors_in(args) if _memory(tensor) in self._data]
        made = [tensor for tensor in tensors_in(result) if not (func.is_view and _memory(tensor) in self._data)]
        if not (read and made) or name.startswith("new_") or name.endswith("_like"):
            return result
        types = {tensor.dtype for tensor in (*read, *made)}
        # A device with no 16-bit arithmetic works in fp32, and its rows say so.
        converts = len(types) > 1 and not (self._emulated and self._device.type == "cpu" and types <= _FLOATS)
        pointwise = torch.Tag.pointwise in func.tags and name not in _COPIES | _SELECTIONS
        if converts or pointwise or _SUMS.intersection(name.split("_")):
            self.work = self.work or str(func.overloadpacket)
        self._data |= {_memory(tensor): tensor for tensor in made}
        return result


def _memory(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)

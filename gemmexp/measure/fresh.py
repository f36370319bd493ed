"""New activations for each timed sample, and a check of what the sample made of them.

Rows of the activations are negated at random. That changes no scale and no kernel's work, and the exact results
follow from those that the gate has, with no new reference GEMM. Nothing here waits for the device until the end.
"""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmexp.measure.gate import Gate
from gemmexp.measure.launcher import Launcher
from gemmexp.measure.timers import Reading, Timer
from gemmexp.ops.workload import Result, Signs, Wrong
from gemmexp.providers.base import Prepared
from gemmexp_kernels.quantized import Quantized, describe

_MOST_ELEMENTS = 1 << 22
"""Of one result in one check. Of a larger one, each check takes every n-th row, from another first row."""
_SPARE_SIGNS = 1 << 14
_MOST_ADDITIONS = 2
_EXTRA_LAUNCHES = 10


class _Wanted(NamedTuple):
    """A round's rows of one result: (exact - bias) * signs + bias."""

    exact: torch.Tensor
    signs: torch.Tensor
    magnitudes: torch.Tensor
    bias: torch.Tensor | None


class _Errors:
    """One result's errors in call after call. A GPU reduces many calls' at once, which saves launches."""

    def __init__(self, device: torch.device) -> None:
        # On a CPU, touching new memory takes ten times as long as the check.
        self._room = _MOST_ELEMENTS if device.type == "cuda" else 0
        self._calls = self._magnitudes = torch.empty(0, dtype=torch.float32, device=device)
        self._largest: list[torch.Tensor] = []
        self._pending = self.count = 0

    def next(self, magnitudes: torch.Tensor) -> torch.Tensor:
        """Where to write one more call's."""
        if magnitudes is not self._magnitudes or self._pending == len(self._calls):
            self._reduce()
            self._magnitudes = magnitudes
            self._calls.resize_(max(1, self._room // magnitudes.numel()), *magnitudes.shape)
        self._pending, self.count = self._pending + 1, self.count + 1
        return self._calls[self._pending - 1]

    @functools.cached_property
    def largest(self) -> list[float]:
        """Of each call's, over their magnitudes. To be read after the last call."""
        self._reduce()
        return torch.cat(self._largest).tolist()

    def _reduce(self) -> None:
        if self._pending:
            self._largest.append(self._calls[: self._pending].div_(self._magnitudes).abs_().flatten(1).amax(1))
        self._pending = 0


class Fresh:
    """The activations that a gate's candidates share. They change as soon as a candidate would see them twice."""

    def __init__(self, gate: Gate) -> None:
        self.gate, self.round = gate, 0
        self._workload, self._random = gate.workload, random.Random(gate.workload.case.seed)
        self._pools: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._biases = gate.workload.biases()
        self._wanted: dict[str, _Wanted] = {}
        self.errors = {name: _Errors(gate.workload.device) for name in gate.expected}
        self.signs = Signs()

    def advance(self) -> None:
        change = self._workload.signs(self.gate.operands.inputs, self._draw)
        for operand, signs in change.operands:
            _negate(operand, signs)
        self.signs = change * self.signs if self.round else change
        self.round += 1
        self._wanted.clear()

    def undo(self) -> None:
        """Back to the gate's activations, but for what a provider has done to them."""
        for operand, signs in self.signs.operands:
            _negate(operand, signs)

    def rows(self, name: str) -> slice:
        exact = self.gate.expected[name]
        step = min(math.ceil(exact.numel() / _MOST_ELEMENTS), exact.shape[-2])
        return slice(self.round % step, None, step)

    def compare(self, name: str, result: Result, additions: int) -> int:
        """Adds its errors, times `additions`, to `errors`, and returns their place there."""
        exact, signs, magnitudes, bias = self._wanted.get(name) or self._want(name, result.dtype)
        if (actual := result.actual.detach()).shape != exact.shape:
            raise Wrong(f"{name} changed its shape: some of its rows are {describe(actual)}")
        errors = self.errors[name].next(magnitudes)
        if actual.itemsize == 1:  # FP8 has no arithmetic.
            actual = errors.copy_(actual)
        torch.addcmul(actual, exact, signs, value=-additions, out=errors)
        if bias is not None:
            errors.addcmul_(bias, signs - 1, value=additions)
        return self.errors[name].count - 1

    def _want(self, name: str, dtype: torch.dtype) -> _Wanted:
        rows, whole = self.rows(name), self.gate.expected[name]
        signs, magnitudes = self.signs.results[name], self.gate.magnitudes(name, dtype).of(rows)
        if (bias := self._biases.get(name)) is not None:
            bias = _some(bias, rows)
            magnitudes = magnitudes + bias.abs()
        return self._wanted.setdefault(name, _Wanted(whole[..., rows, :], _some(signs, rows), magnitudes, bias))

    def _draw(self, count: int) -> torch.Tensor:
        """A run of a longer sequence, which costs no launch. It begins with -1, so that even one row changes."""
        if count not in self._pools:
            generator = torch.Generator().manual_seed(self._random.getrandbits(32))
            pool = torch.randint(2, (count + _SPARE_SIGNS, 1), dtype=torch.int64, device="cpu", generator=generator)
            pool = pool * 2 - 1
            starts = (pool[:_SPARE_SIGNS, 0] < 0).nonzero()[:, 0].tolist()
            self._pools[count] = pool.to(self._workload.device), starts
        pool, starts = self._pools[count]
        first = self._random.choice(starts)
        return pool[first : first + count]


class Checker:
    """Stands before and after each of one candidate's turns."""

    def __init__(self, fresh: Fresh, way: Prepared, launcher: Launcher, reload: Launcher) -> None:
        self._reload = reload
        self._fresh, self._way, self._launcher, self._gate = fresh, way, launcher, fresh.gate
        self._round = self._first_launch = self._unchecked = 0
        self._steps = fresh.gate.workload.case.microbatches or 1
        self._checks: list[tuple[str, int, int, float]] = []
        self._fault: str | None = None
        self.hook_readings: dict[str, list[Reading]] = {}

    def before(self, timer: Timer | None = None) -> None:
        if self._round == self._fresh.round:
            self._fresh.advance()
        self._round, self._first_launch = self._fresh.round, self._launcher.launches
        if self._way.reload is not None:
            self._run_hook("reload", self._reload, timer)
        for name, total in self._gate.workload.totals(self._gate.operands.inputs).items():
            total[..., self._fresh.rows(name), :].zero_()

    def after(self, returned: Any, timer: Timer | None = None) -> None:
        launches, gate = self._launcher.launches - self._first_launch, self._gate
        adds = bool(gate.workload.totals(gate.operands.inputs))
        self._unchecked += max(0, launches - _MOST_ADDITIONS)
        if adds and launches > _MOST_ADDITIONS:
            return
        if self._way.unpack is not None:
            returned = self._run_hook("unpack", functools.partial(self._way.unpack, returned), timer)
        try:
            self._compare(returned, launches if adds else 1)
        except Wrong as wrong:
            self._fault = self._fault or str(wrong)

    def check_more(self) -> None:
        """Of a turn of many launches only the last is seen, so a fault with a period could keep out of sight."""
        for _ in range(min(self._unchecked, _EXTRA_LAUNCHES)):
            self.before()
            self.after(self._launcher())

    def require_right(self) -> None:
        if self._fault:
            raise Wrong(self._fault)
        checks = [(name, self._fresh.errors[name].largest[i] / sums, limit) for name, i, sums, limit in self._checks]
        if bad := [(name, error, limit) for name, error, limit in checks if not error <= limit]:
            (name, error, limit), names = bad[0], [check[0] for check in checks]
            how = f"an element's error was {error:.2g}, over the limit of {limit:.2g}"
            often = f"{sum(check[0] == name for check in bad)} of {names.count(name)} calls on new activations"
            raise Wrong(f"{name} was wrong in {often}: {how if math.isfinite(error) else 'it was NaN or infinite'}")

    def _run_hook(self, name: str, hook: Callable[[], Any], timer: Timer | None) -> Any:
        """Its first run is timed aside: a kernel can be too short for the host's clock, and still be the whole GEMM."""
        if timer is None or name in self.hook_readings:
            return hook()
        return timer.aside(hook, self.hook_readings.setdefault(name, []))

    def _compare(self, returned: Any, launches: int) -> None:
        gate, fresh = self._gate, self._fresh
        results = gate.workload.some_rows(gate.operands.inputs, returned, self._steps, gate.expected, fresh.rows)
        for name, result in results.items():
            additions = result.additions * launches
            limit = gate.timed_limit(name, result, self._way.own_quantizer or fresh.signs.rounds_anew)
            self._checks.append((name, fresh.compare(name, result, additions), additions, limit))


def _some(x: torch.Tensor, rows: slice) -> torch.Tensor:
    """Of a tensor that broadcasts to a result."""
    return x if x.shape[-2] == 1 else x[..., rows, :]


def _negate(operand: torch.Tensor | Quantized, signs: torch.Tensor) -> None:
    """In place, where the sign is -1. For codes of a byte or less, a sign holds along a whole row."""
    if isinstance(operand, torch.Tensor):
        operand.detach().mul_(signs)
    elif operand.scales is None:
        _negate(operand.codes, signs)
    elif operand.format.scheme == "integer":
        # The most negative code has no opposite.
        _negate(operand.scales, signs)
    else:
        codes = operand.codes.detach()
        words = codes.view(torch.int64 if codes.is_contiguous() and codes.shape[-1] % 8 == 0 else torch.int8)
        sign_bits = int.from_bytes((b"\x88" if operand.format.bits == 4 else b"\x80") * words.itemsize, signed=True)
        words.bitwise_xor_(signs.to(words.dtype) & sign_bits)

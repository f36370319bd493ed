"""The accuracy gate: no call is timed, and no time is kept, unless the call's results are right."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gemmexp.measure.distance import Distance, Magnitudes, distance
from gemmexp.measure.operands import Operands
from gemmexp.measure.token_errors import token_errors
from gemmexp.ops.workload import Result, Tensors, Workload, Wrong, decoded, unquantized
from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.spec.messages import Accuracy
from gemmexp_kernels.quantized import Quantized, describe

Prepare = Callable[[Any], Mapping[str, Prepared]]
"""From inputs to a provider's ways of doing the work."""

CHECKED_STEPS = 2
_FINGERPRINT_ELEMENTS = 1 << 16
_OWN_QUANTIZER_MARGIN = 1.1
_OWN_QUANTIZER_TILE_MARGIN = 2.0
_OWN_QUANTIZER_ELEMENT_MARGIN = 2.5
_ROW_MARGIN = 2.5
_LEAST_DEVIATIONS, _DEVIATIONS = 4, 10
"""An element may be off by this many times the relative L2 error: the recipe's limit, and the worst tile's own."""


@dataclass(frozen=True)
class Verdict:
    accuracy: Accuracy
    notes: Mapping[str, Any]


@dataclass(frozen=True)
class Admitted:
    ways: Mapping[str, Prepared]
    verdicts: Mapping[str, Verdict]
    prepare_s: float
    """Preparing and the first calls, which is where kernels are compiled."""


class Gate:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.operands = workload, Operands(workload)
        self.steps = min(workload.case.microbatches or 1, CHECKED_STEPS)
        self.expected = self._exact(decoded)
        ideal = self.expected if workload.is_lossless else self._exact(unquantized)
        workload.forget()
        self._magnitudes: dict[tuple[str, torch.dtype], Magnitudes] = {}
        self._format_errors = {name: distance(_matrices(name, self.expected), _matrices(name, ideal)) for name in ideal}
        self._notes = {**self._token_errors(ideal), **workload.source.notes}

    def magnitudes(self, name: str, dtype: torch.dtype) -> Magnitudes:
        if (name, dtype) not in self._magnitudes:
            self._magnitudes[name, dtype] = Magnitudes(_matrices(name, self.expected), dtype)
        return self._magnitudes[name, dtype]

    def admit(self, prepare: Prepare) -> Admitted:
        """Prepares on perturbed activations and checks on the real ones, which exposes work done while preparing."""
        try:
            return self._admit(prepare, perturbed=True)
        except Wrong as wrong:
            try:
                self._admit(prepare, perturbed=False)
            except Wrong:
                raise wrong from None
            advice = "do that work in the timed call, or give Prepared a reload"
            raise Wrong(f"it used the activations while preparing, and missed a change to them: {advice}") from None

    def check(self, prepared: Prepared, run: Callable[[], Any], stale: Any, steps: int) -> Verdict:
        """Checks `run`, which does `steps` microbatches. `stale` is a list that holds only what it returned before."""
        _poison(stale.pop())
        self.workload.reset(self.operands.inputs, self.expected)
        returned = run()
        self.operands.require_intact()
        if prepared.unpack is not None:
            returned = prepared.unpack(returned)
        results = self.workload.results(self.operands.inputs, returned, steps, self.expected)
        own_quantizer = prepared.own_quantizer or self.workload.requantizes
        verdicts = [self._judge(name, result, own_quantizer) for name, result in results.items()]
        kernel, format = [errors for errors, _, _ in verdicts], self._format_errors.values()
        accuracy = Accuracy(
            max(errors.max_abs for errors in kernel),
            max(errors.rel_l2 for errors in kernel),
            max(errors.worst_tile for errors in kernel),
            max(errors.max_abs for errors in format),
            max(errors.rel_l2 for errors in format),
        )
        if faults := [fault for _, _, fault in verdicts if fault]:
            raise Wrong("; ".join((*faults, *self._out_of_range(results))), accuracy)
        worst = {"element_limit_used": round(max(share for _, share, _ in verdicts), 3)}
        return Verdict(accuracy, {**self._notes, **worst, **self.workload.notes(results)})

    def timed_limit(self, name: str, result: Result, rounds_anew: bool) -> float:
        """For any element of a timed call. Two ways to quantize differ by both of their errors."""
        limit = self._element_limit(name, self.workload.case.recipe.max_rel_l2 + _rounding(result), math.inf)
        return limit + rounds_anew * math.sqrt(2) * self._format_limit(name)

    def _element_limit(self, name: str, limit: float, worst_tile: float) -> float:
        return max(_LEAST_DEVIATIONS * limit, _DEVIATIONS * min(worst_tile, limit)) + self._ties(name)

    def _ties(self, name: str) -> float:
        """A call that quantizes may round a rare tie the other way, which moves a whole row a little."""
        case = self.workload.case
        return self._format_errors[name].rel_l2 if OPS[case.op][case.variant].layer else 0

    def _format_limit(self, name: str) -> float:
        reference = self._format_errors[name]
        return _OWN_QUANTIZER_ELEMENT_MARGIN * max(reference.worst_element, 2 * reference.rel_l2)

    def _out_of_range(self, results: Mapping[str, Result]) -> Iterator[str]:
        for name, result in results.items():
            limits, largest = torch.finfo(result.dtype), float(self.expected[name].abs().amax())
            if largest > limits.max or 0 < largest < limits.tiny:
                yield f"the exact {name} reaches {largest:.2g}, outside the range of {result.dtype}"

    def _admit(self, prepare: Prepare, perturbed: bool) -> Admitted:
        self.operands.restore()
        if perturbed:
            self.operands.perturb()
        started = time.perf_counter()
        ways = prepare(self.operands.inputs)
        self.operands.require_intact(values=False)
        runs = {name: functools.partial(self.workload.run, way.call, self.steps) for name, way in ways.items()}
        stale = {}
        for name, way in ways.items():
            start(self.workload, way)
            stale[name] = [runs[name]()]
            self.operands.require_intact(values=False)
        prepare_s = time.perf_counter() - started
        if perturbed:
            self.operands.reveal()
        verdicts = {name: self._check_revealed(name, way, runs[name], stale[name]) for name, way in ways.items()}
        return Admitted(ways, verdicts, prepare_s)

    def _check_revealed(self, name: str, way: Prepared, run: Callable[[], Any], stale: Any) -> Verdict:
        if way.reload is not None:
            way.reload()
        for _ in range(self.workload.chained_gemms if self.workload.formats.amax_history else 0):
            # A delayed scale learns of the new activations only by seeing them.
            run()
        return self.check(way, run, stale, self.steps)

    def _token_errors(self, ideal: Tensors) -> Mapping[str, float]:
        return token_errors(self.expected, ideal)

    def _judge(self, name: str, result: Result, own_quantizer: bool) -> tuple[Distance, float, str | None]:
        """The kernel error, the worst element's or row's as a share of its limit, and the fault if there is one."""
        expected, actual, recipe = self.expected[name], result.actual, self.workload.case.recipe
        wanted = f"{result.dtype} {list(expected.shape)} on {expected.device}"
        if describe(actual) != wanted:
            raise Wrong(f"{name} should be {wanted}, but is {describe(actual)}")
        actual = actual.detach()
        if result.start is not None:
            actual = actual.float() - result.start
        if result.additions > 1:
            actual = actual.float() / result.additions
        rounding = _rounding(result)
        limit, tile_limit = recipe.max_rel_l2 + rounding, recipe.max_tile_rel_l2 + rounding
        actual = _matrices(name, {name: actual})
        errors = judged = distance(actual, _matrices(name, self.expected), self.magnitudes(name, result.dtype))
        element_limit = self._element_limit(name, limit, errors.worst_tile)
        row_limit = _ROW_MARGIN * limit + self._ties(name) / 2
        if own_quantizer:
            reference, ideal = self._format_errors[name], _matrices(name, self._ideal)
            judged = distance(actual, ideal, Magnitudes(ideal, result.dtype))
            element_limit += self._format_limit(name)
            row_limit += _OWN_QUANTIZER_TILE_MARGIN * reference.worst_row
            limit = max(limit, math.hypot(_OWN_QUANTIZER_MARGIN * reference.rel_l2, rounding))
            tile_limit = max(tile_limit, _OWN_QUANTIZER_TILE_MARGIN * reference.worst_tile + rounding)
        tile, fault = f"the tile at {list(judged.worst_at)}", None
        if math.isinf(judged.max_abs):
            fault = f"is NaN, infinite or not written in {tile}"
        elif result.bitwise and not own_quantizer and errors.max_abs:
            fault = f"is not the reference quantizer's, bit for bit, in {tile}"
        elif judged.rel_l2 > limit:
            fault = f"has a relative error of {judged.rel_l2:.2g}, over the limit of {limit:.2g}"
        elif judged.worst_tile > tile_limit:
            fault = f"has an error of {judged.worst_tile:.2g} in {tile}, over the limit of {tile_limit:.2g}"
        elif judged.worst_element > element_limit:
            element = f"the element at {list(judged.element_at)}"
            fault = f"has an error of {judged.worst_element:.2g} in {element}, over the limit of {element_limit:.2g}"
        elif judged.worst_row > row_limit:
            row = f"the row at {list(judged.row_at)}"
            fault = f"has an error of {judged.worst_row:.2g} in {row}, over the limit of {row_limit:.2g}"
        return (
            errors,
            max(judged.worst_element / element_limit, judged.worst_row / row_limit),
            fault and f"{name} {fault}",
        )

    @functools.cached_property
    def fingerprint(self) -> tuple[float, float]:
        exact = next(iter(self.expected.values())).flatten()
        some = exact[:: math.ceil(len(exact) / _FINGERPRINT_ELEMENTS)].double().nan_to_num(0, 0, 0)
        return float(some.sum()), float(some.norm())

    @functools.cached_property
    def _ideal(self) -> Tensors:
        ideal = self._exact(unquantized)
        self.workload.forget()
        return ideal

    def _exact(self, decode: Any) -> Tensors:
        # A provider may have allowed TF32.
        torch.set_float32_matmul_precision("highest")
        return self.workload.exact(decode)


def start(workload: Workload, way: Prepared) -> None:
    """What must happen between preparing and the first call."""
    if way.reload is not None:
        way.reload()
    workload.begin(way.call)


def _rounding(result: Result) -> float:
    """Each addition past those of a checked call can round a 16-bit sum by half a unit in its last place."""
    return max(0, result.additions - CHECKED_STEPS) * torch.finfo(result.dtype).eps / 4


def _matrices(name: str, tensors: Tensors) -> torch.Tensor:
    """Each group's bias gradient has a size of its own, as its weight gradient does."""
    return tensors[name].unsqueeze(1) if name == "db" else tensors[name]


def _poison(stale: Any) -> None:
    """The next call may reuse this memory, and must not pass on what is left in it."""
    with torch.inference_mode():
        for tensor in tensors_in(stale):
            tensor.detach().fill_(math.nan if tensor.is_floating_point() else 99)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Quantized):
        yield from tensors_in((value.codes, value.scales, value.tensor_scale, value.zeros))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)

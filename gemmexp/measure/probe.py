"""The gate's first pass, on data of its own. It also finds work that a provider keeps out of its timed call."""

import cProfile
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gemmexp.measure.gate import Gate, Prepare, Verdict, tensors_in
from gemmexp.measure.untimed import inspect_hook, with_timed_hooks
from gemmexp.ops.workload import Tensors, Workload, Wrong
from gemmexp.providers.base import Prepared

_REPEATS_BEFORE = (0, 1, 0, 2)
"""Of each pair of calls that is compared. They are uneven, so that no period of a provider's own looks like a cache."""


class Probe(Gate):
    """Each way's checked call is repeated. Only one that then does less is tried on further activations."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._repeats: dict[str, tuple[Any, bool]] = {}
        self._all_passed = True

    def audit(self, prepare: Prepare) -> tuple[float, dict[str, Mapping[str, str]]]:
        """The time to prepare, and each way's hooks that must be timed, with an operator that shows why.

        Raises Wrong. Leaves the operands as they were, but not the provider's copies of them.
        """
        # One that failed may have left these activations in a cache that it shares with this one.
        unseen, self._all_passed = self._all_passed, False
        try:
            admitted = self.admit(prepare)
            hooks = {name: self._audit(way, *self._repeats.pop(name), unseen) for name, way in admitted.ways.items()}
        finally:
            self._repeats.clear()
            self.operands.reveal()
        self._all_passed = unseen
        return admitted.prepare_s, hooks

    def _token_errors(self, ideal: Tensors) -> Mapping[str, float]:
        """No row reports on the probe."""
        return {}

    def _check_revealed(self, name: str, way: Prepared, run: Callable[[], Any], stale: Any) -> Verdict:
        counted = _Counted(run)
        verdict = super()._check_revealed(name, way, counted, stale)
        self._repeats[name] = counted(), counted.did_less
        return verdict

    def _audit(self, way: Prepared, returned: Any, did_less: bool, unseen: bool) -> Mapping[str, str]:
        found = {}
        if way.unpack is not None:
            unpack = functools.partial(way.unpack, returned)
            found["unpack"] = inspect_hook(self, "unpack", unpack, list(tensors_in(returned)), way.emulated)
        if way.reload is not None:
            found["reload"] = inspect_hook(self, "reload", way.reload, self.operands.activations, way.emulated)
        working = {name: operator for name, operator in found.items() if operator}
        if did_less or working or not unseen:
            way = with_timed_hooks(way, self.workload.case, working)
            if all(self._does_less_again(way, repeats) for repeats in _REPEATS_BEFORE):
                cached = "a result that depends on them is cached"
                raise Wrong(f"it does less when the activations have not changed: {cached}")
        return working

    def _does_less_again(self, way: Prepared, repeats: int) -> bool:
        run = functools.partial(self.workload.run, way.call, self.steps)
        for _ in range(repeats):
            run()
        self.operands.scramble()
        if way.reload is not None:
            way.reload()
        counted = _Counted(run)
        counted()
        counted()
        return counted.did_less


class _Counted:
    """Counts each run's calls of Python's functions and of built-in ones. Unlike a time, this has no noise."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run
        self._counts: list[int] = []

    def __call__(self) -> Any:
        # A counter with no Python frame, which torch.compile would try to compile.
        counter, usual = functools.lru_cache(maxsize=0)(slice), sys.getprofile()
        sys.setprofile(counter)
        try:
            return self._run()
        finally:
            sys.setprofile(usual if callable(usual) else None)
            if isinstance(usual, cProfile.Profile):  # Before Python 3.12 it is the profile function, yet not callable.
                usual.enable()
            self._counts.append(counter.cache_info().misses)

    @property
    def did_less(self) -> bool:
        return self._counts[0] > self._counts[-1]

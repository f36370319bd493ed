"""Whether compiling ahead would save time, judged by how long providers have been taking to prepare."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from gemmexp.spec.messages import BASELINE, Outcome

_COMPILING_S = 0.75
"""Loading a kernel from a cache takes less than this, and compiling one takes more."""
_RECENT_CASES = 32
_LEAST_SPENT_S = 8.0
"""About what it costs to start workers. Waiting until this much is lost bounds the waste of a wrong forecast."""
_LEAST_SAVING_S = 30.0


class Forecast:
    """One for all the jobs of a sweep, so that what one job has learnt is not paid for again."""

    def __init__(self) -> None:
        self._loaded: set[tuple[str, str]] = set()
        self._recent: deque[dict[str, float]] = deque(maxlen=_RECENT_CASES)
        self._cases: Counter[bool] = Counter()
        self._total_s: dict[tuple[bool, str], float] = defaultdict(float)
        """Of slow preparations, by whether the case was compiled ahead and by provider."""

    def observe(self, device: str, outcomes: Sequence[Outcome], compiled_ahead: bool) -> None:
        slow_s: dict[str, float] = defaultdict(float)
        for outcome in outcomes:
            if outcome.prepare_s is None or outcome.provider == BASELINE or outcome.python:
                continue
            # A provider's first call loads its libraries, however warm the caches are.
            if (device, outcome.provider) in self._loaded and outcome.prepare_s >= _COMPILING_S:
                slow_s[outcome.provider] += outcome.prepare_s
                self._total_s[compiled_ahead, outcome.provider] += outcome.prepare_s
            self._loaded.add((device, outcome.provider))
        self._cases[compiled_ahead] += 1
        if not compiled_ahead:
            self._recent.append(slow_s)

    def pays(self, cases: int, processes: int, devices: int) -> bool:
        """For the next `cases`, which the workers of `devices` would otherwise compile themselves."""
        spent_s = [sum(s for provider, s in case.items() if self._gains(provider)) for case in self._recent]
        if sum(map(bool, spent_s)) < 2 or sum(spent_s) < _LEAST_SPENT_S:
            return False
        return sum(spent_s) / len(spent_s) * cases * (1 / devices - 1 / processes) >= _LEAST_SAVING_S

    def start_over(self) -> None:
        """Each pause must be earned by cases that were measured since the last."""
        self._recent.clear()

    def _gains(self, provider: str) -> bool:
        """Not if it was nearly as slow after compiling ahead: it keeps nothing on disk, or is not compiling at all."""
        compiled_s, cold_s = (self._total_s[ahead, provider] / max(self._cases[ahead], 1) for ahead in (True, False))
        return compiled_s < cold_s / 2

import pyarrow as pa

import gemmexp
from gemmexp.results.ranking import leaders
from gemmexp.results.schema import SCHEMA


def _row(provider, median_us, **columns):
    times = {"median_us": median_us, "samples_us": [median_us] * 10}
    return {"case_id": "c1", "provider": provider, "status": "ok", "is_baseline": False} | times | columns


def _best(*rows):
    return gemmexp.best(pa.Table.from_pylist(list(rows), SCHEMA))["provider"].to_pylist()


def test_best_never_counts_a_baseline_or_a_failure():
    losers = [_row("baseline", 1, is_baseline=True), _row("broken", 2, status="wrong")]
    assert _best(*losers, _row("slow", 9), _row("fast", 5)) == ["fast"]
    assert _best(*losers) == []


def test_best_ranks_across_runs_but_not_across_cases_devices_or_timing():
    apart = [_row("b", 2, case_id="c2"), _row("c", 3, device="H200"), _row("d", 4, timing="warm")]
    assert _best(_row("a", 1, run_id="r1"), _row("later", 2, run_id="r2"), *apart) == ["a", "b", "c", "d"]


def test_leaders_are_a_winner_or_a_tie():
    fast, near, slow = _row("fast", 100), _row("near", 100.2), _row("slow", 120)
    baseline = _row("baseline", 1, is_baseline=True)
    assert leaders([slow, fast, baseline]) == [fast]
    assert leaders([near, slow, fast]) == [fast, near]
    assert leaders([fast, baseline]) == []

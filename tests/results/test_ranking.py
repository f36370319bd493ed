import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import gemmexp
from gemmexp.results import ranking
from gemmexp.results.frames import annotated
from gemmexp.results.schema import SCHEMA
from gemmexp.results.store import frame_of

DATA_FILES = [
    ("here", 2, "/a/x.safetensors#1f"),
    ("there", 1, "/b/x.safetensors#1f"),
    ("other", 3, "/a/x.safetensors#2e"),
]


def _row(provider, median_us, **columns):
    times = {"median_us": median_us, "samples_us": [median_us] * 10}
    return {"case_id": "c1", "provider": provider, "status": "ok", "is_baseline": False} | times | columns


def _ranked(*rows):
    return ranking.ranking(annotated(frame_of(pa.Table.from_pylist(list(rows), SCHEMA), ranking.COLUMNS)))


def _best(*rows):
    return gemmexp.best(pa.Table.from_pylist(list(rows), SCHEMA))["provider"].to_pylist()


def test_best_never_counts_a_baseline_a_failure_or_a_profiled_row():
    losers = [_row("baseline", 1, is_baseline=True), _row("broken", 2, status="wrong")]
    losers.append(_row("under_ncu", 3, extra='{"profiled":true}'))
    assert _best(*losers, _row("slow", 9), _row("fast", 5)) == ["fast"]
    assert _best(*losers) == []


def test_one_file_of_data_is_the_same_in_any_folder():
    here, there, other = (_row(name, us, data=data) for name, us, data in DATA_FILES)
    assert _best(here, there, other) == ["there", "other"]
    assert gemmexp.best(pa.Table.from_pylist([here, there], SCHEMA))["data"].to_pylist() == ["/b/x.safetensors#1f"]
    assert _ranked(here, there, other)["comparison"].to_list() == [0, 0, 2]


def test_best_ranks_across_runs_but_not_across_cases_devices_or_timing():
    apart = [_row("b", 2, case_id="c2"), _row("c", 3, device="H200"), _row("d", 4, timing="warm")]
    assert _best(_row("a", 1, run_id="r1"), _row("later", 2, run_id="r2"), *apart) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("later", "names"),
    [
        ({"status": "wrong"}, ["b"]),
        ({"status": "wrong", "layer": "another"}, ["b", "b"]),
        ({"status": "unavailable"}, ["a"]),
        ({"layer": "another"}, ["b", "b"]),
        ({}, ["b"]),
    ],
)
def test_best_goes_by_each_providers_latest_attempt(later, names):
    assert _best(_row("a", 1, timestamp=1), _row("b", 2, timestamp=1), _row("a", 3, timestamp=2) | later) == names


def _verdicts(*rows):
    return _ranked(*rows).select(ranking.OWN_VERDICT).to_series().to_list()


def test_a_case_has_a_winner_or_a_tie():
    fast, near, slow = _row("fast", 100), _row("near", 100.2), _row("slow", 103)
    baseline = _row("baseline", 1, is_baseline=True)
    assert _verdicts(slow, fast, baseline) == [None, "winner", None]
    assert _verdicts(near, slow, fast) == ["tie", None, "tie"]
    assert _verdicts(fast, baseline) == ["only", None]


@pytest.mark.parametrize(
    ("rival", "verdicts"),
    [({"median_us": 108}, ["tie", "tie"]), ({}, ["winner", None]), ({"p20_us": 101}, ["tie", "tie"])],
)
def test_across_runs_a_lead_must_exceed_the_drift_and_the_spread(rival, verdicts):
    assert _verdicts(_row("a", 100, run_id="r1", p80_us=102), _row("b", 120, run_id="r2") | rival) == verdicts


@pytest.mark.parametrize(("speedup", "verdicts"), [(2.9, ["tie", "tie"]), (1.5, ["winner", None])])
def test_across_runs_a_lead_must_also_hold_against_the_baselines(speedup, verdicts):
    assert _verdicts(_row("a", 100, run_id="r1", speedup=3), _row("b", 200, run_id="r2", speedup=speedup)) == verdicts


@pytest.mark.parametrize(
    ("later", "verdicts"),
    [
        ({"status": "unavailable"}, ["winner", None, None]),
        ({"extra": '{"profiled":true}'}, ["winner", None, None]),
        ({"status": "wrong"}, [None, "only", None]),
        ({}, [None, "winner", None]),
    ],
)
def test_a_providers_latest_attempt_stands(later, verdicts):
    first = [_row(name, us, run_id="r1", timestamp=1) for name, us in (("a", 100), ("b", 200))]
    assert _verdicts(*first, _row("a", 300, run_id="r2", timestamp=2) | later) == verdicts


def test_samples_pair_up_however_far_apart_their_rows_lie(monkeypatch):
    monkeypatch.setattr(ranking, "_PAIRS_AT_ONCE", 7)
    rows = [
        _row(name, us, case_id=f"c{case}")
        for case in range(40)
        for name, us in (("a", 100), ("b", 105 if case % 3 else 100.5), ("c", 200))
    ]
    ranked = _ranked(*np.random.default_rng(0).permutation(rows))
    tied = ranked.filter("tied").select("provider", "case_id").rows()
    assert set(tied) == {("b", f"c{case}") for case in range(0, 40, 3)}


@pytest.mark.parametrize("rewrite", [lambda table: pl.DataFrame(table).to_arrow(), lambda table: table.drop(["seed"])])
def test_best_takes_a_table_that_was_worked_on_and_keeps_its_columns(rewrite):
    table = rewrite(pa.Table.from_pylist([_row("a", 2), _row("b", 1)], SCHEMA)).append_column("mine", [[7, 8]])
    assert gemmexp.best(table) == table.slice(1)
    assert gemmexp.best(table.slice(0, 0)) == table.slice(0, 0)

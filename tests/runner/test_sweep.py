"""The combinations of a provider's options are the candidates of one case."""

import json


def _rows(lab, *columns):
    rows = [row | json.loads(row["provider_options"]) for row in lab.rows() if row["provider"] == "p"]
    return [tuple(row.get(name) for name in columns) for row in rows]


def test_each_candidate_has_its_own_row_its_own_crash_and_its_own_timeout(lab):
    sweep = {"does": [None, "segfaults", "hangs", "prints"], "us": [1000]}
    assert lab.main(*lab.providers(p={"at_m": 2, "_sweep_": sweep}), "m=2", "timeout_s=1") == 1
    assert _rows(lab, "does", "us", "at_m", "status", "speedup") == [
        (None, 1000, 2, "ok", 3),
        ("segfaults", 1000, 2, "crashed", None),
        ("hangs", 1000, 2, "timeout", None),
        ("prints", 1000, 2, "ok", 3),
    ]


def test_all_stands_for_what_the_provider_lists_for_each_case(lab):
    assert lab.main(*lab.providers(p={"us": "all", "does": "segfaults", "at_m": 2}), "m=[1,2,3]") == 1
    assert _rows(lab, "m", "us", "status", "median_us") == [
        (1, 1000, "ok", 1000),
        (2, "all", "crashed", None),
        *((3, us, "ok", us) for us in (1000, 2000, 3000)),
    ]


def test_the_candidates_of_one_case_are_compiled_ahead_side_by_side(lab):
    assert lab.main(*lab.providers(p={"us": "all", "compile_s": 6}), "m=5", "compile_ahead=2") == 0
    assert "1 case(s) in 2 process(es)" in lab.err
    assert _rows(lab, "prepare_s") == [(0.01,)] * 5

"""The dispatch table and the providers' means."""

import json

import pytest
from pytest import approx

import gemmexp


def test_each_case_has_a_winner_a_tie_or_a_cause(results):
    times = [{"a": 10, "b": 12}, {"a": 10.05, "b": 10, "c": 20}, {"a": 10}, {"a": "unsupported", "b": "crashed"}]
    results.run("r1", *(results.case(each | {"baseline": 1}, m=m) for m, each in enumerate(times, 1)))
    assert results.section("best", "m provider verdict tied_with status paired") == [
        (1, "a", "winner", None, "ok", True),
        (2, "b", "tie", "a", "ok", True),
        (3, "a", "only", None, "ok", True),
        (4, None, "none", None, "crashed", True),
    ]


def test_a_tie_names_the_options_that_tell_candidates_apart(results):
    options = {10: {"tile": 64, "warps": 4}, 10.02: {"tile": 128, "warps": 4}, 10.04: {"tile": 256, "warps": 4}}
    swept = (results.case({"a": us}, provider_options=json.dumps(each)) for us, each in options.items())
    results.run("r1", *swept, results.case({"b": 10.05}, provider_options='{"tile": 32}'))
    assert results.section("best", "provider tied_with") == [("a", "a tile=128, a tile=256, b")]


def test_environments_are_joined_by_case_whatever_they_call_it(results):
    results.run("r1", results.case({"vllm": 10, "sglang": "unavailable"}))
    results.run("r2", results.case({"vllm": "unavailable", "sglang": 15}, layer="attention"))
    assert results.section("best", "layer provider verdict paired run_id") == [
        (layer, "vllm", "winner", False, "r1") for layer in ("qkv", "attention")
    ]
    assert results.section("providers", "provider measured cases paired") == [
        ("vllm", 1, 1, False),
        ("sglang", 1, 1, False),
    ]
    assert "unpaired" in results.report()


def test_a_swept_option_makes_entrants_of_its_own(results):
    for tile, us in ((64, 20), (128, 10)):
        results.run(f"r{tile}", results.case({"mine": us}), provider_options=f'{{"tile":{tile}}}')
    assert results.section("best", "provider_options verdict") == [('{"tile":128}', "winner")]
    assert "| mine tile=128 |" in results.report("--format", "markdown")


def test_a_providers_mean_counts_equal_shapes_once_and_states_its_coverage(results):
    twins = [results.case({"a": 10, "b": 20, "baseline": 20}, layer=layer) for layer in ("gate", "up")]
    results.run("r1", *twins, results.case({"a": 10, "b": "unsupported", "baseline": 80}, m=32))
    assert results.section("providers", "provider measured cases wins speedup of_best") == [
        ("a", 2, 2, 1, approx(4), 1),
        ("b", 1, 2, 0, 1, approx(0.5)),
    ]


def test_one_provider_against_the_fastest_other(results):
    times = [
        {"gemmexp": 10, "x": 40, "y": 80, "baseline": 1},
        {"gemmexp": 20, "x": 40, "y": 5},
        {"gemmexp": 10, "x": "wrong"},
        {"gemmexp": "oom", "x": 10},
    ]
    results.run("r1", *(results.case(each, m=m) for m, each in enumerate(times, 1)), experiment="dense")
    results.run("r2", results.case({"gemmexp": 10, "x": 11}, m=9), experiment="decode")
    assert results.section("versus_cases", "status rival ratio")[:4] == [
        ("ok", "x", 4),
        ("ok", "y", 0.25),
        ("ok", None, None),
        ("oom", "x", None),
    ]
    assert results.section("versus", "experiment cases compared ratio worst_ratio worst_m worst_rival") == [
        ("dense", 4, 2, approx(1), 0.25, 2, "y"),
        ("decode", 1, 1, approx(1.1), 1.1, 9, "x"),
    ]
    line = "| dense | fp8 | layer | 2/4 | 1.00x | 0.25x | qkv m=2 n=1024 k=512, against y |"
    assert line in results.report("--format", "markdown", "--section", "versus")
    assert results.section("versus_cases", "rival ratio", "--provider", "y") == [("gemmexp", 0.125), ("gemmexp", 4)]


def test_notes_that_differ_in_their_numbers_are_counted_together(results):
    results.run("r1", *(results.case({"a": 1, "b": "oom"}, m=m, warnings=f"noisy: {m}%") for m in (3, 4)))
    assert results.section("notes", "providers kind rows example") == [
        ("a", "warning", 2, "noisy: 3%"),
        ("b", "oom", 2, "b is oom"),
    ]


def test_each_routing_and_each_recorded_split_has_its_own_line(results):
    long = [str([*range(20), last]).replace(" ", "") for last in (1, 2)]
    spreads = [
        ("uniform", "[8,8]", 10.0),
        ("zipf", "[11,5]", 30.0),
        (None, "[16,0]", 40.0),
        *((None, s, 50.0) for s in long),
    ]
    grouped = {"op": "grouped", "variant": "layer_fwd", "groups": 2}
    cases = [results.case({"gemmexp": 10.0, "baseline": us}, **grouped, routing=r, splits=s) for r, s, us in spreads]
    results.run("r1", *cases)
    lines = results.section("providers", "routing speedup")
    assert [speedup for _, speedup in lines] == pytest.approx([1, 3, 4, 5, 5])
    assert [routing for routing, _ in lines[:3]] == ["uniform", "zipf", "[16,0]"]
    assert lines[3][0].startswith("[0,1,2,3,4,5,... #")
    for section in ("best", "crossovers"):
        assert len(set(results.section(section, "routing"))) >= 5


def test_best_and_the_report_agree_on_a_shape_that_is_measured_again_under_another_name(results):
    results.run("r1", results.case({"a": 10, "b": 20}, layer="first"))
    results.run("r2", results.case({"a": 30, "b": 15}, layer="second", layer_count=2))
    columns = "layer layer_count provider median_us run_id"
    rows = gemmexp.best(gemmexp.load(results.folder)).select(columns.split()).to_pylist()
    expected = [("first", 1, "b", 15, "r2"), ("second", 2, "b", 15, "r2")]
    assert [tuple(row.values()) for row in rows] == results.section("best", columns) == expected


def test_options_swept_inside_one_case_are_paired_and_told_apart(results):
    tiles = ((64, 103), (128, 100))
    results.run("r1", *(results.case({"mine": us}, provider_options=f'{{"tile":{tile}}}') for tile, us in tiles))
    assert results.section("best", "provider_options verdict paired") == [('{"tile":128}', "winner", True)]
    assert results.section("providers", "provider_options wins") == [('{"tile":64}', 0), ('{"tile":128}', 1)]
    assert all(f"mine tile={tile} " in results.report() for tile, _ in tiles)


def test_rows_under_other_limits_of_the_gate_are_ranked_and_summed_with_the_rest(results):
    def limited(limit, rows):
        return [
            row
            | {"recipe_options": json.dumps({"max_rel_l2": limit}), "case_id": f"{row['case_id']}{limit}"}
            | {"extra": json.dumps({"work_id": row["case_id"]})}
            for row in rows
        ]

    results.run("r1", limited(0.02, results.case({"a": 10}) + results.case({"a": 1}, layer="o", n=64)))
    results.run("r2", limited(0.03, results.case({"b": 5})))
    assert results.section("best", "layer provider verdict") == [("qkv", "b", "winner"), ("o", "a", "only")]
    assert results.section("models", "time_us") == [(6,)]


@pytest.mark.parametrize("section", ["providers", "versus"])
def test_lines_name_their_op_only_where_it_tells_them_apart(results, section):
    def run(op):
        results.run(op, results.case({"gemmexp": 10, "b": 20}, op=op, variant="layer_fwd"))
        return results.report("--format", "markdown", "--section", section)

    assert "| op |" not in run("grouped")
    both = run("moe")
    assert "| grouped | layer_fwd |" in both
    assert "| moe | layer_fwd |" in both

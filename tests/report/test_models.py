"""Whole-model sums, and the M from which a recipe pays."""

import json

import pytest
from pytest import approx

import gemmexp

EXPERTS = {"op": "grouped", "variant": "layer_fwd", "layer": "expert_up", "n": 256, "groups": 2, "routing": "uniform"}
HEAD = {"layer": "lm_head", "n": 32000, "recipe": "bf16", "extra": '{"job_recipe":"fp8","keeps_16_bits":true}'}


def test_a_model_is_the_sum_of_its_layers_counts_times_their_best_providers(results):
    results.run(
        "r1",
        results.case({"a": 10, "b": 8, "c": "wrong", "baseline": 4}, layer_count=3),
        results.case({"a": 20, "b": 30, "baseline": 40}, layer="down", k=2048, layer_count=2, error=0.05),
        results.case({"a": 100, "baseline": 150}, **EXPERTS, tokens=16, m=4, splits="[2,2]"),
        results.case({"a": 5000, "baseline": 5000}, **HEAD),
    )
    assert results.section("models", "tokens recipe time_us speedup format_rel_l2 layers missing") == [
        (16, "fp8", 164, approx((12 + 80 + 150) / 164), 0.05, "qkv, down, expert_up", None)
    ]
    assert results.section("kept_16_bit", "layer provider median_us") == [("lm_head", "a", 5000)]


def test_recipes_are_related_through_their_own_baselines(results):
    results.run("r1", results.case({"a": 50, "baseline": 100}))
    results.run("r2", results.case({"a": 54, "baseline": 110}, recipe="int4"))
    assert results.section("models", "recipe time_us speedup") == [("int4", 54, approx(110 / 54)), ("fp8", 50, 2)]


def test_a_missing_layer_is_named_and_leaves_no_total(results):
    layers = [{"layer": "qkv"}, {"layer": "o", "n": 64}, {"layer": "down", "n": 128}]
    results.run("r1", *(results.case({"a": 10, "baseline": 20}, **layer) for layer in layers))
    failing = {"a": "unsupported", "b": "unavailable", "baseline": 20}
    results.run(
        "r2", results.case({"a": 1, "baseline": 20}, recipe="int4"), results.case(failing, recipe="int4", **layers[1])
    )
    assert results.section("models", "recipe time_us speedup partial_us missing") == [
        ("fp8", 30, 2, None, None),
        ("int4", None, None, 1, "o (unsupported), down (not measured)"),
    ]
    assert "| over 1.00 |  | 4.0e-02 | missing o (unsupported), down (not measured) |" in results.report(
        "--format=markdown"
    )


def test_layers_that_an_interrupted_run_never_reached_are_named(results):
    mark = {"extra": '{"model_layers":{"hash":"a1","count":3,"names":["qkv","o","down"]}}'}
    results.run("r1", results.case({"a": 10, "baseline": 20}), results.case({"a": "oom"}, layer="o", n=64), **mark)
    results.run("r2", results.case({"a": 5, "baseline": 20}, model="other", n=32))
    assert results.section("models", "model time_us partial_us missing") == [
        ("tiny", None, 10, "o (oom), down (not measured)"),
        ("other", 5, None, None),
    ]
    assert ("tiny", None) not in results.section("crossovers", "model layer")


def test_nothing_is_summed_across_devices_timing_data_or_parallel_sizes(results):
    others = [{}, {"device": "H200"}, {"timing": "warm"}, {"data": "uniform"}, {"tp": 2, "n": 512}, {"m": 32}]
    for number, columns in enumerate(others):
        results.run(f"r{number}", results.case({"a": number + 1}, **columns))
    assert sorted(results.section("models", "time_us speedup")) == [(us, None) for us in range(1, 7)]


def test_two_catalogs_of_one_name_are_two_models(results):
    for run_id, digest, blocks in (("r1", "a1", 4), ("r2", "b2", 40), ("r3", "a1", 4)):
        mark = json.dumps({"model_layers": {"hash": digest, "count": 2, "names": ["qkv", "o"]}})
        layer = {"layer": "o", "n": 64} if run_id == "r3" else {}
        results.run(run_id, results.case({"a": 10}, layer_count=blocks, **layer), extra=mark)
    assert results.section("models", "model time_us missing") == [
        ("tiny #a1", 80, None),
        ("tiny #b2", None, "o (not measured)"),
    ]


def test_an_m_that_was_not_fully_tried_is_no_loss(results):
    layers, wins = ({}, {"layer": "o", "n": 64}), {"a": 5, "baseline": 10}
    results.run("r1", *(results.case(wins, m=m, **layer) for m in (16, 256) for layer in layers))
    results.run("one_layer", results.case(wins, m=32))
    results.run("no_baseline", *(results.case({"a": 5}, m=64, **layer) for layer in layers))
    results.run("no_provider", *(results.case({"a": "unavailable", "baseline": 10}, m=128, **each) for each in layers))
    assert results.section("crossovers", "layer from_m to_m") == [(layer, 16, 256) for layer in (None, "qkv", "o")]


@pytest.mark.parametrize(
    "mark",
    [
        {"extra": '{"shrunk":{"k":[2048,512],"n":[4096,1024]}}', "warnings": "in any words"},
        {"warnings": "noisy\nno GPU in use, so sizes were shrunk: n 4096 -> 1024, k 2048 -> 512"},
    ],
    ids=["today", "first release"],
)
def test_reports_mark_shrunk_sizes(results, mark):
    results.run("r1", results.case({"a": 1}, **mark), results.case({"a": 1}, m=32))
    assert "shrunk: n 4096 -> 1024, k 2048 -> 512." in results.report()
    for section in ("models", "best"):
        assert results.section(section, "shrunk") == [(True,), (False,)]


def test_two_shapes_of_one_layer_are_not_added_up(results):
    results.run("r1", results.case({"a": 1}))
    results.run("r2", results.case({"a": 2}, n=64))
    assert results.section("models", "time_us missing") == [(None, "qkv (several shapes)")]


def test_dense_layers_count_once_in_each_way_of_sharing_out_experts(results):
    ways = [(1, "uniform", "[2,2]", 100), (1, "zipf", "[3,1]", 200), (2, "uniform", "[1,3]", 300)]
    results.run(
        "r1",
        *(results.case({"a": 10}, ep=ep) for ep in (1, 2)),
        *(
            results.case({"a": us}, **EXPERTS | {"routing": routing}, ep=ep, splits=splits, tokens=16, m=4)
            for ep, routing, splits, us in ways
        ),
    )
    assert results.section("models", "ep routing time_us") == [(ep, routing, us + 10) for ep, routing, _, us in ways]


def test_errors_on_outliers_and_real_tensors_stand_beside_the_synthetic_one(results):
    results.run("r1", results.case({"a": 1}))
    assert "synthetic data" in results.report("--format", "markdown")
    results.run("r2", results.case({"a": 1}, data="outliers", error=0.2))
    results.run("r3", results.case({"a": 1}, data="mine.safetensors", model=None, error=0.3))
    results.run("r4", results.case({"a": 1}, data="outliers", recipe="int4", error=0.9))
    errors = results.section("models", "data recipe synthetic format_rel_l2 outliers_rel_l2 real_rel_l2")
    assert errors[0] == ("normal", "fp8", True, 0.04, 0.2, 0.3)


def test_a_profiled_row_is_never_a_recipes_time(results):
    results.run("r1", results.case({"a": 10, "baseline": 20}))
    results.run("r2", results.case({"a": 1, "baseline": 20}), extra='{"profiled":true}')
    assert results.section("models", "time_us") == [(10,)]


def test_the_m_from_which_a_recipe_beats_the_baseline(results):
    curves = {
        "late": [12, 10, 8, 6],
        "after_a_fluke": [8, 12, 12, 6],
        "early": [5, 6, 11, 12],
        "never": [12, 12, 11, 9.95],
        "broken": [5, "error", 5, 5],
    }
    for recipe, times in curves.items():
        points = zip((1, 16, 256, 4096), times, strict=True)
        results.run(recipe, *(results.case({"a": us, "baseline": 10}, recipe=recipe, m=m) for m, us in points))
    results.run("already_quantized", results.case({"a": 1, "baseline": 10}, variant="matmul"))
    expected = {
        ("late", 256, 4096),
        ("after_a_fluke", 4096, 4096),
        ("early", 1, 16),
        ("never", None, None),
        ("broken", 256, 4096),
    }
    found = results.section("crossovers", "layer recipe from_m to_m")
    assert set(found) == {(layer, *curve) for layer in (None, "qkv") for curve in expected}
    text = results.report("--format", "markdown", "--section", "crossovers")
    assert all(f"| {cell} | 1 to 4096 |" in text for cell in ("from 256", "from 1 to 16", "never"))


def test_no_recipe_is_said_to_beat_the_baseline_from_under_8_rounds(results):
    for recipe, rounds in {"few": (7, 7), "mixed": (7, 8), "enough": (8, 8)}.items():
        points = zip((1, 16), rounds, strict=True)
        results.run(recipe, *(results.case({"a": 5, "baseline": 10}, recipe=recipe, m=m, rounds=n) for m, n in points))
    found = results.section("crossovers", "layer recipe from_m")
    assert set(found) == {(layer, *curve) for layer in (None, "qkv") for curve in (("mixed", 16), ("enough", 1))}
    assert set(results.section("models", "speedup")) == {(2,)}


def test_a_training_run_has_a_total_for_each_variant(results):
    step = {"op": "grouped", "variant": "layer_step", "routing": "uniform", "microbatches": 4, "grad_dtype": "fp32"}
    dense, routed = step | {"groups": 1, "splits": "[16]"}, step | {"groups": 2, "splits": "[8,8]", "layer": "experts"}
    cases = [results.case({"a": 10, "baseline": 20}, layer_count=3, **dense)]
    cases += [
        results.case({"a": us, "baseline": 90}, **routed | more) for us, more in ((70, {}), (5, {"variant": "wgrad"}))
    ]
    results.run("r1", *cases)
    assert results.section("models", "variant microbatches groups time_us speedup missing") == [
        ("layer_step", 4, 2, 100, 1.5, None),
        ("wgrad", 4, 2, None, None, "qkv (not measured)"),
    ]


def test_a_training_run_of_one_layer_is_not_called_a_whole_model(results):
    results.run("r1", results.case({"a": 70, "baseline": 90}, **EXPERTS, splits="[8,8]", layer_count=58))
    assert results.section("models", "time_us") == []
    assert results.section("crossovers", "layer") == [("expert_up",)]


def test_a_layer_keeps_its_own_errors_when_another_measures_its_shape_again(results):
    for name, times, error in (("q.0", {"a": 1, "b": 2}, 0.01), ("q.1", {"a": 3, "b": 2}, 0.2)):
        marks = json.dumps({"format_token_p99": 2 * error, "way": name})
        results.run(name, results.case(times, layer=name, error=error, extra=marks, data="checkpoint#1f"))
    expected = [("q.0", "b", 0.01), ("q.1", "b", 0.2)]
    assert results.section("best", "layer provider format_rel_l2") == expected
    rows = gemmexp.best(gemmexp.load(results.folder)).to_pylist()
    assert [(row["layer"], row["provider"], row["format_rel_l2"]) for row in rows] == expected
    assert json.loads(rows[0]["extra"]) == {"format_token_p99": 0.02, "way": "q.1"}


def test_the_absent_layers_of_a_checkpoints_blocks_are_counted_and_not_listed(results):
    mark = json.dumps({"model_layers": {"hash": "a1", "count": 60, "names": [f"qkv.{block}" for block in range(20)]}})
    results.run("r1", results.case({"a": 10}, layer="o.0", data="checkpoint#1"), extra=mark)
    assert results.section("models", "missing") == [("59 of its layers (not measured)",)]

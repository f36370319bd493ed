"""A report of some layers, recipes, providers or tags."""

import pytest


@pytest.fixture
def runs(results):
    times = {"gemmexp": 1, "torch": 2, "vllm": 3, "baseline": 4}
    for recipe, tag in (("fp8_block", "before"), ("fp8_row", "after"), ("s8s8", "after")):
        layers = [results.case(times, layer=name, n=n, recipe=recipe) for name, n in (("qkv", 64), ("up, gate", 32))]
        head = results.case(times, layer="lm_head", recipe="bf16")
        kept = f'{{"job_recipe":"{recipe}","keeps_16_bits":true,"tag":"{tag}"}}'
        results.run(recipe, *layers, [row | {"extra": kept} for row in head])
        results.run(f"{recipe}_tagged", results.case(times, m=1, recipe=recipe), extra=f'{{"tag":"{tag}"}}')
    return results


@pytest.mark.parametrize(
    ("arguments", "column", "kept"),
    [
        (["--layer", "QKV"], "layer", {"qkv"}),
        (["--layers", "qkv,lm_head"], "layer", {"qkv", "lm_head"}),
        (["--layer", "up, gate", "--layer", "qkv"], "layer", {"qkv", "up, gate"}),
        (["--recipe", "fp8-*"], "recipe", {"fp8_block", "fp8_row", "bf16"}),
        (["--recipes", "s8s8"], "run_id", {"s8s8", "s8s8_tagged"}),
        (["--providers", "torch, vllm"], "provider", {"torch", "vllm", "baseline"}),
        (["--tag", "after", "--layer", "qkv"], "run_id", {"fp8_row_tagged", "s8s8_tagged"}),
        (["--provider", "torch"], "provider", {"gemmexp", "torch", "vllm", "baseline"}),
    ],
)
def test_a_filter_keeps_the_rows_that_it_names(runs, arguments, column, kept):
    assert {value for (value,) in runs.section("rows", column, *arguments)} == kept


def test_winners_are_chosen_among_the_providers_that_are_left(runs):
    assert set(runs.section("best", "provider speedup", "--providers", "vllm,torch")) == {("torch", 2)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layer", "qvk"], "choose from qkv"),
        (["--recipe", "nv*"], "unknown recipe 'nv*'"),
        (["--tag", "befor"], "did you mean 'before'"),
        (["--tag", "before", "--recipe", "s8s8"], "no row has recipe s8s8 and tag before"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(runs, arguments, cause):
    status, out, err = runs.command("report", runs.folder, *arguments)
    assert (status, out, cause in err) == (2, "", True)

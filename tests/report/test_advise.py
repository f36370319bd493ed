"""A recipe for each layer, from made-up rows whose best mix can be worked out by hand."""

import itertools
import json
import random
import shlex

import pytest
import yaml
from pytest import approx

from gemmexp.cli import main
from gemmexp.planning.recipes import named_recipe
from gemmexp.spec.canonical import options_text
from gemmexp_kernels import Format, Recipe

FP8, INT8 = "fp8_block", "s8s8"
EXPERTS = {"op": "grouped", "variant": "layer_fwd", "groups": 4, "routing": "random", "tokens": 16, "m": 32}
SIZES = {"qkv": 1024, "o": 256, "down": 384, "lm_head": 2048, "experts_gate_up": 128, "experts_down": 640}
COMMAND = "python -m gemmexp model=mixtral_8x7b recipe={} seed=0 op=gemm variant=layer 'layers=[o]' m=1 'provider=[{}]'"


def _layer(results, name, recipe, times, p99=0.03, baseline=100, marks=(), **columns):
    times = times if isinstance(times, dict) else {"gemmexp": times}
    errors = {} if p99 == "old" else {"format_token_median": p99 and p99 / 2, "format_token_p99": p99}
    columns = {"n": SIZES.get(name.partition(".")[0]), "recipe_options": options_text(named_recipe(recipe))} | columns
    times |= {"baseline": baseline} if baseline else {}
    rows = results.case(times, layer=name, recipe=recipe, extra=json.dumps(errors | dict(marks)), **columns)
    return [row | {"command": COMMAND.format(recipe, "" if row["is_baseline"] else row["provider"])} for row in rows]


def _advise(results, *arguments):
    status, out, err = results.command("advise", results.folder, "--format", "json", *arguments)
    assert (status, err) == (0, "")
    (advice,) = json.loads(out)
    return advice


def _totals(advice, field, index=0):
    return {name: total[field] for name, total in advice["token_counts"][index]["totals"].items()}


@pytest.fixture
def dense(results):
    head = {"keeps_16_bits": True, "job_recipe": FP8}
    results.run(
        "r1",
        _layer(results, "qkv", FP8, {"gemmexp": 70, "peer": 60, "cheat": "wrong"}, 0.03, layer_count=2),
        _layer(results, "down", FP8, 80, 0.04, layer_count=3),
        _layer(results, "o", FP8, 120, 0.03),
        _layer(results, "lm_head", "bf16", 450, 0, baseline=500, marks=head),
    )
    results.run(
        "r2",
        _layer(results, "qkv", INT8, 50, 0.02, layer_count=2),
        _layer(results, "down", INT8, 40, 0.2, layer_count=3),
        _layer(results, "o", INT8, "unsupported"),
    )
    return results


@pytest.mark.parametrize(
    ("limit", "recipes", "time_us"),
    [
        ([], [INT8, FP8], 2 * 50 + 3 * 80 + 600),
        (["--max-error", "20%"], [INT8, INT8], 2 * 50 + 3 * 40 + 600),
        (["--max-error", "0.02"], [INT8, "16 bits"], 2 * 50 + 3 * 100 + 600),
        (["--max-error", "0"], ["16 bits", "16 bits"], 1100),
        (["--recipes", FP8], [FP8, FP8], 2 * 60 + 3 * 80 + 600),
        (["--recipes", FP8, "--providers", "gemmexp"], [FP8, FP8], 2 * 70 + 3 * 80 + 600),
    ],
)
def test_the_mix_is_the_fastest_within_the_limit(dense, limit, recipes, time_us):
    advice = _advise(dense, *limit)
    assert advice["recipes"] == dict(
        zip(("qkv", "down", "o", "lm_head"), [*recipes, "16 bits", "16 bits"], strict=True)
    )
    assert _totals(advice, "time_us")["advised"] == time_us
    assert _totals(advice, "speedup")["advised"] == approx(1100 / time_us)
    assert (advice["missing"], advice["commands"]) == ([], [])
    assert any("counts on peer" in note for note in advice["notes"]) == (limit == ["--recipes", FP8])


def test_the_weights_memory_counts_codes_and_scales(dense):
    qkv, down, rest = 2 * (1024 * 512 + 4 * 1024), 3 * (384 * 512 + 4 * 3 * 4), 2 * (256 + 2048) * 512
    assert _totals(_advise(dense), "weight_bytes")["advised"] == qkv + down + rest
    assert _totals(_advise(dense), "weight_bytes")["16 bits"] == 2 * (2 * 1024 + 3 * 384) * 512 + rest
    assert list(_advise(dense, "--minimize", "memory")["recipes"].values()) == [FP8, FP8, FP8, "16 bits"]


def test_the_table_has_each_recipes_provider_time_and_error(dense):
    text = dense.command("advise", dense.folder, "--format", "markdown")[1]
    assert "| qkv | 2 | provider | baseline | peer | gemmexp | s8s8 |\n" in text
    assert "|  |  | time (us) | 100.0 | 60.0 | 50.0 |  |\n|  |  | error | 0 | 0.015 / 0.030 | 0.010 / 0.020 |" in text
    assert "| o | 1 | provider | baseline | gemmexp | unsupported | 16 bits |" in text
    assert "Attention, norms, embeddings and communication are left out" in text


def test_no_other_mix_is_faster(results):
    draw, layers = random.Random(0), ("qkv", "o", "down")
    table = {
        key: (draw.uniform(50, 120), draw.uniform(0, 0.1)) for key in itertools.product(layers, (FP8, INT8, "s8s4"))
    }
    results.run("r1", *(_layer(results, *key, *figures) for key, figures in table.items()))
    for limit in (0.02, 0.05, 0.08):
        allowed = [
            [100, *(us for key, (us, p99) in table.items() if key[0] == name and p99 <= limit)] for name in layers
        ]
        least = min(map(sum, itertools.product(*allowed)))
        assert _totals(_advise(results, "--max-error", limit), "time_us")["advised"] == approx(least)


def test_a_plan_is_one_mix_for_all_token_counts(results, tmp_path):
    times = {(1, FP8): 9, (1, INT8): 6, (4096, FP8): 900, (4096, INT8): 1000}
    results.run("r1", *(_layer(results, "o", name, us, m=m, baseline=2 * us) for (m, name), us in times.items()))
    advice = _advise(results, "--output", tmp_path / "plan.yaml")
    assert [count["layers"][0]["advised"] for count in advice["token_counts"]] == [INT8, FP8]
    assert yaml.safe_load((tmp_path / "plan.yaml").read_text()) == advice["plan"] == {"*.o_proj": INT8}
    assert _totals(advice, "time_us", 1)["plan"] == 1000
    assert _advise(results, "--tokens", "4096")["plan"] == {"*.o_proj": FP8}


def test_blocks_share_a_time_but_not_an_error(results):
    blocks = [
        _layer(results, f"down.{block}", FP8, 50, p99, marks={"layer_kind": "down", "modules": [f"h.{block}.down"]})
        for block, p99 in enumerate((0.03, 0.3, None, 0.04))
    ]
    results.run("r1", *blocks, data="checkpoint#1f")
    assert _advise(results)["plan"] == {"h.0.down": FP8, "h.3.down": FP8}
    assert "fp8_block x2, 16 bits x2" in results.command("advise")[1]
    assert results.report().count("down (worst of 4)") == 1
    assert results.section("models", "time_us layers") == [(200, "down")]


def test_the_experts_projections_share_a_recipe_and_a_routers_spread_goes_first(results):
    times = {("experts_gate_up", FP8): 50, ("experts_down", FP8): 70, ("experts_gate_up", INT8): 60}
    times["experts_down", INT8] = 40
    for routing, splits, factor in (("random", "[20,0,12,0]", 1), ("uniform", "[8,8,8,8]", 2)):
        columns = EXPERTS | {"routing": routing, "splits": splits}
        results.run(routing, *(_layer(results, *key, us * factor, **columns) for key, us in times.items()))
    advice = _advise(results)
    assert (advice["plan"], _totals(advice, "time_us")["advised"]) == ({"*.experts": INT8}, 100)
    assert _totals(advice, "weight_bytes")["16 bits"] == 4 * 2 * (128 + 640) * 512
    assert any("grouped GEMMs" in note for note in advice["notes"])
    (uniform,) = json.loads(results.command("advise", "uniform", "--format=json")[1])
    assert "routing=random" in uniform["commands"][0]


def test_the_whole_moe_layer_counts_once_every_recipe_has_its_time(results, capsys):
    sizes = {"experts_gate_up": {"n": 256, "k": 512}, "experts_down": {"n": 512, "k": 128}}
    columns = EXPERTS | {"splits": "[20,0,12,0]"}
    gemms = [
        _layer(results, name, recipe, us, **columns, **sizes[name])
        for name in sizes
        for recipe, us in ((FP8, 50), (INT8, 40))
    ]
    results.run("gemms", *gemms)
    whole = columns | {"op": "moe", "m": 16, "n": 128, "k": 512, "baseline": 240}
    results.run("fp8", _layer(results, "experts", FP8, 120, 0.9, **whole))
    advice = _advise(results)
    assert (advice["plan"], _totals(advice, "time_us")["advised"]) == ({"*.experts": INT8}, 80)
    assert main(["plan", *shlex.split(*advice["commands"])[1:], "--format=json"]) == 0
    planned = {(case["op"], case["recipe"], case["microbatches"]) for case in json.loads(capsys.readouterr().out)}
    assert planned == {("moe", FP8, None), ("moe", INT8, None)}

    results.run("int8", _layer(results, "experts", INT8, 150, 0.9, **whole))
    advice = _advise(results)
    assert (advice["plan"], advice["commands"]) == ({"*.experts": FP8}, [])
    assert _totals(advice, "time_us") == {"advised": 120, "16 bits": 240, "all fp8_block": 120, "all s8s8": 150}


def test_half_of_the_experts_never_clears_their_module(results):
    mark = {"model_layers": {"hash": "a1", "count": 2, "names": ["experts_gate_up", "experts_down"]}}
    results.run("r1", _layer(results, "experts_down", FP8, 1, marks=mark, splits="[32,0,0,0]", **EXPERTS))
    assert _advise(results)["plan"] == {}


def test_the_checkpoint_is_timed_and_sized_as_it_is_stored(results):
    marks = {"checkpoint_recipes": {FP8: 3, "bf16": 1}}
    results.run("r1", _layer(results, "qkv", INT8, 40, marks=marks, layer_count=4))
    advice = _advise(results)
    assert _totals(advice, "weight_bytes")["checkpoint"] == 3 * (1024 * 512 + 4 * 8 * 4) + 2 * 1024 * 512
    assert (_totals(advice, "untimed")["checkpoint"], "recipe=fp8_block" in advice["commands"][0]) == (["qkv"], True)
    results.run("r2", _layer(results, "qkv", FP8, 60, marks=marks, layer_count=4))
    assert _totals(_advise(results), "time_us")["checkpoint"] == 3 * 60 + 100


def test_a_job_in_the_checkpoints_formats_has_one_total(results):
    stored = {"job_recipe": "checkpoint"}
    results.run("r1", _layer(results, "qkv", FP8, 10, marks=stored), _layer(results, "o", "bf16", 30, 0, marks=stored))
    assert _advise(results)["missing"] == []
    results.run("r2", _layer(results, "qkv", FP8, 10), _layer(results, "o", FP8, 15))
    assert results.section("models", "recipe time_us") == [(FP8, 25), ("checkpoint", 40)]


@pytest.mark.parametrize(
    ("columns", "plan", "asked"),
    [
        ({"marks": {"model_layers": {"hash": "a", "count": 2, "names": ["o"], "kept": ["lm_head"]}}}, 1, "m=[16]"),
        ({"marks": {"model_layers": {"hash": "a", "count": 2, "names": ["o", "qkv"]}}}, 1, "layers=[qkv]"),
        ({"p99": "old"}, 0, "m=[16]"),
        ({"variant": "matmul"}, 0, "variant=layer"),
        ({"baseline": None}, 1, "m=[16]"),
    ],
)
def test_what_is_missing_stays_16_bit_and_has_a_command(results, capsys, tmp_path, columns, plan, asked):
    results.run("r1", _layer(results, "o", FP8, 50, **columns))
    advice = _advise(results, "--output", tmp_path / "plan.yaml")
    assert len(yaml.safe_load((tmp_path / "plan.yaml").read_text())) == plan
    (command,) = map(shlex.split, advice["commands"])
    assert advice["missing"] and {asked, "recipe=fp8_block", "provider=[gemmexp]"} <= set(command)
    assert f"  {advice['commands'][0]}\n" in results.command("advise")[1]


def test_the_command_plans_just_the_missing_cases(results, capsys):
    results.run("r1", *(_layer(results, name, FP8, 50, m=m) for name in ("qkv", "o") for m in (1, 16)))
    for recipe in (INT8, "s8s4"):
        results.run(
            recipe, *(_layer(results, "qkv", recipe, 50, m=m) for m in (1, 16)), _layer(results, "o", recipe, 9)
        )
    (command,) = _advise(results)["commands"]
    assert main(["plan", *shlex.split(command)[1:], "--format=json"]) == 0
    planned = {(case["layer"], case["recipe"], case["m"]) for case in json.loads(capsys.readouterr().out)}
    assert planned == {("o", INT8, 1), ("o", "s8s4", 1)}


def test_a_changed_recipe_is_spelled_out_in_the_plan(results):
    changed = named_recipe("fp8_rowwise").model_copy(update={"fast_accumulation": True})
    results.run("r1", _layer(results, "o", "fp8_rowwise", 50, recipe_options=options_text(changed)))
    fields = _advise(results)["plan"]["*.o_proj"]
    formats = {name: Format(**fields.pop(name)) for name in ("x", "w", "dy")}
    assert Recipe(**formats, **fields) == changed.formats


def test_a_checkpoint_that_cuts_a_layer_in_two_does_not_block_the_plan(results, tmp_path):
    whole, cut = ({"model_layers": {"hash": mark * 6, "count": 1, "names": ["o"]}} for mark in "ab")
    results.run("r1", _layer(results, "o", FP8, 50, marks=cut | {"job_recipe": "checkpoint"}))
    results.run("r2", _layer(results, "o", INT8, 50, marks=whole))
    assert results.command("advise", results.folder, "--output", tmp_path / "plan.yaml")[0] == 0
    assert yaml.safe_load((tmp_path / "plan.yaml").read_text()) == {"*.o_proj": INT8}


@pytest.mark.parametrize(
    "mark",
    [{"marks": {"shrunk": {"n": [4096, 256]}}}, {"warnings": "no GPU in use, so sizes were shrunk: n 4096 -> 256"}],
    ids=["today", "first release"],
)
def test_sizes_that_a_cpu_shrank_count_in_full(results, mark):
    results.run("r1", _layer(results, "o", FP8, 500, **mark))
    assert _totals(_advise(results), "weight_bytes")["advised"] == 2 * 4096 * 512


def test_a_plan_is_for_one_setting(dense, tmp_path):
    plan = tmp_path / "plan.yaml"
    dense.run("r3", _layer(dense, "o", FP8, 1, tp=2, n=128))
    status, _, err = dense.command("advise", dense.folder, "--output", plan)
    assert (status, "2  NVIDIA H100" in err, plan.exists()) == (2, True, False)
    assert _advise(dense, "--setting", 2, "--output", plan)["tp"] == 2
    dense.run("r4", _layer(dense, "qkv", INT8, 1, data="checkpoint#1f"))
    assert dense.command("advise", dense.folder, "--output", plan)[0] == 0
    assert set(yaml.safe_load(plan.read_text())) == {"*.q_proj", "*.k_proj", "*.v_proj"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-error", "nan"], "such as 0.05"),
        (["--max-error=-1"], "such as 0.05"),
        (["--tokens", "3"], "choose from 16"),
        (["--setting", "0"], "no setting 0"),
        (["--output", "x.parquet"], "names Parquet results"),
    ],
)
def test_bad_flags_are_refused(dense, arguments, cause):
    status, out, err = dense.command("advise", *arguments)
    assert (status, out, cause in err) == (2, "", True)


def test_results_with_no_linear_layer_are_refused(results):
    results.run("r1", results.case({"a": 1}, op="quantize", variant="plain", m=None))
    status, _, err = results.command("advise")
    assert (status, "no linear layer" in err) == (2, True)


def test_the_page_has_the_advice_and_its_chart(dense):
    page = dense.report("--format", "html", "--max-error", "0.03")
    assert "Advice: The fastest mix with no layer&#x27;s format_token_p99 above 0.03" in page
    spec = json.loads(page.partition('id="advice"></div><script type="application/json">')[2].partition("</script>")[0])
    drawn = [
        (point["mark"], point.get("mix"), point["error"], point.get("time_us")) for point in spec["datasets"]["points"]
    ]
    assert {("point", "advised", 0.02, 1000), ("point", "all fp8_block", 0.04, 980), ("limit", None, 0.03, None)} < {
        *drawn
    }
    assert [each[2:] for each in drawn if each[0] == "line"] == [
        (0, 1100),
        (0.02, 1000),
        (0.03, 1000),
        (0.04, 940),
        (0.2, 820),
    ]


def test_the_page_advises_on_so_many_settings_and_no_more(results, monkeypatch):
    monkeypatch.setattr("gemmexp.advice.section.MOST_SETS", 1)
    routings = (EXPERTS | {"routing": routing} for routing in ("random", "zipf"))
    results.run("r1", *(_layer(results, "experts_down", FP8, 50, layer_count=2, **each) for each in routings))
    assert len(json.loads(results.command("advise", results.folder, "--format", "json")[1])) == 2
    assert results.report("--format", "html").count('advice"></div>') == 1

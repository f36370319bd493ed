"""The adapter of Transformer Engine's layer."""

import sys

import pytest

from gemmexp.ops.registry import workload_for
from gemmexp_kernels import backends
from tests.providers.cases import CPU, admitted, grouped_case, provider
from tests.providers.stand_ins.transformer_engine import format_of, state

RECIPES = ["bf16", "fp16", "fp8_tensor", "fp8_delayed", "fp8_block", "fp8_sub_channel", "mxfp8", "nvfp4"]
HYBRID = {"dy": {"element": "e5m2", "block": [1, 128]}}
PLAIN_NVFP4 = {
    "w": {"element": "e2m1", "block": [1, 16], "scale": "e4m3"},
    "hadamard": False,
    "stochastic_rounding": False,
}


def run(recipe, variant="layer_step", microbatches=3, **fields):
    fields = {"out_dtype": "fp16" if recipe == "fp16" else "bf16", "splits": (70, 0, 131), **fields}
    case = grouped_case(recipe, variant, microbatches=microbatches, **fields)
    return case, admitted(provider("transformer_engine"), case)


@pytest.mark.parametrize(("variant", "microbatches"), [("layer_fwd", None), ("layer_fwd", 3), ("layer_step", 3)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_way_passes_the_gate(recipe, variant, microbatches):
    case, result = run(recipe, variant, microbatches, bias=True)
    assert list(result.ways) == ["per_expert", "grouped_tensor"][: 1 if case.recipe.amax_history else 2]
    for name, way in result.ways.items():
        assert (way.own_quantizer, way.emulated) == (case.recipe.x.bits < 16, False)
        # The stand-in rounds as we do, so a recipe with other formats would show here.
        assert result.verdicts[name].accuracy.kernel_rel_l2 < 5e-3


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("grad_dtype", ["fp32", "bf16"])
def test_only_fp32_gradients_are_fused(grad_dtype, bias):
    run("fp8_sub_channel", splits=(128, 128), grad_dtype=grad_dtype, bias=bias)
    assert {layer.fuse_wgrad_accumulation for layer in state.layers} == {grad_dtype == "fp32"}


@pytest.mark.parametrize(
    ("recipe", "edits"), [*((name, {}) for name in RECIPES[2:]), ("fp8_block", HYBRID), ("nvfp4", PLAIN_NVFP4)]
)
def test_the_recipe_has_the_formats_of_the_case(recipe, edits):
    ours = run(recipe, edits={"name": "mine", **edits})[0].recipe
    theirs = state.layers[0].recipe
    assert [format_of(theirs, role) for role in ("fwd_inp", "fwd_weight", "bwd_grad")] == [ours.x, ours.w, ours.dy]
    if recipe == "nvfp4":
        assert (theirs.disable_rht, theirs.disable_stochastic_rounding) == (bool(edits), bool(edits))


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_delayed"])
def test_accumulation_is_as_the_recipe_says(recipe, fast):
    run(recipe, fast=fast)
    theirs = state.layers[0].recipe
    assert {each.use_split_accumulator for each in (theirs.fp8_gemm_fprop, theirs.fp8_gemm_dgrad)} == {not fast}


def test_delayed_scales_are_those_of_this_case_alone():
    run("fp8_delayed")
    run("fp8_delayed", edits={"amax_history": 16, "margin": 2})
    assert [(layer.recipe.amax_history_len, layer.recipe.margin) for layer in state.delayed] == [(16, 2)]


def test_one_launch_is_not_tried_for_ragged_shapes_or_in_older_versions(monkeypatch):
    assert list(run("fp8_block", n=144)[1].ways) == ["per_expert"]
    monkeypatch.delattr(sys.modules["transformer_engine.pytorch"].module, "is_module_grouped_tensor_path_supported")
    assert list(run("fp8_block")[1].ways) == ["per_expert"]


def test_block_scales_are_emulated_on_blackwell(monkeypatch):
    case = grouped_case("fp8_sub_channel", "layer_fwd")
    inputs = workload_for(case)(case, "normal", CPU).make_inputs()
    monkeypatch.setattr(backends, "capability", lambda device: (10, 0))
    assert provider("transformer_engine").grouped_layer_fwd(case, inputs)["per_expert"].emulated


@pytest.mark.parametrize(
    ("recipe", "fields", "words"),
    [
        ("fp8_rowwise", {}, "each row"),
        ("s8s8", {}, "each row"),
        ("fp8_tensor_e5m2", {}, "only for gradients"),
        ("fp8_sub_channel", {"edits": HYBRID}, "one kind of scale"),
        ("fp16", {}, "operands' type"),
        ("nvfp4", {"out_dtype": "fp16"}, "only bf16"),
        ("fp8_block", {"out_dtype": "fp16", "grad_dtype": "bf16"}, "own type"),
        ("fp8_block", {"n": 72}, "multiples of 16"),
        ("mxfp8", {"k": 48}, "multiples of 32"),
    ],
)
def test_refusals(recipe, fields, words):
    assert words in provider("transformer_engine").why_not(grouped_case(recipe, "layer_step", **fields))

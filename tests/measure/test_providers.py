"""The shipped providers pass the gate in every op, variant and recipe that they take."""

from pathlib import Path

import pytest
import torch

from gemmexp.spec.messages import ProviderSpec
from gemmexp_kernels import Recipe

RECIPES = sorted(file.stem for file in (Path(__file__).parents[2] / "conf" / "recipe").glob("*.yaml"))
RECIPES.remove("checkpoint")
INFERENCE = [name for name in RECIPES if Recipe.named(name).dy is None]
FORMAT_ERRORS = {
    "bf16": 0,
    "fp16": 0,
    "fp8_tensor_e5m2": 0.075,
    "s8s8": 0.01,
    "s8s4": 0.115,
    "nvfp4": 0.145,
    "s4s4": 0.16,
    "w4a16": 0.11,
    "w4a16_asym": 0.1,
    "w8a16": 0.0068,
    "w4afp8": 0.11,
    "mxfp4a16": 0.113,
    "mxfp4afp8": 0.115,
    "nvfp4a16": 0.095,
    "fp8a16": 0.026,
}


def assert_sound(outcomes, *required):
    for name, outcome in outcomes.items():
        allowed = ("ok",) if name in ("gemmexp", "baseline", *required) else ("ok", "unsupported", "unavailable")
        assert outcome.status in allowed, outcome


@pytest.mark.parametrize("variant", ["matmul", "layer"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_gemm(measure, device, recipe, variant):
    fields = {"m": 13, "n": 576, "bias": variant == "layer", "out_dtype": "fp16" if recipe == "fp16" else "bf16"}
    outcomes = measure("gemmexp", "torch", recipe=recipe, variant=variant, baseline=True, **fields)
    assert_sound(outcomes)
    if variant == "matmul":
        assert outcomes["gemmexp"].accuracy.format_rel_l2 == pytest.approx(FORMAT_ERRORS.get(recipe, 0.037), rel=0.15)
    assert outcomes["gemmexp"].emulated == (device.type == "cpu" or recipe in ("mxfp8", "nvfp4", "mxfp4afp8"))


@pytest.mark.parametrize("variant", ["fwd", "dgrad", "wgrad", "layer_fwd", "layer_step"])
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in (*INFERENCE, "fp16", "fp8_tensor_e5m2")])
def test_grouped(measure, recipe, variant):
    grad_dtype = "bf16" if recipe in ("fp8_sub_channel", "fp8_tensor") else "fp32"
    fields = {"splits": (162, 0, 77, 1), "bias": variant not in ("dgrad", "wgrad"), "grad_dtype": grad_dtype}
    microbatches = 5 if variant.startswith("layer") else None
    outcomes = measure(
        "gemmexp",
        "torch",
        op="grouped",
        variant=variant,
        recipe=recipe,
        microbatches=microbatches,
        baseline=True,
        **fields,
    )
    assert_sound(outcomes)


def test_a_layer_that_could_not_train_is_unsupported(measure):
    outcome = measure("gemmexp", op="grouped", variant="layer_fwd", recipe="nvfp4", splits=(8, 8), n=33)["gemmexp"]
    assert outcome.status == "unsupported" and "rows cannot have 33" in outcome.reason


@pytest.mark.parametrize("variant", ["fwd", "layer_fwd"])
@pytest.mark.parametrize("recipe", [*INFERENCE, "fp8_delayed", "fp8_tensor_e5m2", "nvfp4"])
def test_grouped_inference(measure, recipe, variant):
    assert_sound(measure("gemmexp", op="grouped", variant=variant, recipe=recipe, splits=(3, 0, 9)))


def test_integer_recipes_have_no_gradients(measure):
    outcome = measure("gemmexp", op="grouped", variant="wgrad", recipe="s8s4", splits=(3,))["gemmexp"]
    assert outcome.status == "unsupported" and "inference" in outcome.reason


def test_a_delayed_layer_keeps_its_margin(measure):
    fields = {"op": "grouped", "variant": "layer_step", "splits": (20, 9), "microbatches": 3, "grad_dtype": "fp32"}
    assert_sound(measure("gemmexp", recipe="fp8_delayed", edits={"margin": 12}, **fields))


@pytest.mark.parametrize(
    ("recipe", "variant", "agree"),
    [
        ("fp8_tensor", "plain", None),
        ("fp8_delayed", "ring", None),
        ("fp8_tensor_e5m2", "dual", True),
        ("fp8_block", "dual", False),
        ("nvfp4", "dual", False),
        ("s4s4", "plain", None),
    ],
)
def test_quantize(measure, recipe, variant, agree):
    outcomes = measure("gemmexp", "torch", op="quantize", variant=variant, recipe=recipe, m=0, baseline=True)
    assert_sound(outcomes, "torch")
    assert outcomes["gemmexp"].extra.get("orientations_agree") is agree
    assert outcomes["gemmexp"].accuracy.kernel_max_abs == 0 < outcomes["gemmexp"].accuracy.format_max_abs


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)])
def test_folded_scales_are_a_way_of_their_own_that_rounds_again(measure):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    configs = {"exact": "hopper_128x128_swapped", "folded": "hopper_128x256_swapped_folded", "either": None}
    specs = [ProviderSpec(name, "gemmexp.providers.own.Gemmexp", {"config": id}) for name, id in configs.items()]
    exact, folded, either = measure(*specs, recipe="w4afp8").values()
    assert exact.accuracy.kernel_rel_l2 < 4e-3 < folded.accuracy.kernel_rel_l2 < 4e-2
    assert "way" not in exact.extra and folded.extra["way"] == "folded" and either.extra["way"] in ("exact", "folded")
    assert "way" not in measure("gemmexp", recipe="w4afp8", variant="layer")["gemmexp"].extra

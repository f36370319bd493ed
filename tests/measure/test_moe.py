from dataclasses import replace

import pytest
import torch

from gemmexp.ops.moe import LayerFwd
from gemmexp.providers.own import Gemmexp
from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import Format

LOCAL = {"op": "moe", "variant": "layer_fwd", "m": 24, "n": 128, "k": 256, "top_k": 2, "splits": (20, 0, 17, 11)}
LOCAL |= {"activation": "swiglu"}
SOME_LOCAL = LOCAL | {"splits": (9, 0, 17, 1)}
STEP = {"variant": "layer_step", "microbatches": 2, "grad_dtype": "fp32"}


def statuses(outcomes):
    return {name: (each.status, each.reason) for name, each in outcomes.items() if each.status != "ok"}


def test_the_routers_choices_are_the_splits_and_a_tokens_experts_are_distinct():
    wide = Format("bf16")
    case = Case(recipe=RecipeConfig(name="bf16", x=wide, w=wide), **SOME_LOCAL | {"splits": (24, 0, 17, 1)})
    inputs = LayerFwd(case, "normal", torch.device("cpu")).make_inputs()
    assert (inputs.top_k_index + 1).flatten().bincount().tolist() == [6, 24, 0, 17, 1]
    assert (inputs.top_k_index[:, 0] != inputs.top_k_index[:, 1]).all()
    assert torch.allclose(inputs.top_k_weights.sum(1), torch.ones(24))


@pytest.mark.parametrize(
    ("recipe", "fields"),
    [
        ("bf16", SOME_LOCAL | {"activation": "swiglu_clamped", "bias": True}),
        ("bf16", SOME_LOCAL | STEP | {"activation": "swiglu_clamped", "bias": True}),
        ("bf16", LOCAL | STEP | {"m": 3, "top_k": 1, "splits": (1, 0), "k": 128, "seed": 4}),
        ("fp16", LOCAL | STEP | {"activation": "relu2", "out_dtype": "fp16"}),
        ("fp8_block", LOCAL | {"m": 1, "splits": (1, 0, 1, 0)}),
        ("fp8_block", SOME_LOCAL | STEP | {"grad_dtype": "bf16"}),
        ("fp8_delayed", LOCAL | STEP | {"activation": "geglu"}),
        ("w4a16", SOME_LOCAL),
    ],
)
def test_ours_and_the_baseline_pass(measure, device, recipe, fields):
    outcomes = measure("gemmexp", recipe=recipe, baseline=True, **fields)
    assert len(outcomes) == 2 and statuses(outcomes) == {}
    if device.type == "cuda":
        assert all(each.extra["peak_activation_bytes"] >= 2 * fields["m"] * fields["k"] for each in outcomes.values())


@pytest.mark.parametrize("fields", [SOME_LOCAL, LOCAL | STEP | {"activation": "geglu"}])
def test_transformers_passes(measure, fields):
    pytest.importorskip("transformers")
    assert statuses(measure("transformers", recipe="bf16", **fields)) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [LOCAL, SOME_LOCAL], ids=["local", "some_local"])
@pytest.mark.parametrize(("peer", "recipe"), [("deepgemm", "fp8_block"), ("vllm", "fp8_block"), ("vllm", "bf16")])
def test_serving_libraries_pass(measure, peer, recipe, fields):
    outcomes = measure(peer, recipe=recipe, **fields | {"n": 256, "k": 1024})
    if outcomes[peer].status == "unavailable":
        pytest.skip(outcomes[peer].reason)
    assert statuses(outcomes) == {}


def altered(change, in_the_call=True):
    """Our provider on inputs of its own, which `change` makes from the real ones."""

    class Altered(Gemmexp):
        def moe_layer_fwd(self, case, inputs):
            layer, own = self._experts(case, inputs).requires_grad_(False), change(inputs)

            def call(is_first):
                fields = vars(inputs) | (change(inputs) if in_the_call else own)
                return layer(fields["x"], fields["top_k_index"], fields["top_k_weights"], is_first)

            return call

    return Altered


def without_one_choice(inputs):
    index = inputs.top_k_index.clone()
    index[5, 0] = -1
    return {"top_k_index": index}


@pytest.mark.parametrize("recipe", ["bf16", "fp8_block"])
@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        (altered(lambda inputs: {}), None),
        (altered(without_one_choice), "y has"),
        (altered(lambda inputs: {"top_k_weights": inputs.top_k_weights * 1.05}), "relative error"),
        (altered(lambda inputs: {"top_k_index": inputs.top_k_index.clone()}, False), "while preparing"),
        (altered(lambda inputs: {"top_k_weights": inputs.top_k_weights.abs()}), "calls on new activations"),
    ],
)
def test_faults_are_found(measure, recipe, provider, reason):
    outcome = measure(provider, recipe=recipe, **LOCAL)["Altered"]
    assert outcome.status == "ok" if reason is None else outcome.status == "wrong" and reason in outcome.reason


@pytest.mark.parametrize("index", range(1, 5))
def test_each_gradient_is_checked(measure, index):
    class Scaled(Gemmexp):
        def moe_layer_step(self, case, inputs):
            step = super().moe_layer_step(case, inputs).call
            return lambda is_first: [each * (1.05 if at == index else 1) for at, each in enumerate(step(is_first))]

    outcome = measure(Scaled, recipe="bf16", **LOCAL | STEP)["Scaled"]
    assert outcome.reason.startswith(("dx", "dweights", "dw_up", "dw_down")[index - 1] + " has a relative error")


def test_a_missing_clamp_is_found(measure):
    class Unclamped(Gemmexp):
        def _experts(self, *arguments):
            layer = super()._experts(*arguments)
            layer._layout = replace(layer._layout, activation=replace(layer._layout.activation, limit=None))
            return layer

    assert measure(Unclamped, **LOCAL | {"activation": "swiglu_clamped"})["Unclamped"].status == "wrong"

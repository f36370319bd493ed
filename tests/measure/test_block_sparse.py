"""The block-sparse op: its providers pass the gate, and what is wrong does not."""

import importlib.metadata

import pytest
import torch

from gemmexp.ops.block_sparse import WORKLOADS
from gemmexp.providers.own import Reference
from gemmexp.providers.stk import Stk

CASE = {"op": "block_sparse", "recipe": "fp16", "out_dtype": "fp16", "splits": (162, 0, 77, 1), "n": 256, "k": 128}


@pytest.mark.parametrize("variant", WORKLOADS)
def test_every_variant(measure, variant):
    outcomes = measure("gemmexp", "torch", variant=variant, baseline=True, **CASE)
    assert {name: outcome.status for name, outcome in outcomes.items()} == dict.fromkeys(outcomes, "ok"), outcomes
    assert outcomes["gemmexp"].accuracy.kernel_rel_l2 < 4e-4
    if variant != "route":
        assert (outcomes["baseline"].extra["way"], outcomes["torch"].extra["way"]) == ("bmm", "mm")


@pytest.mark.parametrize("variant", ["up_fwd", "down_fwd", "up_wgrad"])
def test_bf16_with_nearly_even_experts(measure, variant):
    case = CASE | {"recipe": "bf16", "out_dtype": "bf16", "splits": (130, 0, 127)}
    outcomes = measure("gemmexp", "torch", variant=variant, **case)
    assert [outcome.status for outcome in outcomes.values()] == ["ok", "ok"], outcomes


@pytest.mark.parametrize("variant", ["up_fwd", "down_fwd", "up_wgrad"])
def test_stk_past_the_range_of_its_own_indices(measure, device, variant):
    if Stk().version() is None:
        assert 'pip install ".[stk]"' in measure("stk", variant=variant, **CASE)["stk"].reason
        pytest.skip("stk is not installed")
    if device.type == "cpu":
        pytest.skip("stk needs a GPU")
    outcome = measure("stk", variant=variant, **CASE | {"n": 14336})["stk"]
    assert (outcome.status, outcome.provider_version) == ("ok", importlib.metadata.version("stanford-stk")), outcome


@pytest.mark.parametrize(
    ("change", "words"), [({"n": 192}, "multiple of 128"), ({"recipe": "fp8_block"}, "recipe=fp16")]
)
def test_what_cannot_be_posed_says_why(measure, change, words):
    outcome = measure("gemmexp", variant="up_fwd", **CASE | change)["gemmexp"]
    assert outcome.status == "unsupported" and words in outcome.reason


class Unstable(Reference):
    def block_sparse_route(self, case, inputs):
        call = super().block_sparse_route(case, inputs)

        def swapped():
            gathered, scattered, indices = call()
            gathered[[0, 1]] = gathered[[1, 0]]
            return gathered, scattered, indices

        return swapped


class NoTranspose(Reference):
    def block_sparse_route(self, case, inputs):
        call = super().block_sparse_route(case, inputs)

        def by_rows():
            gathered, scattered, indices = call()
            return gathered, scattered, indices._replace(block_offsets_t=torch.arange(len(indices.row_indices)))

        return by_rows


class EarlyTopology(Reference):
    def block_sparse_route(self, case, inputs):
        call = super().block_sparse_route(case, inputs)
        indices = call()[2]
        return lambda: (*call()[:2], [array.clone() for array in indices])


@pytest.mark.parametrize(
    ("provider", "words"), [(Unstable, "gathered has"), (NoTranspose, "block_offsets_t"), (EarlyTopology, "preparing")]
)
def test_wrong_routing_is_caught(measure, provider, words):
    (outcome,) = measure(provider, variant="route", **CASE).values()
    assert outcome.status == "wrong" and words in outcome.reason, outcome

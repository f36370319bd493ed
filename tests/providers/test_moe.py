"""The peers' MoE layers. Our glue round their GEMMs runs in Triton's interpreter."""

import sys
from dataclasses import replace

import pytest

from gemmexp.providers.deepgemm_moe import moe_layers
from gemmexp.spec.case import Case
from tests.kernels.conftest import interpreter  # noqa: F401
from tests.providers.cases import admitted, provider, recipe_config

LOCAL, SOME_LOCAL = (9, 0, 8, 1), (0, 5, 0, 2)
with_glue = pytest.mark.usefixtures("interpreter")


def moe_case(recipe, splits, m=9, n=128, k=256, activation="swiglu", **others):
    sizes = {"m": m, "n": n, "k": k, "splits": splits, "top_k": 2}
    config = recipe_config(recipe, False)
    return Case(op="moe", variant="layer_fwd", recipe=config, activation=activation, **sizes, **others)


@pytest.mark.parametrize("splits", [LOCAL, SOME_LOCAL])
@pytest.mark.parametrize(("recipe", "ways"), [("fp8_block", ["triton"]), ("bf16", ["triton", "fused_swiglu"])])
def test_sglang(recipe, ways, splits):
    assert list(admitted(provider("sglang_triton"), moe_case(recipe, splits)).ways) == ways


@with_glue
@pytest.mark.parametrize(
    ("recipe", "splits", "m"), [("fp8_block", LOCAL, 9), ("fp8_block", SOME_LOCAL, 9), ("bf16", (3, 0, 66), 66)]
)
def test_deepgemm_has_grouped_gemms_with_both_tiles(recipe, splits, m, monkeypatch):
    monkeypatch.setattr("gemmexp.providers.deepgemm_moe._mega_moe", lambda *_: None)
    peer, case = provider("deepgemm"), moe_case(recipe, splits, m)
    layers = peer.moe_layer_fwd

    def grouped_only(*arguments):
        ways = layers(*arguments)
        assert ("mega_moe" in ways) == (recipe == "fp8_block")
        return {name: way for name, way in ways.items() if way}

    peer.moe_layer_fwd = grouped_only
    assert list(admitted(peer, case).ways) == ["grouped_128", "grouped_64"]
    assert sys.modules["deep_gemm"]._C.get_mk_alignment_for_contiguous_layout() == 128


@with_glue
@pytest.mark.parametrize(("n", "one_kernel"), [(4096, True), (4224, False)])
def test_deepgemm_keeps_its_grouped_gemms_for_experts_too_wide_for_one_kernel(n, one_kernel, monkeypatch):
    monkeypatch.setattr("gemmexp.providers.deepgemm_moe._mega_moe", lambda *_: None)
    monkeypatch.setattr("gemmexp.providers.deepgemm_moe._grouped", lambda *_: None)
    ways = moe_layers(None, moe_case("fp8_block", LOCAL, n=n), None)
    assert "grouped_128" in ways and ("mega_moe" in ways) == one_kernel


@with_glue
@pytest.mark.parametrize(
    "case",
    [
        moe_case("mxfp4a16", LOCAL, n=96, k=160, activation="swiglu_clamped", bias=True),
        moe_case("w4a16", SOME_LOCAL),
        moe_case("w4afp8", SOME_LOCAL, activation="relu2"),
    ],
    ids=lambda case: case.recipe.name,
)
def test_humming(case):
    assert list(admitted(provider("humming"), case).ways) == ["indexed", "contiguous"]


@pytest.mark.parametrize(
    ("name", "recipe", "changes", "words"),
    [
        ("humming", "fp8_block", {}, "weight-only"),
        ("humming", "w4a16", {"n": 72}, "N and K to be multiples of 128"),
        ("humming", "w4a16", {"microbatches": 2}, "microbatches=null"),
        ("sglang_triton", "w4a16", {}, "fp8_block or 16 bits"),
        ("deepgemm", "fp16", {"out_dtype": "fp16"}, "into bf16"),
        ("deepgemm", "bf16", {"bias": True}, "no bias"),
    ],
)
def test_refusals(name, recipe, changes, words):
    assert words in provider(name).why_not(replace(moe_case(recipe, LOCAL), **changes))

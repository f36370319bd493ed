"""vLLM's weight-only GEMMs, and Humming's for experts."""

import sys
from dataclasses import replace

import pytest

from tests.providers.cases import admitted, grouped_case, make_case, provider, recipe_config

BOTH = ["marlin", "machete"]


@pytest.mark.parametrize("variant", ["matmul", "layer"])
@pytest.mark.parametrize(
    ("recipe", "changes", "ways"),
    [
        ("w4a16", {}, BOTH),
        ("w4a16", {"n": 192}, ["marlin"]),
        ("w4a16_asym", {"k": 128}, BOTH),
        ("mxfp4a16", {}, ["marlin"]),
        ("w4afp8", {"m": 64}, ["cutlass_w4a8"]),
    ],
)
def test_vllm_tries_each_kernel_that_fits(recipe, changes, ways, variant):
    found = admitted(provider("vllm"), replace(make_case(recipe, bias=True, **changes), variant=variant)).ways
    assert list(found) == ways
    assert all(way.own_quantizer == (name == "cutlass_w4a8") for name, way in found.items())


@pytest.mark.parametrize(
    ("w", "ways"),
    [
        ({"element": "int4", "block": (1, 32)}, ["marlin"]),
        ({"element": "int4", "block": "row"}, BOTH),
        ({"element": "int8", "block": (1, 64), "zero_point": True}, ["machete"]),
    ],
)
def test_vllm_with_other_groups(w, ways):
    case = replace(make_case("w4a16"), recipe=recipe_config("w4a16", False, w=w | {"scale": "bf16"}))
    assert list(admitted(provider("vllm"), case).ways) == ways


def test_a_kernel_that_is_not_built_costs_only_its_own_way(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(sys.modules["vllm._custom_ops"], "marlin_gemm", fail)
    message = "CUDA error: no kernel image is available for execution on the device"
    assert list(admitted(provider("vllm"), make_case("w4a16")).ways) == ["machete"]
    with pytest.raises(RuntimeError, match="no kernel image"):
        admitted(provider("vllm"), make_case("mxfp4a16"))
    message = "size_k = 3 is not divisible by 16"
    with pytest.raises(RuntimeError, match="not divisible"):
        admitted(provider("vllm"), make_case("w4a16"))


@pytest.mark.parametrize("recipe", ["w4a16_asym", "w8a16", "w4afp8", "mxfp4afp8", "nvfp4a16", "fp8a16"])
def test_humming_with_experts(recipe):
    assert list(admitted(provider("humming"), grouped_case(recipe, bias=True)).ways) == ["row_major", "indexed"]

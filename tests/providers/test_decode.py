"""The grouped forward products of DeepGEMM and Humming."""

import sys

import pytest

from tests.providers.cases import CPU, admitted, grouped_case, provider


@pytest.mark.parametrize("variant", ["fwd", "layer_fwd"])
@pytest.mark.parametrize("recipe", ["fp8_block", "bf16"])
@pytest.mark.parametrize("splits", [(70, 0, 131, 1), (0, 1, 0), (3, 64), (128, 128)])
def test_deepgemm_has_both_layouts(splits, recipe, variant):
    case = grouped_case(recipe, variant, splits, bias=len(splits) > 2)
    assert list(admitted(provider("deepgemm"), case).ways) == ["contiguous", "masked"]
    assert sys.modules["deep_gemm"].pdl is True


@pytest.mark.parametrize(
    ("variant", "splits", "masked"),
    [
        ("fwd", (128,) * 32, True),
        ("fwd", (998, *[100] * 31), True),
        ("fwd", (4096, *[0] * 31), False),
        ("fwd", (8192,) * 8, False),
        ("dgrad", (4,) * 32, False),
        ("wgrad", (4,) * 32, False),
        ("layer_step", (4,) * 32, False),
    ],
)
def test_the_masked_layout_is_only_for_decoding(variant, splits, masked):
    assert ("masked" in provider("deepgemm").grouped_gemms(grouped_case("fp8_block", variant, splits), CPU)) == masked


@pytest.mark.parametrize("out_dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", ["fwd", "layer_fwd"])
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_sub_channel", "fp8_rowwise", "s8s4", "s8s8"])
def test_humming(recipe, variant, out_dtype):
    case = grouped_case(recipe, variant, bias=out_dtype == "fp16", out_dtype=out_dtype)
    by_column = ["m_major"] * (case.recipe.x.scheme == "block")
    assert list(admitted(provider("humming"), case).ways) == ["row_major", *by_column, "indexed"]


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_delayed", "fp8_tensor_e5m2"])
def test_humming_takes_a_tensor_scale_for_each_expert(recipe):
    assert list(admitted(provider("humming"), grouped_case(recipe)).ways) == ["row_major", "indexed"]
    assert "scale of their own" in provider("humming").why_not(grouped_case(recipe, "layer_fwd"))


def test_humming_is_indexed_only_for_another_tile():
    case = grouped_case("fp8_block", splits=(2, 0, 3))
    assert list(admitted(provider("humming"), case).ways) == ["row_major", "m_major"]


def test_humming_does_not_load_weights_in_a_timed_call():
    assert "microbatches=null" in provider("humming").why_not(grouped_case("fp8_block", "layer_fwd", microbatches=4))

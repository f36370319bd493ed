"""PyTorch's grouped products, which are also the baseline."""

import itertools

import pytest
import torch
from torch.nn.functional import ScalingType

from tests.providers.cases import admitted, grouped_case, provider
from tests.providers.stand_ins.operands import blocks, dense


@pytest.mark.parametrize("recipe", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", ["fwd", "dgrad", "layer_fwd", "layer_step"])
def test_on_a_cpu_the_weights_run_along_the_sum(variant, recipe, monkeypatch):
    strides, mm = set(), torch.mm

    def spy(x, w, **options):
        if w.itemsize == 2:  # The reference multiplies in wider types.
            strides.add(w.stride(0))
        return mm(x, w, **options)

    monkeypatch.setattr(torch, "mm", spy)
    microbatches = 2 if variant == "layer_step" else None
    case = grouped_case(recipe, variant, out_dtype=recipe, grad_dtype="fp32", microbatches=microbatches)
    assert list(admitted(provider("torch"), case).ways) == ["mm"]
    assert strides == {1}


@pytest.mark.parametrize(
    ("recipe", "variant"),
    [*itertools.product(["fp8_rowwise", "fp8_tensor"], ["fwd", "dgrad", "wgrad"]), ("fp8_rowwise", "layer_fwd")],
)
def test_row_and_tensor_scales_go_to_the_grouped_kernel(recipe, variant):
    case = grouped_case(recipe, variant, bias=variant == "fwd", grad_dtype="fp32")
    assert list(admitted(provider("torch"), case).ways) == ["scaled_grouped_mm"]


def test_with_a_bias_the_block_scaled_gemms_write_one_result(monkeypatch):
    def scaled_mm(a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype, *, out):
        assert (recipe_a, recipe_b) == ([ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value])
        x, w = blocks(a, scale_a[0], 1), blocks(b.T, scale_b[0].T[:, : len(b) // 128], 128)
        dense(out, out_dtype, len(x), len(w)).copy_(x @ w.T)

    monkeypatch.setattr(torch, "_scaled_mm_v2", scaled_mm)
    assert list(admitted(provider("torch"), grouped_case("fp8_block", bias=True)).ways) == ["scaled_mm"]

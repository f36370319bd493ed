"""PyTorch's grouped products, which are also the baseline."""

import itertools

import pytest
import torch

from tests.providers.cases import admitted, grouped_case, provider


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

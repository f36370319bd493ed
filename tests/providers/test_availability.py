"""What each adapter says of a machine that lacks its library or its GPU."""

import sys

import pytest
import torch

from gemmexp_kernels import backends
from tests.providers.cases import CPU, PACKAGES, make_case, provider


@pytest.mark.parametrize("name", PACKAGES)
def test_a_missing_peer_says_how_to_install_it(name, monkeypatch):
    for module in [each for each in sys.modules if each.split(".")[0] == PACKAGES[name]]:
        monkeypatch.setitem(sys.modules, module, None)
    reason = provider(name).why_unavailable(make_case("fp8_block"), CPU)
    assert "pip install" in reason and "compute capability" in reason


@pytest.mark.parametrize("name", ["deepgemm", "flashinfer", "humming", "vllm", "sgl_kernel", "sglang_triton"])
def test_an_installed_peer_is_available_on_hopper(name, monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
    assert provider(name).why_unavailable(make_case("fp8_block"), CPU) is None
    assert provider(name).version() == "0.35.0"


def test_sgl_kernel_without_its_block_product_still_has_the_others(monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
    monkeypatch.delattr(sys.modules["sgl_kernel"], "fp8_blockwise_scaled_mm")
    assert "fp8_blockwise_scaled_mm" in provider("sgl_kernel").why_unavailable(make_case("fp8_block"), CPU)
    assert provider("sgl_kernel").why_unavailable(make_case("s8s8"), CPU) is None


def test_torchao_needs_ampere_and_its_compiled_kernels(monkeypatch):
    peer, case, name = provider("torchao"), make_case("s8s4"), "rowwise_scaled_linear_cutlass_s8s4"
    if hasattr(torch.ops.torchao, name):
        pytest.skip("the real torchao has declared its operators")
    monkeypatch.setattr(backends, "capability", lambda device: (8, 0))
    with torch.library._scoped_library("torchao", "FRAGMENT") as library:
        library.define(f"{name}(Tensor input) -> Tensor")
        assert "compiled for this torch" in peer.why_unavailable(case, CPU)
        library.impl(name, torch.clone, "CUDA")
        assert peer.why_unavailable(case, CPU) is None
        monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
        assert peer.why_unavailable(case, CPU) == "needs a GPU of compute capability 8.x"


@pytest.mark.parametrize(
    ("recipe", "capability", "cuda", "words"),
    [
        ("bf16", (8, 0), "12.8", None),
        ("fp8_delayed", (8, 6), "13.0", "8.9 or more"),
        ("fp8_tensor", (8, 9), "12.8", None),
        ("fp8_block", (8, 9), "13.0", "9.0 or more"),
        ("fp8_block", (9, 0), "12.8", "CUDA 12.9"),
        ("fp8_block", (9, 0), "13.0", None),
        ("fp8_block", (10, 0), "13.0", "not powers of two"),
        ("fp8_sub_channel", (10, 0), "13.0", None),
        ("mxfp8", (9, 0), "13.0", "10.0 or more"),
        ("mxfp8", (10, 3), "13.0", None),
        ("mxfp8", (12, 0), "13.0", "below 12.0"),
        ("nvfp4", (9, 0), "13.0", "10.0 or more"),
        ("nvfp4", (12, 0), "13.0", None),
    ],
)
def test_transformer_engine_needs_the_gpu_of_its_recipe(recipe, capability, cuda, words, monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    reason = provider("transformer_engine").why_unavailable(make_case(recipe), CPU)
    assert reason is None if words is None else words in reason


def test_an_old_transformer_engine_is_to_be_upgraded(monkeypatch):
    monkeypatch.delattr(sys.modules["transformer_engine.pytorch"], "autocast")
    assert "--upgrade" in provider("transformer_engine").why_unavailable(make_case("bf16"), CPU)

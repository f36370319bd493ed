"""A product that is like an earlier one skips the checks and the planning, but must launch just the same."""

import pytest
import torch

from gemmexp_kernels import Quantized, backends, gemm, grouped_gemm, quantize
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.products import repeats

pytest.importorskip("cuda.bindings.nvrtc")
from gemmexp_kernels.hopper.tile_choice import Card
from gemmexp_kernels.products import on_hopper

FORMATS = {
    "bf16": ("bf16", "bf16"),
    "block": ("e4m3/1x128/fp32", "e4m3/128x128/fp32"),
    "row": ("e4m3/row/fp32", "e4m3/row/fp32"),
    "int4": ("int8/row/fp32", "int4/row/fp32"),
}
OUT = 8
"""Where the result's address is among the kernel's arguments."""


def operands(name, m=16, device="cpu"):
    x, w = torch.randn(m, 512, device=device), torch.randn(256, 512, device=device)
    return [quantize(t, NAMED[f], backend="reference") for t, f in zip((x, w), FORMATS[name], strict=True)]


@pytest.fixture
def launches(monkeypatch):
    """With the driver left out: each launch's kernel, and its maps and arguments apart from the result's address."""
    made = []

    class Loaded:
        def __init__(self, config, device_index):
            self.config = config

    def launch(kernel, maps, arguments, tiles):
        fields = on_hopper.ARGUMENTS.unpack(arguments)
        assert kernel.config.tiling.swapped or maps[2].address == fields[OUT]
        return lambda: made.append((kernel.config, maps[:2], fields[:OUT] + fields[OUT + 1 :], tiles))

    monkeypatch.setattr(backends, "why_not", lambda *_: None)
    monkeypatch.setattr(repeats, "_known", {})
    for name, value in {"load": Loaded, "Launch": launch, "card": lambda _: Card(132, 3e6)}.items():
        monkeypatch.setattr(on_hopper, name, value)
    yield made
    on_hopper._plan.cache_clear()


@pytest.mark.parametrize("m", [16, 1000])
@pytest.mark.parametrize("name", FORMATS)
def test_a_repeat_launches_what_a_first_call_would(launches, name, m):
    first, second, bias = operands(name, m), operands(name, m), torch.ones(2, 256)
    gemm(*first, bias=bias[0])
    assert repeats.repeat(*second, None, bias[1], (torch.bfloat16, False, "auto")).shape == (m, 256)
    repeats._known.clear()
    gemm(*second, bias=bias[1])
    assert launches[0] != launches[1] == launches[2]


@pytest.mark.parametrize(("m", "tokens"), [(128, "int4"), (129, "int8")])
def test_only_few_int4_tokens_are_widened_by_the_main_loop(launches, m, tokens):
    x, w = operands("int4", m)
    gemm(quantize(x.dequantize(), w.format), w)
    assert launches[0][0].b == tokens and bool(repeats._known) == (tokens == "int4")


def test_a_call_that_needed_a_copy_is_not_remembered(launches):
    x, w = operands("block")
    gemm(Quantized(x.codes, x.scales.contiguous(), x.format), w)
    gemm(x, w, bias=torch.ones(512)[::2])
    grouped_gemm(x, w[None], [16])
    assert len(launches) == 3 and not repeats._known


def test_a_call_that_differs_is_checked_again(launches):
    x, w = operands("bf16")
    gemm(x, w, backend="hopper")
    shifted = Quantized(torch.zeros(16 * 512 + 1, dtype=torch.bfloat16)[1:].view(16, 512), None, x.format)
    for call, message in [
        (lambda: gemm(shifted, w, backend="hopper"), "multiple of 16 bytes"),
        (lambda: gemm(x, w, bias=torch.ones(3), backend="hopper"), "bias must be"),
        (lambda: gemm(x, quantize(w.codes, NAMED["fp16"]), backend="hopper"), "do not mix"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_repeats_follow_their_tensors(assert_near, name):
    pairs = [operands(name, device="cuda") for _ in range(3)]
    for (x, w), y in [(pair, gemm(*pair)) for pair in pairs * 2]:
        assert_near(y, x.dequantize() @ w.dequantize().T)

"""The Hopper GEMMs with a gather and an activation, against the same layer made of separate kernels."""

import dataclasses

import pytest
import torch

from gemmexp_kernels import Experts, Recipe, backends, quantize
from gemmexp_kernels.backends.hopper import arguments
from gemmexp_kernels.formats import NAMED
from gemmexp_kernels.matmul import plan
from gemmexp_kernels.moe import fused, reference
from gemmexp_kernels.moe.activation import ACTIVATIONS
from gemmexp_kernels.spec import Activate, ActivationGradient

on_hopper = pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
EXPERTS, TOP_K = 6, 3
E5M2 = Recipe(*(NAMED[name] for name in ("e5m2/1x128/fp32", "e5m2/128x128/fp32", "e5m2/1x128/fp32")))
LAYERS = [
    ("bf16", "swiglu", 272, 320, False),
    ("fp16", "geglu", 1104, 64, True),
    ("bf16", "swiglu_clamped", 80, 576, True),
    ("bf16", "relu2", 528, 448, True),
    ("fp8_block", "swiglu", 1168, 384, False),
    ("fp8_sub_channel", "swiglu_clamped", 144, 128, True),
    ("fp8_block", "relu2", 512, 384, True),
    ("fp8_block", "swiglu", 272, fused.WIDE_FP8 // 2, True),
    (E5M2, "geglu", 256, 256, False),
]


@pytest.fixture(autouse=True)
def fusing_few_rows(monkeypatch):
    monkeypatch.setattr(fused, "LEAST_ROWS", {16: 100, 8: 100})


def routed(tokens, device):
    """Expert 0 has half of the choices, 2 has none, 4 has a handful, and some are dropped."""
    ids = torch.tensor([0] * 100 + [1] * 40 + [3] * 30 + [4] + [5] * 20 + [-1, EXPERTS] * 5)
    return ids[torch.randint(len(ids), (tokens, TOP_K), generator=torch.Generator().manual_seed(0))].to(device)


def step(layer, x, ids, weights, dy):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    with plan.recording() as plans:
        y = layer(x, ids, weights)
        results = y.detach(), *torch.autograd.grad(y, (x, weights, *layer.parameters()), dy)
    return results, {type(each.spec.epilogue) for each in plans} & {Activate, ActivationGradient}


def compare(target, assert_near, monkeypatch, recipe, activation, hidden, width, bias, tokens):
    dtype = torch.float16 if recipe == "fp16" else torch.bfloat16
    torch.manual_seed(0)
    options = {"recipe": recipe, "activation": activation, "bias": bias, "device": target.device, "dtype": dtype}
    layer = Experts(EXPERTS, hidden, width, **options)
    if activation == "geglu":  # As some of transformers' modules store them.
        for weight in (layer.gate_up_proj, layer.down_proj):
            weight.data = weight.data.mT.contiguous().mT
    x, dy = (target.draw(name, tokens, hidden, dtype=dtype) for name in ("x", "dy"))
    x, dy = (x / 4, dy / 16) if recipe == "fp16" else (x * 6, dy * 6)  # Past the clamps, but within the type.
    call = x, routed(tokens, x.device), torch.rand(tokens, TOP_K, device=x.device).to(dtype if bias else torch.float32)
    found, epilogues = step(layer, *call, dy)
    assert epilogues == {Activate, ActivationGradient}
    with torch.no_grad():
        assert torch.equal(layer(*call), found[0])
    with monkeypatch.context() as patch:
        patch.setattr(fused, "applies", lambda *_: False)
        expected, epilogues = step(layer, *call, dy)
    assert not epilogues
    for actual, exact in zip(found, expected, strict=True):
        assert_near(actual, exact, 2e-3)


@on_hopper
@pytest.mark.parametrize(("recipe", "activation", "hidden", "width", "bias"), LAYERS)
def test_fusing_changes_only_a_few_last_bits(target, assert_near, monkeypatch, recipe, activation, hidden, width, bias):
    for tokens in (101, 9000):
        compare(target, assert_near, monkeypatch, recipe, activation, hidden, width, bias, tokens)


@on_hopper
@pytest.mark.parametrize("layer", LAYERS[:4])
def test_16_bit_tokens_can_be_gathered_beforehand(target, assert_near, monkeypatch, layer):
    monkeypatch.setattr(backends, "l2_bytes", lambda _: 1)
    compare(target, assert_near, monkeypatch, *layer, 700)


@on_hopper
@pytest.mark.parametrize("name", ["fp8_block", "fp8_sub_channel"])
def test_the_codes_are_the_quantizers_own(target, name):
    """Squared ReLU has no approximate step. One token is all zeros, one overflows, and one has a NaN."""
    recipe, relu2, x = Recipe.named(name), ACTIVATIONS["relu2"], target.draw("x", 300, 256)
    x[1], x[2], x[3, 5] = 0, 1e19, torch.nan
    w = quantize(target.draw("w", EXPERTS, 384, 256), recipe.w)
    routing = reference.route(routed(300, x.device).clamp(0, EXPERTS - 1), EXPERTS)
    pre = x.new_empty(300 * TOP_K, 384)
    found = fused.up(x, recipe.x, w, None, routing, relu2, pre, x.dtype)
    expected = quantize(pre.float().relu().square().to(x.dtype), recipe.x)
    assert torch.equal(found.scales, expected.scales)
    torch.testing.assert_close(found.codes.float(), expected.codes.float(), rtol=0, atol=0, equal_nan=True)


def test_a_gathering_launch_gets_the_tokens_and_half_the_weights_rows(launches):
    x, routing = torch.ones(200, 64).bfloat16(), reference.route(routed(200, "cpu"), EXPERTS)
    w = quantize(torch.ones(EXPERTS, 384, 64), NAMED["bf16"])
    out = fused.up(x, NAMED["bf16"], w, None, routing, ACTIVATIONS["swiglu"], None, x.dtype)
    (launched,) = launches
    given = arguments.Arguments.from_buffer_copy(launched.arguments)
    assert launched.kernel.gathers and (given.m, given.n, given.k) == (600, 192, 64) and out.shape == (600, 192)
    assert (given.x, given.experts.tokens, given.out) == (
        x.data_ptr(),
        routing.tokens.data_ptr(),
        out.codes.data_ptr(),
    )


@pytest.mark.parametrize(("room", "tokens", "in_the_loads"), [(0, 256, True), (-1, 256, False), (-1, 255, True)])
def test_many_16_bit_rows_are_gathered_beforehand_if_an_expert_overflows_l2(
    launches, interpreter, monkeypatch, room, tokens, in_the_loads
):
    monkeypatch.setattr(backends, "l2_bytes", lambda _: 2 * 384 * 64 + room)
    x, routing = torch.ones(tokens, 64).half(), reference.route(routed(tokens, "cpu"), EXPERTS)
    w = quantize(torch.ones(EXPERTS, 384, 64), NAMED["fp16"], backend="reference")
    fused.up(x, NAMED["fp16"], w, None, routing, ACTIVATIONS["swiglu"], None, x.dtype)
    assert [launched.kernel.gathers for launched in launches] == [in_the_loads]


def test_only_what_the_kernel_can_read_is_fused(launches):
    swiglu, rows, squares = ACTIVATIONS["swiglu"], NAMED["e4m3/1x128/fp32"], NAMED["e4m3/128x128/fp32"]

    def applies(format=rows, weights=squares, width=128, hidden=64, tokens=200, activation=swiglu, backend="auto"):
        w = quantize(torch.ones(EXPERTS, 2 * width, hidden), weights, backend="reference")
        return fused.applies(backend, format, w, width, reference.route(routed(tokens, "cpu"), EXPERTS), activation)

    bf16, interleaved = NAMED["bf16"], dataclasses.replace(swiglu, interleaved=True)
    assert applies() and applies(bf16, bf16, width=64)
    for change in ({"width": 64}, {"hidden": 72}, {"tokens": 20}, {"activation": interleaved}, {"backend": "triton"}):
        assert not applies(**change)
    assert not applies(bf16, squares)

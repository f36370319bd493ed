"""`Linear` against `GroupedLinear` with one group, which has tests of its own, and frozen weights."""

import copy

import pytest
import torch

from gemmexp_kernels import Experts, GroupedLinear, Linear, Packed, backends
from gemmexp_kernels.formats import RECIPES

IN, OUT = 160, 144


def make(device, recipe, **options):
    torch.manual_seed(0)
    layer = Linear(IN, OUT, recipe=recipe, device=device, dtype=torch.bfloat16, **options)
    layer.seed = 1
    x, dy = (torch.randn(2, 70, width, device=device).bfloat16() for width in (IN, OUT))
    return layer, x.requires_grad_(layer.recipe.dy is not None), dy


@pytest.mark.parametrize("name", RECIPES)
def test_it_is_one_group(device, assert_near, name):
    layer, x, dy = make(device, name)
    grouped = GroupedLinear(1, IN, OUT, recipe=name, device=device, dtype=torch.bfloat16)
    grouped.weight.data, grouped.bias.data, grouped.seed = layer.weight.data[None], layer.bias.data[None], 1
    with torch.no_grad():
        assert_near(layer(x).flatten(0, 1), grouped(x, [140]).flatten(0, 1))
        assert layer(x[:0]).shape == (0, 70, OUT) and layer(x[0, 0]).shape == (OUT,)
        grouped(x[0, :1], [1])
    if layer.recipe.dy:
        found = torch.autograd.grad(layer(x), (x, *layer.parameters()), dy)
        expected = torch.autograd.grad(grouped(x, [140]), (x, *grouped.parameters()), dy)
        for actual, exact in zip(found, expected, strict=True):
            assert_near(actual.view(-1, actual.shape[-1]), exact.view(-1, actual.shape[-1]))


def test_a_fused_gradient_sums_the_microbatches(device, assert_near):
    layer, x, dy = make(device, "bf16", fuse_wgrad_accumulation=True)
    for is_first in (True, False):
        layer(x, is_first).backward(dy)
    assert layer.weight.grad is None
    assert_near(layer.weight.main_grad, 2 * dy.flatten(0, 1).float().T @ x.detach().flatten(0, 1).float(), 1e-5)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "nvfp4", "s8s4"])
def test_freezing_keeps_the_results_and_only_the_codes(device, assert_near, name):
    layer, x, dy = make(device, name)
    frozen = copy.deepcopy(layer).freeze()
    assert [name for name, _ in frozen.named_parameters()] == ["bias"]
    state = frozen.weight.state_dict()
    assert sum(each.nbytes for each in state.values()) == layer.recipe.w.nbytes(OUT, IN)
    torch.testing.assert_close(copy.deepcopy(frozen).half().weight.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        # Prepacked weights go to another kernel, which sums in another order.
        assert_near(frozen(x)[0], layer(x)[0], 4e-3 if isinstance(frozen.weight.quantized, Packed) else 0)
    if layer.recipe.dy:
        assert_near(*(torch.autograd.grad(each(x), x, dy)[0][0] for each in (frozen, layer)))
    else:
        y = frozen(x.requires_grad_())
        with pytest.raises(ValueError, match=f"w in {layer.recipe.w.name}\\) has no backward pass"):
            y.backward(dy)


def test_frozen_experts_pass_gradients_to_x_and_the_router(device, assert_near):
    layer = Experts(3, IN, 128, recipe="fp8_block", device=device)
    x, weights = (torch.randn(20, width, device=device, requires_grad=True) for width in (IN, 2))
    ids, frozen = torch.randint(3, (20, 2), device=device), copy.deepcopy(layer).freeze()
    assert not list(frozen.parameters())
    found, expected = (torch.autograd.grad(each(x, ids, weights), (x, weights), x) for each in (frozen, layer))
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("name", ["w4a16_asym", "fp8a16", "nvfp4a16", "mxfp8"])
@torch.no_grad()
def test_on_hopper_it_holds_only_prepacked_weights_and_saves_plain_ones(device, monkeypatch, assert_near, name):
    layer, x, _ = make("cpu", name)
    plain, other = copy.deepcopy(layer).freeze(), Linear(IN, OUT, recipe=name, dtype=torch.bfloat16).freeze()
    expected = plain(x)[0]
    if device.type == "cuda" and backends.capability(device) != (9, 0):
        pytest.skip("needs compute capability 9.0")
    with monkeypatch.context() as patch:
        patch.setattr(backends, "capability", lambda where: (9, 0) if where == device else None)
        layer.freeze().to(device), other.to(device).load_state_dict(plain.state_dict())
    for each in (layer, other):
        assert isinstance(each.weight.quantized, Packed) and each.weight.zeros is None
        assert_near(each(x.to(device))[0].cpu(), expected, 6e-3)
        torch.testing.assert_close(each.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert not isinstance(layer.to("meta").weight.quantized, Packed)


def test_codes_of_another_format_are_refused():
    state = Linear(IN, OUT, recipe="fp8_rowwise").freeze().state_dict()
    with pytest.raises(ValueError, match=r"frozen\.w\.codes is torch\.float8_e4m3fn .* needs torch\.int8"):
        Linear(IN, OUT, recipe="s8s8").freeze().load_state_dict(state)


@pytest.mark.parametrize("frozen", [False, True])
def test_one_compiled_graph_gives_the_same_bits(frozen):
    torch.compiler.reset()
    layer, x, dy = make("cpu", "fp8_block")
    layer = layer.freeze() if frozen else layer
    leaves, compiled = (x, *layer.parameters()), torch.compile(layer, fullgraph=True, backend="aot_eager")
    found, expected = ((y := each(x), *torch.autograd.grad(y, leaves, dy)) for each in (compiled, layer))
    assert all(map(torch.equal, found, expected))

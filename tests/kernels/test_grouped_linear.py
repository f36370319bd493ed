import copy
import functools
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gemmexp_kernels import Format, GroupedLinear, Recipe, quantize

ROWS = Format("e4m3", (1, 128))
FP8, BF16 = Recipe(ROWS, Format("e4m3", (128, 128)), ROWS), Recipe(*[Format("bf16")] * 3)
TENSOR, NIBBLES = Format("e4m3", "tensor"), Format("e2m1", (1, 16), "e4m3")
DELAYED = Recipe(TENSOR, TENSOR, Format("e5m2", "tensor"), amax_history=4)
NVFP4 = Recipe(NIBBLES, Format("e2m1", (16, 16), "e4m3"), NIBBLES)
RECIPES = {"fp8": FP8, "bf16": BF16, "delayed": DELAYED, "mx": Recipe(*[Format("e4m3", (1, 32), "e8m0")] * 3)}
RECIPES |= {"nvfp4": NVFP4}
SPLITS, K, N = [130, 0, 27, 270], 144, 80


def make(target, recipe=FP8, **options):
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, **options}
    layer = GroupedLinear(len(SPLITS), K, N, recipe=recipe, backend=target.backend, device=target.device, **options)
    return layer, target.draw("x", sum(SPLITS), K).requires_grad_(), target.draw("dy", sum(SPLITS), N)


@torch.no_grad()
def exact(layer, x, dy):
    def times(a, a_format, b, b_format):
        a, b = (F.pad(t, (0, t.shape[1] % 2)) for t in (a, b))
        a, b = (quantize(t, f, backend="reference").dequantize() for t, f in ((a, a_format), (b, b_format)))
        return a @ b.T

    r, parts = layer.recipe, list(zip(x.split(SPLITS), dy.split(SPLITS), layer.weight, layer.bias, strict=True))
    return (
        torch.cat([times(x, r.x, w, r.w) + b for x, _, w, b in parts]),
        torch.cat([times(dy, r.dy, w.T, r.w) for _, dy, w, _ in parts]),
        torch.stack([times(dy.T, r.dy, x.T, r.x) for x, dy, _, _ in parts]),
        torch.stack([dy.float().sum(0) for _, dy, _, _ in parts]),
    )


@pytest.mark.parametrize("name", RECIPES)
def test_output_and_all_gradients(target, assert_near, name):
    layer, x, dy = make(target, RECIPES[name])
    if name == "delayed":
        torch.autograd.grad(layer(x, SPLITS), x, dy)
    y = layer(x, SPLITS)
    y.backward(dy)
    for actual, expected in zip((y, x.grad, layer.weight.grad, layer.bias.grad), exact(layer, x, dy), strict=True):
        assert actual.dtype == torch.bfloat16
        assert_near(actual, expected)


def test_stochastic_gradients_differ_and_average_out(target):
    layer, x, dy = make(target, replace(NVFP4, hadamard=True, stochastic_rounding=True))
    x, dy, splits = x[:40].detach().requires_grad_(), dy[:40], [40, 0, 0, 0]
    unrounded = dy.float() @ quantize(layer.weight[0].T, NVFP4.w).dequantize().T
    draws = torch.stack([torch.autograd.grad(layer(x, splits), x, dy)[0].float() for _ in range(6)])
    assert (draws.mean(0) - unrounded).norm() < 0.6 * (draws[0] - unrounded).norm()


def test_delayed_scales_are_saved_and_loaded(target):
    (layer, x, dy), (fresh, _, _) = make(target, DELAYED), make(target, DELAYED)
    layer(x, SPLITS).backward(dy)
    assert not torch.equal(fresh.eval()(x, SPLITS), layer.eval()(x, SPLITS))
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x, SPLITS), layer(x, SPLITS))
    assert fresh.scaling["dy"].position.tolist() == [1, 0, 1, 1]


def test_fused_gradient_restarts_on_the_first_microbatch(target, assert_near):
    layer, x, dy = make(target, fuse_wgrad_accumulation=True)
    for is_first, count in [(False, 1), (None, 2), (True, 1), (False, 2)]:
        layer(x, SPLITS, is_first).backward(dy)
        assert_near(layer.weight.main_grad, count * exact(layer, x, dy)[2], 1e-3)
    assert layer.weight.grad is None and layer.weight.main_grad.dtype == torch.float32


@torch.no_grad()
def test_weights_are_kept_until_the_next_first_microbatch(target):
    layer, x, _ = make(target, bias=False)
    y = layer(x, SPLITS, True)
    layer.weight.neg_()
    assert torch.equal(layer(x, SPLITS, False), y)
    assert torch.equal(layer(x, SPLITS, True), -y)
    layer.load_state_dict({"weight": -layer.weight})
    assert torch.equal(layer(x, SPLITS, False), y)


def test_training_after_weights_were_kept_for_inference(target, assert_near):
    layer, x, dy = make(target)
    with torch.no_grad():
        layer(x, SPLITS, True)
    layer(x, SPLITS, False).backward(dy)
    assert_near(x.grad, exact(layer, x, dy)[1])


def test_frozen_weights_and_leading_dimensions(target, assert_near):
    layer, x, dy = make(target)
    layer.weight.requires_grad_(False)
    y = layer(x.view(7, -1, K), torch.tensor(SPLITS))
    assert y.shape == (7, sum(SPLITS) // 7, N)
    y.sum().backward()
    assert_near(x.grad, exact(layer, x, torch.ones_like(dy))[1])
    assert layer.weight.grad is None and layer.bias.grad[:, 0].tolist() == SPLITS


def test_autocast_with_fp32_parameters(target, assert_near):
    layer, x, dy = make(target, dtype=torch.float32)
    with torch.autocast(target.device.type, torch.bfloat16):
        y = layer(x.float(), SPLITS)
    y.backward(dy)
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_near(layer.weight.grad, exact(layer, x, dy)[2], 1e-3)


@pytest.mark.parametrize("name", RECIPES)
def test_a_rank_with_no_tokens(target, name):
    layer, x, _ = make(target, RECIPES[name])
    layer(x[:0], [0] * 4).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


def test_fp8_keeps_about_half_the_activation_bytes():
    def kept(recipe):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
            GroupedLinear(4, 256, 16, recipe=recipe)(torch.ones(8192, 256, dtype=torch.bfloat16), [2048] * 4)
        return sum(sizes)

    assert 0.5 < kept(FP8) / kept(BF16) <= 0.55


def test_one_backward_through_two_microbatches(target, assert_near):
    layer, x, dy = make(target, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.full_like(layer.weight, torch.nan, dtype=torch.float32)
    torch.autograd.backward([layer(x, SPLITS, True), layer(x, SPLITS, False)], [dy, dy])
    assert_near(layer.weight.main_grad, 2 * exact(layer, x, dy)[2], 1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_loses_no_microbatch(reentrant):
    layer, x = GroupedLinear(1, 16, 16, fuse_wgrad_accumulation=True), torch.ones(4, 16, requires_grad=True)
    layer.weight.main_grad = torch.full_like(layer.weight, torch.nan)
    sum(checkpoint(layer, x, [4], is_first, use_reentrant=reentrant).sum() for is_first in (True, False)).backward()
    assert (layer.weight.main_grad == 8).all()
    with torch.no_grad():
        layer(x, [4], True)
    layer(x, [4], False).sum().backward()
    assert (layer.weight.main_grad == 12).all()


@pytest.mark.parametrize("is_first", [None, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_in_a_delayed_recipe(device, reentrant, is_first):
    plain, results = GroupedLinear(2, 16, 16, recipe=DELAYED, device=device), []
    for layer, wrap in ((plain, False), (copy.deepcopy(plain), True)):
        call = functools.partial(checkpoint, layer, use_reentrant=reentrant) if wrap else layer
        for size in (1.0, 4.0):
            x = torch.full((4, 16), size, device=device, requires_grad=True)
            call(x, [1, 3], is_first).sum().backward()
        results.append([x.grad, layer.weight.grad, *layer.state_dict().values()])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@pytest.mark.parametrize("is_first", [(None, None, None), (True, False, False)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_has_its_own_microbatchs_scale(device, reentrant, is_first):
    """Three microbatches are in flight, and each calls the layer twice."""

    def gradients(wrap):
        torch.manual_seed(0)
        layer, found = GroupedLinear(2, 16, 16, recipe=DELAYED, device=device), []

        def block(x, first):
            return layer(3 * layer(x, [3, 5], first).tanh(), [3, 5], first and False).tanh()

        call = functools.partial(checkpoint, block, use_reentrant=reentrant) if wrap else block
        for step in range(2):
            batches = [(torch.randn(8, 16, device=device) * 3 ** (step + i)).requires_grad_() for i in range(3)]
            outputs = [call(x, first) for x, first in zip(batches, is_first, strict=True)]
            for index in (0, 2, 1):
                outputs[index].sum().backward()
            found += [x.grad for x in batches]
        return [*found, *layer.state_dict().values()], layer.weight.grad

    (plain, plain_dw), (recomputed, recomputed_dw) = gradients(False), gradients(True)
    assert all(torch.equal(*pair) for pair in zip(plain, recomputed, strict=True))
    torch.testing.assert_close(recomputed_dw, plain_dw)


def test_a_layer_can_be_pickled_or_assigned_its_state():
    layer, x = GroupedLinear(1, 16, 16, recipe=DELAYED), torch.ones(4, 16)
    layer(x, [4], True)
    empty = GroupedLinear(1, 16, 16, recipe=DELAYED, device="meta")
    empty.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    unpickled = pickle.loads(pickle.dumps(layer))
    expected = layer(x, [4])
    assert torch.equal(unpickled(x, [4]), expected) and torch.equal(empty(x, [4]), expected)


def test_weights_changed_before_backward_are_an_error():
    layer = GroupedLinear(1, 16, 16, dtype=torch.bfloat16)
    y = layer(torch.ones(4, 16, dtype=torch.bfloat16, requires_grad=True), [4])
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_bad_input_names_its_cause():
    for call, message in [
        (lambda: GroupedLinear(2, 32, 16)(torch.ones(4, 16), [2, 2]), r"\[\.\.\., 32\]"),
        (lambda: GroupedLinear(1, 16, 7, recipe=NVFP4), "out_features must be even"),
        (lambda: GroupedLinear(1, 16, 16, dtype=torch.float64)(torch.ones(4, 16), [4]), "the weights must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "on_device"), [("fp8", False), *((name, True) for name in RECIPES)])
def test_a_step_in_a_cuda_graph_never_waits_and_follows_its_inputs(assert_near, name, on_device):
    options = {"fuse_wgrad_accumulation": True, "device": "cuda", "dtype": torch.bfloat16}
    layer = GroupedLinear(4, K, N, recipe=RECIPES[name], **options)
    x, dy = (torch.randn(sum(SPLITS), width, device="cuda").bfloat16() for width in (K, N))
    splits = torch.tensor(SPLITS[::-1], device="cuda") if on_device else SPLITS

    def step():
        leaf = x.detach().requires_grad_()
        y = layer(leaf, splits, True)
        dx, db = torch.autograd.grad(y, (leaf, layer.bias), dy)
        return y.detach(), dx, layer.weight.main_grad, db

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    x.neg_()
    if on_device:
        splits.copy_(torch.tensor(SPLITS))
    for _ in range(1 + RECIPES[name].amax_history):
        graph.replay()
    for actual, expected in zip(results, exact(layer, x, dy), strict=True):
        assert_near(actual, expected)

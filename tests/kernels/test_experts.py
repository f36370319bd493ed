"""`Experts` against transformers' own modules, and against the same layer made of `GroupedLinear`."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gemmexp_kernels import Experts, GroupedLinear, Recipe
from gemmexp_kernels.formats import RECIPES
from gemmexp_kernels.matmul import plan

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 4, 2, 144, 128, 90
TRAINED = [name for name, recipe in RECIPES.items() if recipe.dy]


def inputs(device, tokens=TOKENS, hidden=HIDDEN, dtype=torch.bfloat16, seed=0):
    """x, ids, weights and dy. Expert 0 has most of the tokens and expert 2 has none."""
    generator = torch.Generator().manual_seed(seed)
    x, dy = torch.randn(2, tokens, hidden, generator=generator).to(device, dtype)
    ids = torch.tensor([0] * 9 + [1, 3, 3])[torch.randint(12, (tokens, TOP_K), generator=generator)]
    weights = torch.rand(tokens, TOP_K, generator=generator).to(device, dtype)
    return x.clone().requires_grad_(), ids.to(device), weights.requires_grad_(), dy


def make(device, recipe="fp8_block", width=WIDTH, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    return Experts(EXPERTS, HIDDEN, width, recipe=recipe, device=device, dtype=dtype, **options)


def step(layer, x, ids, weights, dy, call=None):
    """y, and the gradients of x, the router's weights and each parameter."""
    y = (layer if call is None else call)(x, ids, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *layer.parameters()), dy)


def assert_equal(first, second):
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [True] * len(first)


def theirs(activation):
    """One of transformers' experts modules, with weights large enough to reach a clamp."""
    models = pytest.importorskip("transformers").models
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 2, "experts_implementation": "eager"}
    if activation == "swiglu_clamped":
        config = models.gpt_oss.GptOssConfig(num_local_experts=EXPERTS, intermediate_size=WIDTH, **sizes)
        module = models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    elif activation == "relu2":
        config = models.nemotron_h.NemotronHConfig(n_routed_experts=EXPERTS, moe_intermediate_size=WIDTH, **sizes)
        module = models.nemotron_h.modeling_nemotron_h.NemotronHExperts(config)
    else:
        sizes |= {"hidden_act": "silu" if activation == "swiglu" else "gelu_pytorch_tanh"}
        config = models.qwen3_moe.Qwen3MoeConfig(num_experts=EXPERTS, moe_intermediate_size=WIDTH, **sizes)
        module = models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter).mul(0.3).half().float()
    return module


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu_clamped", "relu2"])
def test_y_and_every_gradient_match_transformers(device, assert_near, activation):
    """In fp16 with fp32 between the GEMMs, where a wrong constant or a missed clamp is far outside the rounding."""
    module, has_bias = theirs(activation).to(device), activation == "swiglu_clamped"
    layer, expected = (make(device, "fp16", activation=activation, bias=has_bias, dtype=torch.float32) for _ in "ab")
    layer.load_state_dict(module.state_dict())
    x, *rest = inputs(device, dtype=torch.float32)
    call = x.detach().half().float().requires_grad_(), *rest
    y, dx, dweights, *own = step(module, *call)
    expected.load_state_dict(dict(zip(module.state_dict(), own, strict=True)))
    for actual, exact in zip(step(layer, *call), (y, dx, dweights, *expected.parameters()), strict=True):
        assert_near(actual, exact.detach(), 1e-3)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu_clamped", "relu2"])
def test_transformers_modules_run_on_our_kernels(device, assert_near, activation):
    module = theirs(activation).to(device)
    x, *rest = inputs(device, dtype=torch.float32)
    call = x.detach().half().float().requires_grad_(), *rest
    expected = step(module, *call)
    module.config._experts_implementation = Experts.register("fp16")
    for actual, exact in zip(step(module, *call), expected, strict=True):
        assert_near(actual, exact, 1e-3)
        assert not torch.equal(actual, exact)


def test_an_activation_that_we_lack_is_refused():
    module = theirs("swiglu")
    module.act_fn, module.config._experts_implementation = torch.nn.GELU(), Experts.register()
    with pytest.raises(ValueError, match="Qwen3MoeExperts has none of these kernels' activations"):
        module(*inputs("cpu")[:3])


@pytest.mark.parametrize("name", RECIPES)
@torch.no_grad()
def test_each_recipe_rounds_as_two_grouped_linears_do(device, assert_near, name):
    options = {"recipe": name, "device": device, "dtype": torch.bfloat16}
    layer, (x, ids, weights, _) = make(device, name, bias=True), inputs(device)
    up, down = GroupedLinear(EXPERTS, HIDDEN, 2 * WIDTH, **options), GroupedLinear(EXPERTS, WIDTH, HIDDEN, **options)
    up.weight, up.bias = layer.gate_up_proj, layer.gate_up_proj_bias
    down.weight, down.bias = layer.down_proj, layer.down_proj_bias
    order, splits = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=EXPERTS)
    for _ in range(2):
        gate, linear = up(x[order // TOP_K], splits).float().chunk(2, 1)
        outputs = down((F.silu(gate) * linear).bfloat16(), splits)[order.argsort()].view(TOKENS, TOP_K, -1)
        assert_near(layer(x, ids, weights), (outputs.float() * weights[..., None]).sum(1))


@pytest.mark.parametrize("name", TRAINED)
def test_each_recipes_gradients_are_near_the_exact_ones(device, name):
    torch.manual_seed(0)
    layer, exact = (Experts(EXPERTS, HIDDEN, WIDTH, recipe=each, bias=True, device=device) for each in (name, "fp16"))
    exact.load_state_dict(layer.state_dict(), strict=False)
    call, limit = inputs(device), {"nvfp4": 0.35, "fp8_tensor_e5m2": 0.18, "fp8_delayed": 0.13}.get(name, 0.09)
    step(layer, *call)
    for actual, expected in zip(step(layer, *call), step(exact, *call), strict=True):
        assert (actual.float() - expected).norm() <= (0.01 if "16" in name else limit) * expected.float().norm()


@pytest.mark.parametrize(
    ("name", "activation", "width"),
    [
        ("fp8_block", "swiglu", 128),
        ("fp8_sub_channel", "geglu", 80),
        ("bf16", "swiglu_clamped", 80),
        ("fp8_delayed", "relu2", 176),
    ],
)
def test_the_kernels_match_their_twins_and_drop_other_ids(target, assert_near, name, activation, width):
    # Hopper's FP8 accumulators move a few codes by a step, and one step of e5m2 is a quarter of the value.
    # Squared ReLU puts most of a short row into one code, so its rows are long.
    recipe = dataclasses.replace(Recipe.named(name), dy=Recipe.named(name).x)
    target.require(recipe.x)
    layer = make(target.device, recipe, width, activation=activation, bias=True, backend=target.backend)
    twin = make("cpu", recipe, width, activation=activation, bias=True)
    twin.load_state_dict(layer.state_dict())
    x, ids, weights, dy = inputs(target.device, 300 if target.device.type == "cuda" else 12)
    ids[:5], ids[5, 0], ids[6, 1], ids[7, 0] = -1, EXPERTS, 2**32 + 1, -(2**40)
    dropped = (ids < 0) | (ids >= EXPERTS)
    weights.data[dropped] = torch.nan
    if x.is_cuda:
        # What the allocator hands out next, as the rows that no kernel writes, is NaN in every type.
        poison = [torch.full((2**power,), 255, dtype=torch.uint8, device=x.device) for power in range(9, 21)]
        del poison
    found = step(layer, x, ids, weights, dy)
    expected = step(twin, x.cpu(), ids.masked_fill(dropped, -1).cpu(), weights.cpu(), dy.cpu())
    for actual, exact in zip(found, expected, strict=True):
        # A last bit of difference before a quantizer moves a few codes by a step.
        assert_near(actual.cpu(), exact, 1e-2 if x.is_cuda and name != "bf16" else 4e-3)
    y, dx, dweights, *gradients = found
    assert not y[:5].any() and not dx[:5].any() and not dweights[dropped].any()
    assert not any(gradient[2].any() for gradient in gradients)


def test_a_dropped_choice_is_one_of_no_weight():
    layer, (x, ids, weights, dy) = make("cpu", "bf16", dtype=torch.float32, bias=True), inputs("cpu")
    dropped = torch.arange(ids.numel()).view_as(ids) % 3 == 0
    found = step(layer, x, ids.masked_fill(dropped, -1), weights, dy)
    expected = step(layer, x, ids, weights, dy, lambda x, ids, weights: layer(x, ids, weights * ~dropped))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "fp8_delayed", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_rank_with_no_tokens_or_none_for_its_experts(device, name, tokens):
    layer, (x, ids, weights, dy) = make(device, name, 32, bias=True), inputs(device, tokens)
    found = step(layer, x, torch.full_like(ids, -1), weights, dy)
    assert found[0].shape == (tokens, HIDDEN) and not any(each.any() for each in found)


@pytest.mark.parametrize("frozen", [(0,), (1, 2), (0, 2, 3), (3,)])
def test_freezing_some_inputs_changes_no_other_gradient(device, frozen):
    layer, (x, ids, weights, dy) = make(device), inputs(device, 9)
    everything, leaves = step(layer, x, ids, weights, dy)[1:], [x, weights, *layer.parameters()]
    for index in frozen:
        leaves[index].requires_grad_(False)
    layer(x, ids, weights).backward(dy)
    for index, (leaf, expected) in enumerate(zip(leaves, everything, strict=True)):
        assert leaf.grad is None if index in frozen else torch.equal(leaf.grad, expected)


def test_microbatches_share_quantized_weights_and_one_gradient(device, assert_near):
    layer = Experts(EXPERTS, HIDDEN, WIDTH, recipe="fp8_block", device=device)
    x, ids, weights, dy = inputs(device)
    y, _, _, *once = step(layer, x, ids, weights, dy)
    layer.fuse_wgrad_accumulation = True
    for is_first, count in [(True, 1), (False, 2), (True, 1)]:
        layer(x, ids, weights, is_first).backward(dy)
        for parameter, gradient in zip(layer.parameters(), once, strict=True):
            assert parameter.grad is None
            assert_near(parameter.main_grad, count * gradient, 1e-5)
    layer.down_proj.data.neg_()
    assert torch.equal(layer(x, ids, weights, False), y) and torch.equal(layer(x, ids, weights, True), -y)


def test_backward_keeps_x_the_pre_activation_and_the_routing():
    layer, (x, ids, weights, _), sizes = Experts(EXPERTS, HIDDEN, WIDTH, recipe="fp8_block"), inputs("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        layer(x, ids, weights)
    assert sum(sizes) == x.nbytes + weights.nbytes + ids.numel() * (2 * WIDTH * 2 + 3 * 4) + EXPERTS * 4


@pytest.mark.parametrize("name", ["fp8_block", "fp8_delayed"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, name, reentrant):
    plain, results = Experts(EXPERTS, HIDDEN, 32, recipe=name, device=device), []
    for layer, wrap in ((plain, False), (copy.deepcopy(plain), True)):
        call = functools.partial(checkpoint, layer, use_reentrant=reentrant) if wrap else layer
        batches = [inputs(device, 20, seed=seed) for seed in range(3)]
        for y, batch in zip([call(*batch[:3]) for batch in batches], batches, strict=True):
            y.backward(batch[3])
        leaves = [*layer.parameters(), *(leaf for x, _, weights, _ in batches for leaf in (x, weights))]
        results.append([*(leaf.grad for leaf in leaves), *layer.state_dict().values()])
    assert_equal(*results)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "fp8_delayed"])
def test_one_compiled_graph_gives_the_same_bits(device, name):
    torch.compiler.reset()
    layer = make(device, name, activation="swiglu_clamped", bias=name == "bf16")
    other = copy.deepcopy(layer)
    compiled = torch.compile(other, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for tokens in (20, 33) if name == "fp8_block" else (20, 20):
        x, ids, weights, dy = inputs(device, tokens)
        ids[3] = -1
        assert_equal(step(other, x, ids, weights, dy, compiled), step(layer, x, ids, weights, dy))


def test_autocast_and_leading_dimensions(device):
    layer = Experts(EXPERTS, HIDDEN, WIDTH, bias=True, device=device)
    x, ids, weights, _ = inputs(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x.view(9, 10, -1), ids.view(9, 10, -1).int(), weights.view(9, 10, -1))
    y.sum().backward()
    assert (y.shape, y.dtype, x.grad.dtype) == ((9, 10, HIDDEN), torch.bfloat16, torch.float32)
    assert torch.equal(y.flatten(0, 1), layer(x.bfloat16(), ids, weights))


def test_bad_input_names_its_cause():
    layer, (x, ids, weights, _) = Experts(EXPERTS, HIDDEN, 16), inputs("cpu")
    for call, message in [
        (lambda: layer(x[:, :8], ids, weights), r"x must be .* \[\.\.\., 144\]"),
        (lambda: layer(x, weights, ids), "top_k_index must be int32 or int64"),
        (lambda: layer(x, ids[1:], weights[1:]), r"top_k_index must be .* \[90, top_k\]"),
        (lambda: layer(x, ids, weights[:, :1]), r"top_k_weights must be .* \[90, 2\]"),
        (lambda: Experts(0, 16, 16), "sizes must be positive"),
        (lambda: Experts(2, 16, 16, activation="silu"), "activation must be one of swiglu, geglu"),
        (lambda: Experts(2, 16, 7, recipe="s8s4"), "intermediate must be even"),
        (lambda: Experts(EXPERTS, HIDDEN, 16, recipe="s8s8")(x, ids, weights), "has no backward pass"),
        (lambda: Experts.register("fp8_delayed"), "a delayed recipe has state"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens"), [("bf16", 90), ("fp8_block", 90), ("fp8_block", 3000), ("bf16", 3000), ("fp8_tensor", 90)]
)
def test_a_step_in_a_cuda_graph_follows_its_routing_bit_for_bit(name, tokens):
    layer = make("cuda", name, bias=True)
    x, ids, weights, dy = inputs("cuda", tokens)

    def fresh_step():
        return step(layer, x.detach().requires_grad_(), ids, weights.detach().requires_grad_(), dy)

    fresh_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fresh_step()
    for high in (EXPERTS + 2, 0, 1):
        ids.random_(-1, high)
        graph.replay()
        assert_equal(results, fresh_step())


@pytest.mark.parametrize("size", [0, 2.0, None])
def test_the_expert_parallel_size_is_a_count(size):
    with pytest.raises(ValueError, match="expert_parallel_size is a number of ranks"):
        Experts(4, 32, 32, expert_parallel_size=size)


def test_the_expert_parallel_size_changes_no_result_even_if_every_choice_is_local(target, assert_near):
    options = {"backend": target.backend, "device": target.device, "dtype": torch.bfloat16}
    usual, hinted = (Experts(4, 128, 64, expert_parallel_size=size, **options) for size in (1, 8))
    hinted.load_state_dict(usual.state_dict())
    ids = torch.randint(4, (40, 2), generator=torch.Generator().manual_seed(0)).to(target.device)
    call = target.draw("x", 40, 128), ids, target.draw("weights", 40, 2)
    with plan.recording() as plans:
        assert_near(hinted(*call), usual(*call).detach())
    assert {each.problem.expected_m for each in plans} == {10, 0}

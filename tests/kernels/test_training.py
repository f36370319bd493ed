"""A small mixture of experts learns as well in each recipe as it does in bf16."""

import functools

import pytest
import torch
import torch.nn.functional as F

from gemmexp_kernels import Experts, GroupedLinear

EXPERTS, TOP_K, WIDTH, HIDDEN, CLASSES, TOKENS, STEPS = 4, 2, 64, 128, 16, 256, 80
# How far a recipe's loss may be from bf16's, as a share of it. Four bits cost more.
LIMITS = dict.fromkeys(["fp8_block", "fp8_sub_channel", "fp8_delayed", "fp8_tensor", "fp8_rowwise", "mxfp8"], 0.02)
LIMITS["nvfp4"] = 0.1


class Moe(torch.nn.Module):
    """Only the experts learn, and all that reaches the output goes through them."""

    def __init__(self, recipe):
        super().__init__()
        self.up = GroupedLinear(EXPERTS, WIDTH, HIDDEN, recipe=recipe, bias=False)
        self.down = GroupedLinear(EXPERTS, HIDDEN, CLASSES, recipe=recipe, bias=False)
        self.register_buffer("router", torch.randn(WIDTH, EXPERTS) / WIDTH**0.5)

    def forward(self, x):
        weights, chosen = (x @ self.router).softmax(1).topk(TOP_K)
        order, splits = chosen.flatten().argsort(stable=True), F.one_hot(chosen.flatten(), EXPERTS).sum(0)
        y = self.down(F.gelu(self.up(x.bfloat16()[order // TOP_K], splits)), splits)
        return (y[order.argsort()].view(len(x), TOP_K, -1) * weights[..., None]).sum(1)


@functools.cache
def loss_curve(name, device):
    """The mean loss of every 10 steps."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, teacher = Moe(name).to(device), torch.randn(WIDTH, CLASSES).to(device)
        optimizer, losses = torch.optim.Adam(model.parameters(), 5e-3), []
        for x in torch.randn(STEPS, TOKENS, WIDTH).to(device):
            loss = F.cross_entropy(model(x), (x @ teacher).argmax(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses).view(-1, 10).mean(1).cpu()


@pytest.mark.parametrize("name", LIMITS)
def test_the_loss_follows_bf16(device, name):
    wide, narrow = loss_curve("bf16", device), loss_curve(name, device)
    assert wide[-1] < wide[0] / 3
    assert 0 < (narrow / wide - 1).abs().max() < LIMITS[name], (narrow, wide)


@functools.cache
def qwen_losses(implementation, device):
    """A small Qwen3-MoE learns to count by sevens. Only its experts and routers learn."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, initializer_range=0.1))
        batches = (torch.randint(32, (40, 8, 1)) + 7 * torch.arange(9)).to(device) % 32
    model.to(device).set_experts_implementation(implementation)
    optimizer, losses = torch.optim.Adam(model.model.layers[0].mlp.parameters(), 1e-2), []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 10).mean(1).cpu()


@pytest.mark.parametrize("name", ["bf16", "fp8_block"])
def test_qwen3_moe_learns_as_it_does_with_its_own_experts(device, name):
    own, ours = qwen_losses("eager", device), qwen_losses(Experts.register(name, f"gemmexp_{name}"), device)
    assert own[-1] < own[0] / 3
    assert 0 < (ours / own - 1).abs().max() < 0.03, (ours, own)

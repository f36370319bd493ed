"""`convert` on small models from transformers."""

import copy
import dataclasses
import weakref

import pytest
import torch

from gemmexp_kernels import Experts, Linear, Recipe, convert

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 48, "num_experts_per_tok": 2}
MODELS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "qwen2_moe": DECODER | {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "gpt_oss": DECODER | {"num_local_experts": 2},
    "mamba": {"state_size": 4},
}
IDS = torch.arange(3, 83).view(2, 40) * 7 % 90 + 3


def build(kind, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def recipes(model):
    return {name: layer.recipe for name, layer in model.named_modules() if isinstance(layer, Linear | Experts)}


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.flatten(0, 1).float()


@pytest.mark.parametrize("kind", MODELS)
def test_it_trains_the_same_parameters_to_the_same_gradients(device, kind):
    model = build(kind, torch.float32).to(device).train()
    original, parameters = copy.deepcopy(model), dict(model.named_parameters())
    assert convert(model, "fp16") is model
    left = {name.rpartition(".")[2] for name, each in model.named_modules() if type(each) is torch.nn.Linear}
    assert left == ({"lm_head", "shared_expert_gate"} if kind == "qwen2_moe" else {"lm_head"})
    assert not any(type(each).__name__ == "Conv1D" or hasattr(each, "has_gate") for each in model.modules())
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert model.state_dict().keys() == original.state_dict().keys()
    for each in (model, original):
        (100 * each(IDS.to(device), labels=IDS.to(device)).loss).backward()
    for name, expected in original.named_parameters():
        assert (parameters[name].grad - expected.grad).norm() < 0.01 * expected.grad.norm(), name


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", "s8s8"),
        ("qwen2_moe", "w8a16"),
        ("gpt2", "fp8_block"),
        ("qwen2_moe", "fp8_delayed"),
        ("gpt_oss", "mxfp8"),
        ("mamba", "s8s8"),
    ],
)
def test_for_inference_it_frees_the_weights_generates_saves_and_loads(device, tmp_path, kind, recipe):
    model = build(kind).to(device)
    exact, before = logits(model), {name: weakref.ref(each) for name, each in model.named_parameters()}
    convert(model, recipe, inference=True)
    weights = [name for name in before if name.rpartition(".")[0] in recipes(model) and "bias" not in name]
    assert weights and all(before[name]() is None for name in weights)
    assert 0 < (logits(model) - exact).norm() < 0.2 * exact.norm()
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and recipes(loaded) == recipes(model)
    assert torch.equal(logits(loaded.to(device)), logits(model))
    prompt, options = IDS[:, :5].to(device), {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(loaded.generate(prompt, **options), model.generate(prompt, **options))


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_freezing_transposed_weights_changes_no_bit(kind):
    trained, frozen = convert(build(kind), "fp8_block"), convert(build(kind).requires_grad_(False), "fp8_block")
    assert sum(each.numel() for each in frozen.parameters()) < sum(each.numel() for each in trained.parameters()) / 2
    assert torch.equal(logits(trained), logits(frozen))


def test_a_tied_head_stays_tied_unless_it_is_frozen(tmp_path):
    model = convert(build("llama"), {"*": "fp8_block"})
    assert isinstance(model.lm_head, Linear) and model.lm_head.weight is model.model.embed_tokens.weight
    own = dataclasses.replace(Recipe.named("fp8_rowwise"), dy=None)
    model = convert(build("llama"), {"lm_head": own, "q_proj": "fp8_block"})
    model.tie_weights()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.recipe == own and loaded.lm_head.frozen["w"].codes.dtype == torch.float8_e4m3fn
    assert loaded.model.layers[0].self_attn.q_proj.weight.requires_grad and torch.equal(logits(loaded), logits(model))


def test_another_model_of_the_same_config_is_not_marked_as_converted():
    model = build("llama")
    config = model.config
    convert(model, "s8s8")
    assert hasattr(model.config, "quantization_config") and not hasattr(config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config


def test_the_first_pattern_that_fits_decides():
    rows = {"element": "int8", "block": "row"}
    plan = {"model.layers.0.*": None, "down_proj": {"name": "mine", "x": rows, "w": rows}, "*.mlp.*": "fp8_block"}
    with pytest.warns(UserWarning, match="matches 'qkv'"):
        model = convert(build("llama"), plan | {"qkv": "bf16"})
    expected = {"gate_proj": "fp8_block", "up_proj": "fp8_block", "down_proj": "s8s8"}
    assert recipes(model) == {f"model.layers.1.mlp.{name}": Recipe.named(each) for name, each in expected.items()}
    assert recipes(convert(build("llama"), {})) == {}


def test_a_plain_model_with_one_layer_under_two_names():
    shared = torch.nn.Linear(8, 8)
    model = convert(torch.nn.Sequential(shared, torch.nn.ReLU(), shared), "fp8_tensor")
    assert isinstance(model[0], Linear) and model[0] is model[2] and model[0].bias is shared.bias


def test_a_subclass_of_linear_is_left_alone_with_a_warning():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.warns(UserWarning, match="Doubling"):
        model = convert(torch.nn.Sequential(Doubling(8, 8), torch.nn.Linear(8, 8)), "bf16")
    assert list(recipes(model)) == ["1"]


def test_a_refusal_names_its_cause_and_changes_nothing():
    model = build("qwen2_moe")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Tanh()
    for recipe, message in [
        ("s8s8", r"cannot convert model\.layers\.1\.mlp\.experts: .* none of these kernels' activations"),
        ("fp8", "unknown recipe 'fp8'"),
        ({"q_proj": "s8s8", "k_proj": 8}, "k_proj: recipe must be"),
        ({"qproj": "s8s8"}, r"matches 'qproj'; .* model\.layers\.0\.self_attn\.q_proj"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(model, recipe)
        assert recipes(model) == {}
    with pytest.raises(ValueError, match="contains no linear layer"):
        convert(torch.nn.Linear(8, 8), "bf16")

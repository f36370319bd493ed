"""recipe=checkpoint, and reading quantized weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from gemmexp.models.stored_weights import StoredWeights
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError
from gemmexp_kernels import Format, quantize

LLAMA = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 12, "num_attention_heads": 2}
LLAMA |= {"intermediate_size": 384, "vocab_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _compressed(weights, inputs, **rest):
    def format(text):
        kind, bits, strategy, *group = text.split()
        return {"type": kind, "num_bits": int(bits), "strategy": strategy, "group_size": group and int(group[0])}

    group = {"targets": ["Linear"], "weights": format(weights), "input_activations": inputs and format(inputs)}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | rest


def _recipes(job):
    labels = ((each, label.shard) for each in plan(job) for label in each.labels)
    return {shard.layer: (each.case.recipe.name, shard.layer_count) for each, shard in labels}


def _warnings(job):
    return sorted({warning for each in plan(job) for label in each.labels for warning in label.warnings})


@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        (None, "bf16"),
        (FP8, "fp8_block"),
        (FP8 | {"scale_fmt": "ue8m0"}, "fp8_sub_channel"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_tensor"),
        ({"quant_method": "fbgemm_fp8"}, "fp8_rowwise"),
        (_compressed("float 8 channel", "float 8 token"), "fp8_rowwise"),
        (_compressed("int 8 channel", "int 8 token"), "s8s8"),
        (_compressed("float 4 tensor_group 16", "float 4 tensor_group 16"), "nvfp4_1d"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}, "w4a16_asym"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, "w4a16"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False}, "w8a16_asym_channel"),
        (_compressed("int 4 group 32", None), "w4a16_g32"),
        (_compressed("float 8 channel", None), "fp8a16"),
        (_compressed("float 4 group 32", None), "mxfp4a16"),
        (_compressed("int 4 group 128", "float 8 token"), "w4afp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8_tensor"),
    ],
)
def test_each_method_gives_its_recipe(either_reader, derive, config, recipe):
    recipes = _recipes(derive(LLAMA | {"quantization_config": config}, "recipe=checkpoint"))
    assert recipes == {"lm_head": ("bf16", 1)} | dict.fromkeys(("qkv", "o", "gate_up", "down"), (recipe, 12))


def test_a_stored_recipe_is_the_same_work_as_the_named_one(either_reader, derive):
    for config, recipe in [({"quantization_config": FP8}, "fp8_block"), ({"torch_dtype": "float16"}, "fp16")]:
        stored, named = (plan(derive(LLAMA | config, f"recipe={name}")) for name in ("checkpoint", recipe))
        assert [each.case_id for each in stored] == [each.case_id for each in named]


@pytest.mark.parametrize(
    "config",
    [
        FP8 | {"modules_to_not_convert": ["self_attn", "model.layers.1.mlp.down_proj", "gate", "lm_head"]},
        FP8 | {"ignored_layers": ["model.layers.*.self_attn", "layers.1.mlp.down_proj"]},
        FP8 | {"ignore": ["re:.*self_attn.*", r"re:.*\.1\.mlp\.down"]},
        {"quant_algo": "FP8_PB_WO", "exclude_modules": ["*self_attn*", "model.layers.1.mlp.down*"]},
    ],
)
def test_layers_left_in_16_bits(with_code, derive, config):
    job = derive(LLAMA | {"quantization_config": config}, "recipe=checkpoint")
    wanted = {"qkv": ("bf16", 12), "o": ("bf16", 12), "gate_up": ("fp8_block", 12), "lm_head": ("bf16", 1)}
    assert (_recipes(job), _warnings(job)) == (wanted | {"down": ("fp8_block", 11), "down_2": ("bf16", 1)}, [])
    marks = {label.shard.layer: label.marks for each in plan(job) for label in each.labels}
    assert marks["down_2"] == {"modules": ("model.layers.1.mlp.down_proj",), "layer_kind": "down"}
    other = derive(LLAMA | {"quantization_config": config}, "recipe=s8s8", "layers=[down]")
    assert plan(other)[0].labels[0].marks["checkpoint_recipes"] == {"fp8_block": 11, "bf16": 1}
    assert _warnings(other) == [
        "the checkpoint differs from recipe s8s8: it is stored in bf16 and fp8_block; recipe=checkpoint measures that"
    ]


def test_weight_only_layers_have_the_checkpoints_groups_and_16_bit_type(without_code, derive):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64}
    case = plan(derive(LLAMA | {"quantization_config": awq, "torch_dtype": "float16"}, "recipe=checkpoint"))[0].case
    assert (case.recipe.x, case.recipe.w) == (Format("fp16"), Format("int4", (1, 64), "fp16", zero_point=True))
    assert case.out_dtype == "fp16"


def test_modelopts_own_file_and_its_formats_by_layer(with_code, derive, tmp_path):
    layers = {f"model.layers.{block}.mlp.down_proj": {"quant_algo": "NVFP4"} for block in range(12)}
    layers["model.layers.0.mlp.down_proj"] = {"quant_algo": "FP8"}
    (tmp_path / "tiny").mkdir()
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "tiny/hf_quant_config.json").write_text(json.dumps(config))
    job = derive(LLAMA, "recipe=checkpoint", "layers=[o,down,down_2]")
    assert _recipes(job) == {"o": ("bf16", 12), "down": ("fp8_tensor", 1), "down_2": ("nvfp4_1d", 11)}
    assert "fixed scales" in _warnings(job)[0]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "in bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, r"in w3a16 \(GPTQ\)"),
        ({"quant_method": "gptq", "group_size": 256}, "in w4a16_g256"),
        ({"quant_method": "awq", "version": "gemv"}, r"in gemv \(AWQ\)"),
        (FP8 | {"weight_block_size": [64, 64]}, "in e4m3 in blocks of 64x64"),
        (_compressed("float 8 channel", "float 8 tensor"), "float8 channel weights with float8 tensor activations"),
        (FP8 | {"modules_to_not_convert": ["k_proj"]}, "qkv in bf16 and fp8_block"),
        (FP8 | {"ignore": ["re:("]}, "could not be read"),
        (FP8 | {"ignore": [3]}, "could not be read"),
        ("fp8", "could not be read"),
    ],
)
def test_other_formats_are_refused_by_name_and_can_still_be_planned_in_a_recipe(with_code, derive, config, name):
    with pytest.raises(InputError, match=name):
        derive(LLAMA | {"quantization_config": config}, "recipe=checkpoint")
    assert "the checkpoint differs" in _warnings(derive(LLAMA | {"quantization_config": config}))[0]


def test_what_is_not_known_of_the_stored_formats_is_said(with_code, request, derive, compose):
    config = LLAMA | {"quantization_config": FP8 | {"ignore": ["model.layers.1.attn.wo", "model.layers.2.mlp"]}}
    assert _warnings(derive(config, "recipe=checkpoint"))[0].endswith("such as 'model.layers.1.attn.wo'")
    with pytest.raises(InputError, match="cannot be changed"):
        derive(config, "recipe=checkpoint", "recipe.x.element=fp16")
    with pytest.raises(InputError, match="needs the layers of model=hf"):
        compose("recipe=checkpoint")
    request.getfixturevalue("without_code")
    with pytest.raises(InputError, match="differ by block"):
        derive(config, "recipe=checkpoint")


def test_a_rank_that_cuts_scale_blocks_is_warned_of(either_reader, derive):
    config = LLAMA | {"quantization_config": FP8}
    cuts = [warning.partition(" cuts")[0] for warning in _warnings(derive(config, "tp=[1,2]"))]
    assert cuts == ["at tp=2, K=192 of down", "at tp=2, N=192 for gate and for up of gate_up"]
    assert _warnings(derive(LLAMA, "tp=2")) == []


def test_real_checkpoints(with_code, compose, test_data):
    def job(name, *overrides):
        return compose("model=hf", f"model.path={test_data}/hf_configs/current/{name}.json", *overrides)

    glm = job("glm-5.2-nvfp4", "recipe=checkpoint")
    quantized = {layer: each for layer, each in _recipes(glm).items() if each[0] != "bf16"}
    assert quantized == dict.fromkeys(("experts_gate_up", "experts_down"), ("nvfp4_1d", 75))
    assert glm.settings.model.unmatched_exclusions == ()
    for name, recipe in {"kimi-k2.5": "w4a16_g32", "../gpt-oss-120b": "mxfp4a16"}.items():
        recipes = _recipes(job(name, "recipe=checkpoint"))
        quantized = {layer: each for layer, (each, _) in recipes.items() if each != "bf16"}
        assert quantized == dict.fromkeys(("experts_gate_up", "experts_down"), recipe)
    assert any("K=192 of experts_down cuts" in warning for warning in _warnings(job("qwen3-235b-fp8", "tp=8")))
    assert _warnings(job("qwen3-235b-fp8", "tp=8", "ep=8", "recipe=checkpoint")) == []


@pytest.mark.parametrize(
    ("format", "tensors"),
    [
        (Format("e4m3", (128, 128)), lambda q: {"weight": q.codes, "weight_scale_inv": q.scales}),
        (Format("e4m3", "tensor"), lambda q: {"weight": q.codes, "weight_scale": q.scales[0, 0]}),
        (Format("e4m3", (1, 32), "e8m0"), lambda q: {"weight": q.codes, "weight_scale": q.scales}),
        (Format("int8", "row"), lambda q: {"weight": q.codes, "weight_scale": q.scales[:, 0]}),
        (
            Format("e2m1", (1, 16), "e4m3"),
            lambda q: {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": q.tensor_scale},
        ),
        (
            Format("e2m1", (1, 16), "e4m3"),
            lambda q: {"weight_packed": q.codes, "weight_scale": q.scales, "weight_global_scale": 1 / q.tensor_scale},
        ),
    ],
)
def test_stored_weights_are_read_with_scales_from_other_shards(tmp_path, format, tensors):
    stored = quantize(torch.randn(200, 320, generator=torch.Generator().manual_seed(0)), format)
    for name, tensor in tensors(stored).items():
        save_file({f"up.{name}": tensor.contiguous()}, tmp_path / name)
    torch.testing.assert_close(StoredWeights(tmp_path.iterdir()).read("up.weight"), stored.dequantize())
    with pytest.raises(InputError, match="no scales"):
        StoredWeights([tmp_path / next(iter(tensors(stored)))]).read("up.weight")


def _words(codes, order=range(8)):
    """Packs each row's codes, taken in this order, from the lowest bits up."""
    runs = codes.unflatten(1, (-1, 8))[..., list(order)]
    return (runs << torch.arange(0, 32, 4)).sum(-1).to(torch.int32).contiguous()


@pytest.mark.parametrize("method", ["awq", "gptq", "gptq_v2", "compressed-tensors"])
def test_packed_integers(tmp_path, method):
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (torch.randint(1, 16, (16, size), generator=generator) for size in (64, 2))
    scales, groups = torch.rand(16, 2, generator=generator).half(), torch.arange(64) // 32
    if method == "awq":
        packed = {"qweight": codes.T, "qzeros": zeros.T}
        tensors = {name: _words(each, order=[0, 2, 4, 6, 1, 3, 5, 7]) for name, each in packed.items()}
        tensors["scales"] = scales.T
    elif method == "compressed-tensors":
        tensors = {"weight_packed": _words(codes), "weight_zero_point": _words(zeros.T).T}
        tensors |= {"weight_scale": scales, "weight_shape": torch.tensor([16, 64])}
    else:
        groups = groups[torch.randperm(64, generator=generator)]
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - int(method == "gptq"))}
        tensors |= {"scales": scales.T, "g_idx": groups.int()}
    save_file({f"up.{name}": each.contiguous() for name, each in tensors.items()}, tmp_path / "a")
    stored = StoredWeights([tmp_path / "a"], {"quant_method": method.removesuffix("_v2"), "checkpoint_format": method})
    assert "up.weight" in stored.names()
    assert torch.equal(stored.read("up.weight"), (codes - zeros[:, groups]) * scales.float()[:, groups])


def test_gpt_oss_experts_are_read_as_transformers_reads_them(tmp_path):
    mxfp4, generator = pytest.importorskip("transformers.integrations.mxfp4"), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 130, (2, 6, 3), dtype=torch.uint8, generator=generator)
    save_file({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, tmp_path / "a")
    wanted = mxfp4.convert_moe_packed_tensors(blocks, scales).float()
    assert torch.equal(StoredWeights([tmp_path / "a"]).read("experts.down_proj"), wanted)

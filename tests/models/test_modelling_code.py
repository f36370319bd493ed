"""model=hf where transformers knows the model."""

import contextlib
import json
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest
import torch

from gemmexp.models.code_layers import catalog_from_code
from gemmexp.models.field_layers import catalog_from_fields
from gemmexp.models.hf_config import text_values
from gemmexp.models.hf_fields import Fields
from gemmexp.models.module_patterns import module_patterns
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError

transformers = pytest.importorskip("transformers")

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

from gemmexp.models import meta_model  # noqa: E402

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"intermediate_size": 96, "vocab_size": 128}
# What these classes need beyond their defaults.
_REQUIRED = {
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "d_model": 64, "n_heads": 4, "n_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "musicgen": {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
}
_REQUIRED["musicgen_melody"] = _REQUIRED["musicgen"]


def _sizes(job):
    return {label.shard.layer: (label.shard.n, label.shard.k) for each in plan(job) for label in each.labels}


def _warnings(job):
    return "\n".join({warning for each in plan(job) for label in each.labels for warning in label.warnings})


def _elements(catalog, name):
    layer = catalog.layers[name]
    return layer.n * layer.k * layer.count * (layer.experts or catalog.experts if layer.routed else 1)


def _shallow(values, depth=6):
    """Its first blocks, which are built in a fraction of the time."""
    values = {name: _shallow(each) if isinstance(each, dict) else each for name, each in values.items()}
    blocks = values.get("num_hidden_layers") or 0
    by_block = {name: each for name, each in values.items() if isinstance(each, list) and len(each) == blocks}
    # Every kind of block must be among them.
    depth = max([depth, *(each.index(kind) + 1 for name, each in by_block.items() if "type" in name for kind in each)])
    if blocks <= depth:
        return values
    return values | {"num_hidden_layers": depth} | {name: each[:depth] for name, each in by_block.items()}


def _default_model(family):
    """Skips a class that transformers itself cannot build from its defaults."""
    config_class = transformers.CONFIG_MAPPING[family]
    try:
        values = json.loads(config_class(**json.loads(json.dumps(_REQUIRED.get(family, {})))).to_json_string(False))
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"it has no default config: {error}")
    with contextlib.suppress(Exception):
        whole = meta_model.config_of(shallow := _shallow(values))
        return shallow, whole, meta_model.built(whole)
    try:
        whole = meta_model.config_of(values)
        return values, whole, meta_model.built(whole)
    except Exception as error:  # noqa: BLE001
        with torch.device("meta"), pytest.raises(Exception):  # noqa: B017
            transformers.AutoModelForCausalLM.from_config(config_class.from_dict(values))
        pytest.skip(f"its default config is incomplete: {error}")


@pytest.mark.parametrize("family", CAUSAL)
def test_every_causal_model_is_read_whole_and_the_fields_never_silently_disagree(family, tmp_path):
    values, whole, model = _default_model(family)
    fields = Fields(tmp_path, text_values(values))
    catalog = catalog_from_code(meta_model.describe(model, whole, values), fields, family)
    modules = dict(model.named_modules(remove_duplicate=False))
    head = model.get_output_embeddings()
    text = {path: each for path, each in modules.items() if not meta_model.OTHER_TOWERS.search(path)}
    text = {path: each for path, each in text.items() if each is not head}
    linear = sum(each.weight.numel() for each in text.values() if isinstance(each, torch.nn.Linear | Conv1D))
    matrices = sum(
        parameter.numel()
        for each in text.values()
        if not isinstance(each, torch.nn.Embedding | torch.nn.modules.conv._ConvNd)
        for name, parameter in each.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in name and name != "A_log"
    )
    counted = sum(_elements(catalog, name) for name in catalog.layers if name != "lm_head")
    assert linear <= counted <= matrices
    assert counted > 0.995 * matrices or any("left out" in warning for warning in catalog.warnings)
    assert "lm_head" in catalog.layers or not isinstance(head, torch.nn.Linear)
    assert bool(catalog.top_k) == bool(catalog.experts)
    try:
        other = catalog_from_fields(fields, family)
    except InputError:
        return
    assert other.warnings or other.model_dump() == catalog.model_dump()


def test_current_models_have_their_known_parameter_counts(with_code, compose, test_data):
    folder = test_data / "hf_configs/current"
    for name, known in json.loads((folder / "expected.json").read_text()).items():
        catalog = compose("model=hf", f"model.path={folder}/{name}.json", "tp=2").settings.model
        # The known counts are of the blocks alone.
        blocks = [name for name, layer in catalog.layers.items() if ".layers." in layer.places[0][0].name]
        counts = {"dense": 0, "routed": 0}
        for layer in blocks:
            counts["routed" if layer in catalog.routed else "dense"] += _elements(catalog, layer)
        assert counts == {kind: known[kind] for kind in counts}, name
        assert catalog.warnings == (), name


@pytest.mark.parametrize("name", ["glm-5.2", "glm-5.2-nvfp4", "minimax-m2.7", "kimi-k2.5", "qwen3-235b-fp8"])
def test_both_readers_give_the_same_cases(with_code, request, compose, test_data, name):
    overrides = ("model=hf", f"model.path={test_data}/hf_configs/current/{name}.json", "tp=[1,8]")
    first = compose(*overrides)
    request.getfixturevalue("without_code")
    second = compose(*overrides)
    assert first.settings.model.layers["o"].places and not second.settings.model.layers["o"].places
    assert [each.columns(label) for each in plan(first) for label in each.labels] == [
        each.columns(label) for each in plan(second) for label in each.labels
    ]
    assert second.settings.model.warnings == ()
    if name.startswith("glm"):
        assert second.settings.model.layers["indexer_q_b"].count == 21


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        # Queries come with a gate: 2 heads of 512, and a copy of one key and one value of 256.
        ("qwen3-next-80b", {"qkv": (1536, 2048), "linear_attn_qkvz": (1536, 2048), "linear_attn_ba": (8, 2048)}),
        ("nemotron-3-nano", {"mamba_in": (1288, 2688), "mamba_out": (2688, 512), "experts_up": (232, 2688)}),
        # Global blocks have 2 heads of 512 and one key, which serves as the value too.
        ("gemma-4-26b-a4b", {"qkv": (1024, 2816), "qkv_2": (1536, 2816), "o_2": (2816, 1024)}),
    ],
)
def test_one_of_eight_ranks(with_code, compose, test_data, name, wanted):
    sizes = _sizes(compose("model=hf", f"model.path={test_data}/hf_configs/current/{name}.json", "tp=8"))
    assert {layer: sizes[layer] for layer in wanted} == wanted


def test_an_mlp_with_no_gate_and_transposed_weights(with_code, derive):
    job = derive({"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 3, "vocab_size": 100}, "tp=2")
    assert _sizes(job) == {"qkv": (96, 64), "o": (64, 32), "up": (128, 64), "down": (64, 128), "lm_head": (64, 64)}
    assert plan(job)[0].labels[0].marks == {"modules": ("transformer.h.*.attn.c_attn",)}


def test_a_layer_that_no_rule_knows_follows_the_models_plan_or_is_said_to_be_whole(with_code, derive):
    job = derive(LLAMA | {"model_type": "doge", "num_key_value_heads": 2}, "tp=2")
    assert (_sizes(job)["self_attn_dt_proj"], _warnings(job)) == ((2, 16), "")
    job = derive(LLAMA | {"model_type": "bert"}, "tp=2")
    assert "each rank is given all of cls_predictions_transform_dense" in _warnings(job)


def test_patterns_match_each_layers_own_modules_and_no_others(with_code, derive):
    config = LLAMA | {"model_type": "gemma4_text", "num_hidden_layers": 6, "hidden_size_per_layer_input": 0}
    catalog = derive(config).settings.model
    names = [name for name, _ in meta_model.built(meta_model.config_of(config)).named_modules()]
    patterns = module_patterns(catalog)
    matched = {layer: [x for x in names if any(fnmatchcase(x, p) for p in patterns[layer])] for layer in patterns}
    assert matched["o_2"] == ["model.layers.5.self_attn.o_proj"]
    assert (len(matched["o"]), len(matched["gate_up"]), len(patterns["gate_up"])) == (5, 12, 2)


def test_what_transformers_may_have_misread_is_said(with_code, derive):
    assert "defaults are used: intermediate_size=11008" in _warnings(
        derive({name: value for name, value in LLAMA.items() if name != "intermediate_size"})
    )
    assert "could not build the model" in _warnings(derive(LLAMA | {"hidden_size": "64"}))
    with pytest.raises(InputError, match=r"head_dim is missing.*could not build the model"):
        derive(LLAMA | {"num_attention_heads": 5})
    own_code = LLAMA | {"auto_map": {"AutoModel": "own.Model"}, "num_local_experts": 4, "num_experts_per_tok": 2}
    assert "suggests another down, experts_down" in _warnings(derive(own_code))
    with pytest.raises(InputError, match="comes from intermediate_size"):
        derive(LLAMA | {"intermediate_size": 98}, "tp=4")
    with pytest.raises(InputError, match="n_layer is 1000000000"):
        derive({"model_type": "gpt2", "n_layer": 10**9})


def test_a_hub_name_is_planned_without_torch_or_remote_code_and_then_from_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    own_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (snapshot / "config.json").write_text(json.dumps(LLAMA | own_code | {"model_type": "starcoder2"}))
    (snapshot / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, value in {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "GEMMEXP_CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))

    def planned(name, prelude=""):
        arguments = ["plan", "--format", "json", "model=hf", f"model.path={name}"]
        script = f"import sys; {prelude} from gemmexp.cli import main; sys.argv[1:] = {arguments}; status = main()"
        script += "; assert 'torch' not in sys.modules; sys.exit(status)"
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)

    first = planned("someone/tiny")
    assert first.returncode == 0, first.stderr
    assert {(row["model"], row["layer"]) for row in json.loads(first.stdout)} >= {("tiny", "up"), ("tiny", "down")}
    assert not (tmp_path / "ran").exists()
    assert planned("someone/tiny", "sys.executable = 'absent';").stdout == first.stdout
    absent = planned("someone/else")
    assert (absent.returncode, "no file or folder 'someone/else'" in absent.stderr) == (2, True)

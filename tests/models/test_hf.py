"""model=hf: against known answers for real configs, and on small ones written here."""

import json
import re
import shlex

import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.command import rerun_command
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError

DENSE = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 96, "vocab_size": 99}
SPARSE = DENSE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHIPPED = {
    "deepseek_v3": "deepseek-v3",
    "llama2_7b": "llama-2-7b",
    "llama3_70b": "llama-3-70b",
    "mixtral_8x7b": "mixtral-8x7b",
    "qwen3_32b": "qwen3-32b",
    "qwen3_235b_a22b": "qwen3-235b-a22b",
    "gpt_oss_120b": "gpt-oss-120b",
}


def _shards(job):
    """Each layer's n, k, count and local experts, by tp and ep."""
    found = {}
    for planned in plan(job):
        for shard in (label.shard for label in planned.labels):
            found.setdefault((shard.tp, shard.ep), {})[shard.layer] = shard.n, shard.k, shard.layer_count, shard.groups
    return found


def test_real_configs_and_the_shipped_catalogs_give_the_known_shapes(either_reader, compose, test_data):
    models = json.loads((test_data / "hf_configs/expected.json").read_text())["models"]
    sources = [(name, ["model=hf", f"model.path={test_data}/hf_configs/{models[name]['config']}"]) for name in models]
    for name, source in [*sources, *((name, [f"model={catalog}"]) for catalog, name in SHIPPED.items())]:
        known = models[name]
        job = compose(*source, "tp=[1,8]", "ep=[1,8]" if "tp8_ep8" in known else "ep=1")
        assert job.settings.model.top_k == known.get("top_k"), source
        found = _shards(job)
        for key, sizes in {"tp1": (1, 1), "tp8": (8, 1), "tp8_ep8": (8, 8)}.items():
            layers = {x["name"]: (x["N"], x["K"], x["count"], x.get("groups", 1)) for x in known.get(key, ())}
            assert found.get(sizes, {}) == layers, (source, key)


@pytest.mark.parametrize(
    ("fields", "sparse"),
    [
        ({}, 6),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 2}, 2),
        ({"decoder_sparse_step": 2, "mlp_only_layers": [1]}, 2),
        ({"interleave_moe_layer_step": 3}, 2),
        ({"moe_layers": [5]}, 1),
        ({"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 4}, 4),
        ({"first_k_dense_replace": 6}, 0),
    ],
)
def test_blocks_with_and_without_experts_are_counted(derive, fields, sparse):
    counts = {name: layer.count for name, layer in derive(SPARSE | fields).settings.model.layers.items()}
    assert (counts.get("experts_down", 0), counts.get("down", 0)) == (sparse, 6 - sparse)


def test_kv_heads_are_copied_when_there_are_fewer_than_ranks(derive):
    found = _shards(derive(DENSE | {"num_key_value_heads": 2, "head_dim": 10}, "tp=[1,2,4]"))
    assert [found[tp, 1]["qkv"][0] for tp in (1, 2, 4)] == [80, 40, 30]
    assert found[4, 1]["lm_head"] == (32, 64, 1, 1)


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (DENSE, "tp=8", "num_attention_heads"),
        (DENSE | {"num_attention_heads": 40, "num_key_value_heads": 10, "head_dim": 8}, "tp=8", "num_key_value_heads"),
        (DENSE | {"intermediate_size": 98}, "tp=4", "comes from intermediate_size"),
        ({"n_embd": 768, "n_layer": 12}, "tp=1", "hidden_size is missing"),
        (DENSE | {"hidden_size": None}, "tp=1", "hidden_size is null"),
        (DENSE | {"hidden_size": True}, "tp=1", "hidden_size should be a whole number"),
        (DENSE | {"intermediate_size": [96, 128]}, "tp=1", "intermediate_size should be a whole number"),
        (DENSE | {"intermediate_size": 2**30}, "tp=1", "below 2^31"),
        (DENSE | {"num_hidden_layers": 10**9}, "tp=1", "num_hidden_layers"),
        (DENSE | {"num_attention_heads": 5}, "tp=1", "head_dim is missing"),
        (DENSE | {"hidden_act": "gelu"}, "tp=1", "hidden_act is 'gelu'"),
        (DENSE | {"mamba_d_state": 16}, "tp=1", "'mamba_d_state'"),
        (DENSE | {"layer_types": ["linear_attention"]}, "tp=1", "layer_types has 'linear_attention'"),
        (DENSE | {"moe_num_experts": 64}, "tp=1", "'moe_num_experts'"),
        (DENSE | {"kv_lora_rank": 16}, "tp=1", "qk_nope_head_dim is missing"),
        (SPARSE | {"shared_intermediate_size": 64}, "tp=1", "'shared_intermediate_size'"),
        (SPARSE | {"num_experts_per_tok": 9}, "tp=1", "num_experts_per_tok is 9"),
        (DENSE | {"num_attention_heads_per_layer": [4, 8]}, "tp=1", "'num_attention_heads_per_layer'"),
        (DENSE | {"attn_type_list": [1, 0]}, "tp=1", "linear attention"),
        ('{\n"hidden_size": 64,,', "tp=1", "line 2: this is not JSON"),
        ("[]", "tp=1", "one JSON object"),
    ],
)
def test_what_cannot_be_derived_is_refused_with_its_field(derive, config, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        derive(config, override)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"model_type": "llama", "rope_theta": 1e4, "use_qk_norm": True, "new_rate": 0.01, "new_size": 0}, None),
        ({"model_type": "llama", "mlp_ratio": 2.5, "gated_heads": True}, "a shape: 'mlp_ratio', 'gated_heads'"),
        ({"model_type": "novel"}, "'novel' is taken to have plain attention"),
    ],
)
def test_a_field_that_could_change_a_shape_is_warned_of(without_code, derive, fields, warning):
    warnings = "".join(plan(derive(DENSE | fields))[0].labels[0].warnings)
    assert warning in warnings and "gemmexp[models]" in warnings if warning else not warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_nested_config_in_a_folder_is_named_after_the_folder(derive, encoding):
    nested = json.dumps({"vision_config": DENSE | {"hidden_size": 8}, "text_config": DENSE | {"_name_or_path": "${x}"}})
    model = derive(nested.encode(encoding)).settings.model
    assert (model.name, model.layers["o"].n) == ("tiny", 64)


def test_a_rows_command_works_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "my model (1).json").write_text(json.dumps(SPARSE))
    monkeypatch.chdir(tmp_path)
    (job,) = Composer().jobs(["model=hf", "model.path=my model (1).json", "layers=experts_down"])
    (planned,) = plan(job)
    monkeypatch.chdir("/")
    (again,) = Composer().jobs(shlex.split(rerun_command(job, planned, planned.labels[0], "torch"))[3:])
    assert plan(again) == [planned]

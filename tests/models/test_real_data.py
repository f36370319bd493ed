"""data=checkpoint, against the same model loaded whole by transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import gemmexp
from gemmexp.planning.plan import plan
from gemmexp.runner import capturing
from gemmexp.spec.errors import InputError
from gemmexp_kernels import Recipe, quantize

transformers = pytest.importorskip("transformers")

TEXT = "Each layer has weights of its own, and a text gives it activations that no other layer gets."
LLAMA = {"intermediate_size": 160, "num_key_value_heads": 2, "tie_word_embeddings": True}
MOE = {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def job_on(compose, captured_here, tmp_path):
    def job_on(folder, *overrides, text=TEXT):
        real = ("model=hf", f"model.path={folder}", "data=checkpoint", f"text={tmp_path}/text.txt", "device=cpu")
        return compose(*real, *overrides, files={"text.txt": text})

    return job_on


def _labels(job, shrunk=False):
    capturing.capture([job])
    return {label.shard.layer: (each, label) for each in plan(job, shrunk) for label in each.labels}


def _whole(folder, *names):
    """The model, and the arguments that each of these modules got."""
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args}))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    return model.requires_grad_(False), seen


def _products(x, w, recipe):
    x, w, formats = x.flatten(0, -2).bfloat16(), w.bfloat16(), Recipe.named(recipe)
    return quantize(x, formats.x).dequantize() @ quantize(w, formats.w).dequantize().T, x.float() @ w.float().T


def _errors(pairs, axis):
    actual, ideal = (torch.cat(each, axis) for each in zip(*pairs, strict=True))
    tokens = ((actual - ideal).norm(dim=1) / ideal.norm(dim=1)).sort().values
    whole = {"format_rel_l2": (actual - ideal).norm() / ideal.norm(), "format_max_abs": (actual - ideal).abs().max()}
    each = {"format_token_median": tokens.median(), "format_token_p99": tokens[-1 - len(tokens) // 100]}
    return pytest.approx({name: float(value) for name, value in (whole | each).items()}, rel=0.01)


def test_layers_of_one_shape_share_a_timing_and_keep_their_own_errors_at_full_size(saved_model, job_on, device):
    folder = saved_model("llama", **LLAMA | {"intermediate_size": 1280})
    labels = _labels(job_on(folder, "recipe=s8s8", "m=4").with_settings(device=(device.type,)), shrunk=True)
    downs = [f"model.layers.{block}.mlp.down_proj" for block in range(3)]
    qkv = [f"model.layers.2.self_attn.{part}_proj" for part in "qkv"]
    model, seen = _whole(folder, *downs, *qkv)
    pairs = {name: _products(seen[name][0], model.get_submodule(name).weight, "s8s8") for name in seen}
    for block, name in enumerate(downs):
        planned, label = labels[f"down.{block}"]
        assert label.errors == _errors([pairs[name]], 1)
        assert (planned.case_id, planned.case.k) == (labels["down.0"][0].case_id, 640)
        assert label.marks == {"modules": (name,), "layer_kind": "down"}
    assert labels["qkv.2"][1].errors == _errors([pairs[name] for name in qkv], 1)
    sample = load_file(labels["down.0"][0].case.data.rpartition("#")[0])
    assert torch.equal(sample["w"].float(), model.get_submodule(downs[1]).weight)


def test_experts_get_their_own_tokens_and_the_routers_choices(saved_model, job_on):
    folder, name = saved_model("mixtral", **MOE), "model.layers.1.mlp.experts"
    model, seen = _whole(folder, name)
    (x, chosen, _), weights = seen[name], model.get_submodule(name).gate_up_proj
    job = job_on(folder, "recipe=fp8_rowwise", f"m={len(x)}", "layers=[experts_gate_up]")
    assert "random routing stands in" in plan(job)[0].labels[0].warnings[0]
    planned, label = _labels(job)["experts_gate_up.1"]
    assert planned.case.splits == tuple(chosen.flatten().bincount(minlength=8))
    pairs = [_products(x[(chosen == each).any(1)], weights[each], "fp8_rowwise") for each in chosen.unique()]
    assert (label.errors, label.warnings) == (_errors(pairs, 0), ())
    one = _labels(job_on(folder, "m=1"))["experts_down.0"][0]
    assert one.case.splits == tuple(chosen[len(x) // 2].bincount(minlength=8))
    assert _labels(job_on(folder, "m=4", "routing=uniform"))["experts_down.0"][0].case.splits == (1,) * 8


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {"n_positions": 40}),
        ("mamba", {"num_hidden_layers": 1}),
        ("gpt_oss", MOE | {"head_dim": 16}),
        ("llama4_text", MOE | {"head_dim": 16, "intermediate_size_mlp": 96}),
        (
            "qwen3_next",
            MOE | {"num_experts": 4, "moe_intermediate_size": 32, "head_dim": 16, "full_attention_interval": 2},
        ),
    ],
)
def test_other_designs_have_an_error_in_every_layer(saved_model, job_on, family, fields):
    for layer, (_, label) in _labels(job_on(saved_model(family, **fields), "recipe=fp8_rowwise")).items():
        low, high = (0, 0) if label.shard.keeps_16_bits else (0.02, 0.06)
        assert low <= label.errors["format_token_median"] <= high, layer


def test_only_one_block_is_ever_loaded_and_the_model_runs_once(saved_model, job_on, monkeypatch):
    from gemmexp.measure import checkpoint_errors
    from gemmexp.models.streamed_model import StreamedModel, block_of

    held, runs, loaded, record = [], [], StreamedModel.loaded, checkpoint_errors.record

    def counted(self, block):
        held.append({block_of(name) for name, each in self.model.named_parameters() if not each.is_meta} - {""})
        return loaded(self, block)

    monkeypatch.setattr(StreamedModel, "loaded", counted)
    monkeypatch.setattr(checkpoint_errors, "record", lambda *args: runs.append(1) or record(*args))
    folder = saved_model("llama", **LLAMA)
    first, other = _labels(job_on(folder)), _labels(job_on(folder, "recipe=s4s4"))
    assert other["o.0"][1].errors["format_rel_l2"] > 2 * first["o.0"][1].errors["format_rel_l2"]
    assert (len(runs), held) == (1, [set()] * len(held))
    held.clear()
    assert (_labels(job_on(folder, "m=7"))["o.0"][1].errors, held) == (first["o.0"][1].errors, [])
    assert _labels(job_on(folder, text=TEXT[::-1]))["o.0"][1].errors != first["o.0"][1].errors


def test_rows_have_their_layers_errors_and_a_command_that_repeats_them(saved_model, job_on, tmp_path):
    job = job_on(saved_model("llama", **LLAMA), "recipe=s8s8", "m=3", "layers=[down]", "provider=[reference]")
    rows = gemmexp.run(*job.overrides, f"output_dir={tmp_path}/out", "timing.max_samples=5", "timing.min_samples=5")
    labels = _labels(job)
    assert len(rows) == 6
    for row in rows.to_pylist():
        extra, wanted = json.loads(row["extra"]), labels[row["layer"]][1].errors
        found = {name: (row | extra)[name] for name in wanted}
        assert found == (dict.fromkeys(wanted, 0) if row["is_baseline"] else wanted)
        assert (row["status"], row["data"], "data_fit" in extra) == ("ok", job.settings.data, False)
        assert extra["timing_data_fit"] == f"x [{len(TEXT)}, 160] was cropped to [3, 160]"
        assert row["layer"] in row["command"] and "data=checkpoint" in row["command"]


def _quantize_checkpoint(folder, config, tensors_of):
    """Rewrites the blocks' weights, and returns the values that they now have."""
    index, values = json.loads((folder / "model.safetensors.index.json").read_text()), {}
    for shard in set(index["weight_map"].values()):
        tensors = {name: each.clone() for name, each in load_file(folder / shard).items()}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            values[name], stored = tensors_of(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + leaf: each.contiguous() for leaf, each in stored.items()}
        save_file(tensors, folder / shard)
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"quantization_config": config}))
    return values


def test_stored_fp8_weights_are_not_rounded_again(saved_model, job_on):
    def with_headroom(w):
        """Scales that our quantizer would not choose, so that rounding again would change the codes."""
        scales = quantize(w, Recipe.named("fp8_block").w).scales * 1.3
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w), : w.shape[1]]
        codes = (w / spread).to(torch.float8_e4m3fn)
        return codes.float() * spread, {"weight": codes, "weight_scale_inv": scales}

    folder, name = saved_model("llama", **LLAMA), "model.layers.0.self_attn.q_proj"
    x = _whole(folder, name)[1][name][0][0].bfloat16()
    values = _quantize_checkpoint(folder, {"quant_method": "fp8", "weight_block_size": [128, 128]}, with_headroom)
    planned, label = _labels(job_on(folder, "recipe=checkpoint"))["qkv.0"]
    seen = quantize(x, Recipe.named("fp8_block").x).dequantize()
    weights = [values[f"{name}.weight".replace("q_", f"{part}_")] for part in "qkv"]
    assert label.errors == _errors([(seen @ w.T, x.float() @ w.T) for w in weights], 1)
    assert (planned.case.recipe.name, "quantized already" in label.warnings[0]) == ("fp8_block", True)


def test_what_cannot_be_run_is_refused_with_its_cause(saved_model, job_on, compose, tmp_path):
    folder = saved_model("llama", **LLAMA)
    for overrides, text, cause in [
        ((), " \n", "is empty"),
        (("op=quantize",), TEXT, "set op=gemm"),
        (("shapes=[8:8]",), TEXT, "no shapes"),
        (("text_tokens=0",), TEXT, "text_tokens should be"),
    ]:
        with pytest.raises(InputError, match=cause):
            job_on(folder, *overrides, text=text)
    for overrides, cause in [(("data=checkpoint",), "needs text=FILE"), (("text=a.txt",), "set that too")]:
        with pytest.raises(InputError, match=cause):
            compose("model=hf", f"model.path={folder}", *overrides)
    config = json.loads((folder / "config.json").read_text())
    for change, cause in [
        ({"num_hidden_layers": 4}, "no weight for model.layers.3"),
        ({"intermediate_size": 96}, r"160.*config.json says.*96"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "stores in bitsandbytes"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=cause):
            _labels(job_on(folder))
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert _labels(job_on(folder, "text_tokens=7"))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="no tokenizer files"):
        _labels(job_on(folder))
    shard = next(folder.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match="not copied whole"):
        _labels(job_on(folder))
    shard.unlink()
    with pytest.raises(InputError, match=f"has no {shard.name}"):
        job_on(folder)

import json

import pytest

from gemmexp.models import hf_model, modelling_code


@pytest.fixture
def derive(compose, tmp_path):
    """The job of a config.json, given as text or as a mapping."""

    def derive(config, *overrides):
        text = config if isinstance(config, str | bytes) else json.dumps(config)
        return compose("model=hf", f"model.path={tmp_path}/tiny", *overrides, files={"tiny/config.json": text})

    return derive


@pytest.fixture
def with_code(monkeypatch, tmp_path_factory):
    """transformers builds models in this process, which saves importing it for each."""
    pytest.importorskip("transformers")
    from gemmexp.models import meta_model

    monkeypatch.setenv("GEMMEXP_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "models_cache"))
    monkeypatch.setattr(modelling_code, "_build", lambda text: json.dumps(meta_model.answer(json.loads(text))).encode())


@pytest.fixture
def without_code(monkeypatch):
    monkeypatch.setattr(hf_model, "transformers_version", lambda: None)


@pytest.fixture(params=["with_code", "without_code"])
def either_reader(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def captured_here(with_code, monkeypatch):
    """Models are run in this process, too."""
    from gemmexp.measure.checkpoint_errors import fulfil
    from gemmexp.runner import capturing

    monkeypatch.setattr(capturing, "_run", fulfil)


@pytest.fixture
def saved_model(tmp_path, with_code):
    """Saves a small random model with a tokenizer of bytes."""
    import tokenizers
    import torch
    import transformers

    def saved_model(family, **fields):
        sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 320}
        config = transformers.AutoConfig.for_model(family, **sizes | fields)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
        model.save_pretrained(folder := tmp_path / family, max_shard_size="100KB")
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        return folder

    return saved_model

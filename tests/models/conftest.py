import json

import pytest

from gemmexp.config.compose import Composer
from gemmexp.models import hf_model, modelling_code
from gemmexp.planning.plan import checked


@pytest.fixture
def compose(tmp_path):
    """The one validated job of these overrides, with `files` saved in the user's config folder."""

    def compose(*overrides, files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (job,) = checked(Composer(tmp_path).jobs(overrides))
        return job

    return compose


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

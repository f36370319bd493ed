import gc
import os
from pathlib import Path

import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.plan import checked

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core already has a process of tests.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this as each kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    # Collections need not visit all that torch and transformers have imported.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def test_data():
    """A folder of known answers and model configs from other projects, which are not part of this one."""
    folder = os.environ.get("GEMMEXP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GEMMEXP_TEST_DATA does not name the folder of outside test data")
    return Path(folder)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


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

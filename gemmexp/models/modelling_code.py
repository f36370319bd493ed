"""Ask transformers for a model's weights, in another process and once for each config."""

import functools
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gemmexp.models.weights import Structure
from gemmexp_kernels import disk_cache

_TIMEOUT_S = 300
_SOURCES = ("meta_model.py", "weights.py", "hf_config.py")
_NO_HUB_AND_NO_GPU = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}


class Answer(BaseModel):
    """With neither field, transformers does not know the model."""

    structure: Structure | None = None
    failure: str | None = None


@functools.cache
def transformers_version() -> str | None:
    try:
        return importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return None


def ask_transformers(values: dict[str, Any], version: str) -> Answer:
    config = json.dumps(values, sort_keys=True)
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)
    key = hashlib.sha256(sources + f"{version} {config}".encode()).hexdigest()
    try:
        return Answer.model_validate_json(disk_cache.fetch(f"models/{key}", lambda: _build(config)))
    except subprocess.TimeoutExpired:
        return Answer(failure=f"it took more than {_TIMEOUT_S} s")
    except subprocess.CalledProcessError as error:
        last_lines = error.stderr.decode(errors="replace").strip().splitlines()[-1:]
        return Answer(failure="".join(last_lines) or f"its process ended with status {error.returncode}")


def _build(config: str) -> bytes:
    return subprocess.run(
        [sys.executable, "-P", "-m", "gemmexp.models.meta_model"],
        input=config.encode(),
        env=os.environ | _NO_HUB_AND_NO_GPU | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        check=True,
        timeout=_TIMEOUT_S,
    ).stdout

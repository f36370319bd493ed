"""Starts a worker in another environment: `PYTHON guest.py FOLDERS_AS_JSON WORKER_ARGUMENT ...`.

That environment needs only its own torch and the provider's library. It is lent this very gemmexp, so that both ends
speak one protocol, and those of the worker's small dependencies that it lacks. Nothing else of ours is visible there.
"""

import json
import runpy
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

OURS = ("gemmexp", "gemmexp_kernels")
DEPENDENCIES = (
    *("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection"),
    *("hydra", "omegaconf", "antlr4", "yaml", "packaging", "pynvml", "safetensors", "charset_normalizer"),
)


class _Lender:
    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    _folders = json.loads(sys.argv.pop(1))
    sys.meta_path.insert(0, _Lender({name: _folders.pop(name) for name in OURS}))
    sys.meta_path.append(_Lender(_folders))
    runpy.run_module("gemmexp.runner.worker", run_name="__main__")

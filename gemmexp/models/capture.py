"""What a model did on a text, and where the cache keeps it. Nothing here loads torch."""

import functools
import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from gemmexp.models.checkpoint import Checkpoint
from gemmexp.models.hf_config import read_config
from gemmexp.spec.errors import InputError
from gemmexp.spec.identity import digest, work_of
from gemmexp.spec.recipe import RecipeConfig
from gemmexp.spec.text_file import read_text
from gemmexp_kernels import disk_cache

SAMPLE_MARK = "#sample-"
"""In the name of a case's data: these tensors serve for the timing, and the rows' errors come from elsewhere."""

_FOLDER = "captures/1"
_MOST_CHARACTERS_PER_TOKEN = 32


class Call(BaseModel):
    """One GEMM. Its input is the tensor `x` of `file`, and its weight [n, k] a strided view of `parameter`."""

    file: str
    x: str
    parameter: str
    size: tuple[int, int]
    stride: tuple[int, int]
    offset: int


class Record(BaseModel):
    """By the name of a `Weight`: its GEMMs, and for routed experts the ones that each token chose."""

    calls: dict[str, list[Call]]
    choices: dict[str, list[list[int]]]


class Capture(BaseModel):
    """The first `tokens` of `text`, run through a checkpoint."""

    model_config = ConfigDict(frozen=True)

    id: str
    checkpoint: Checkpoint
    text: str
    tokens: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, path: Path, tokens: int) -> Self:
        text = read_text(path, "text file", most_mb=256).strip()
        if not (text := text[: tokens * _MOST_CHARACTERS_PER_TOKEN]):
            raise InputError(f"text: {path} is empty")
        id = digest([checkpoint.identity(), json.dumps(read_config(checkpoint.config)), text, tokens])[:12]
        return cls(id=id, checkpoint=checkpoint, text=text, tokens=tokens)

    @property
    def folder(self) -> Path:
        return disk_cache.cache_dir().absolute() / _FOLDER / self.id

    def record(self) -> Record | None:
        """None until the model has been run."""
        path = self.folder / "record"
        return _record(self._entry("record"), path.stat().st_mtime_ns) if path.exists() else None

    def keep_record(self, record: Record) -> None:
        disk_cache.write(self._entry("record"), record.model_dump_json().encode())

    def sample(self, layer: str) -> Path:
        """A safetensors file with that layer's x and w."""
        return self.folder / f"sample-{digest(layer)}.safetensors"

    def sample_name(self, layer: str) -> str:
        return f"{self.sample(layer)}{SAMPLE_MARK}{digest([self.id, layer])}"

    def errors(self, layer: str, recipe: RecipeConfig) -> dict[str, float] | None:
        """None until they have been computed, and empty for a layer that the text never reached."""
        content = disk_cache.read(self._errors_entry(layer, recipe))
        return None if content is None else json.loads(content)

    def keep_errors(self, layer: str, recipe: RecipeConfig, errors: dict[str, float]) -> None:
        disk_cache.write(self._errors_entry(layer, recipe), json.dumps(errors).encode())

    def _errors_entry(self, layer: str, recipe: RecipeConfig) -> str:
        return self._entry(f"errors/{digest([layer, work_of(recipe, with_limits=False)])}")

    def _entry(self, name: str) -> str:
        return f"{_FOLDER}/{self.id}/{name}"


@functools.lru_cache(maxsize=2)
def _record(entry: str, _modified_ns: int) -> Record | None:
    content = disk_cache.read(entry)
    return None if content is None else Record.model_validate_json(content)

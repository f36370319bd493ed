"""A Hugging Face model's files: in a folder, or on the hub and downloaded as they are needed."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from gemmexp.models.hf_config import read_json
from gemmexp.models.hub import download, download_config
from gemmexp.spec.errors import InputError

_INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"


class Checkpoint(BaseModel):
    """With a `hub_name`, `config` is in the hub's cache, in the folder of one revision."""

    model_config = ConfigDict(frozen=True)

    config: Path
    hub_name: str | None = None

    @property
    def folder(self) -> Path:
        return self.config.parent

    @property
    def modelopt_config(self) -> Path | None:
        """A config under another name than config.json is one of a collection, and has no files beside it."""
        path = self.folder / MODELOPT_CONFIG
        return path if self.config.name == "config.json" and path.is_file() else None

    def identity(self) -> Any:
        """What changes whenever the weights do. Nothing is downloaded or read whole for it."""
        if self.hub_name:
            return [self.hub_name, self.folder.name]
        return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in self.shards()]

    def shards(self) -> list[Path]:
        if not (index := self.fetched(_INDEX)):
            return [self._needed("model.safetensors")]
        match read_json(index, "safetensors index"):
            case {"weight_map": dict(files)} if files:
                return [self._needed(name) for name in sorted(set(map(str, files.values())))]
        raise InputError(f"{index} has no weight_map")

    def fetched(self, name: str) -> Path | None:
        """None if the checkpoint has no such file."""
        if self.hub_name and not (self.folder / name).exists():
            download(self.hub_name, name, self.folder.name)
        return self.folder / name if (self.folder / name).is_file() else None

    def _needed(self, name: str) -> Path:
        if path := self.fetched(name):
            return path
        where = f"the hub gave no {name} for {self.hub_name}" if self.hub_name else f"{self.folder} has no {name}"
        raise InputError(f"{where}; data=checkpoint needs the model's weights, as safetensors")


def in_folder(path: Path) -> Checkpoint:
    """`path` is the config or its folder."""
    return Checkpoint(config=path / "config.json" if path.is_dir() else path)


def on_hub(name: str) -> Checkpoint:
    return Checkpoint(config=download_config(name, beside=MODELOPT_CONFIG), hub_name=name)

"""The files that settings point to. They are read after Hydra has finished, so their text is never interpolated."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from gemmexp.models.catalog import Catalog
from gemmexp.models.csv_model import read_csv
from gemmexp.models.hf_model import read_hf
from gemmexp.models.hub import download_config, is_hub_name
from gemmexp.models.tensor_file import data_name
from gemmexp.spec.errors import InputError, explain, fold
from gemmexp.spec.values import SYNTHETIC_DATA, Name, one_of

_READERS = {"hf": read_hf, "csv": read_csv}


class _ModelFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name | None
    format: Annotated[Literal["hf", "csv"], one_of(*_READERS)]
    path: Name | None = None


def with_files_read(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Path]]:
    """`content` with its model and data as `Settings` takes them, and the absolute path behind each key."""
    content, paths = dict(content), dict[str, Path]()
    model, data = content.get("model"), content.get("data")
    if isinstance(model, dict) and model.keys() & {"format", "path"}:
        content["model"], local = _read_model(model)
        paths |= {"model.path": local} if local else {}
    if isinstance(data, str) and fold(data) not in SYNTHETIC_DATA:
        path = _absolute(data)
        # Any other word is a misspelling, which validation explains.
        if "." in data or "/" in data or os.path.isfile(path):  # noqa: PTH113 (Path.is_file can raise)
            content["data"], paths["data"] = data_name(path), path
    return content, paths


def _read_model(model: dict[str, Any]) -> tuple[Catalog, Path | None]:
    """And its path, unless it was named as on the hub."""
    if "format" not in model:
        raise InputError("model.path needs model=hf for a config.json, or model=csv for a list of shapes")
    try:
        source = _ModelFile.model_validate({"name": None} | model)
        if source.path is None:
            raise InputError(f"model={source.format} needs model.path=FILE")
        if source.format == "hf" and is_hub_name(source.path):
            return read_hf(download_config(source.path), source.name), None
        path = _absolute(source.path)
        return _READERS[source.format](path, source.name), path
    except ValidationError as error:
        raise InputError(f"model: {explain(error, _ModelFile)[1]}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _absolute(path: str) -> Path:
    """Links are not followed: in the hub's cache they lead to files named by hash."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111

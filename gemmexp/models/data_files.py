"""The files that settings point to. They are read after Hydra has finished, so their text is never interpolated."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from gemmexp.models.capture import Capture
from gemmexp.models.catalog import Catalog, DerivedCatalog
from gemmexp.models.checkpoint import MODELOPT_CONFIG, Checkpoint, in_folder, on_hub
from gemmexp.models.csv_model import read_csv
from gemmexp.models.expert_loads import routings_in
from gemmexp.models.hf_model import read_hf
from gemmexp.models.hub import is_hub_name
from gemmexp.models.regrouping import by_block, by_stored_format
from gemmexp.models.tensor_file import data_name
from gemmexp.spec.errors import InputError, explain, fold
from gemmexp.spec.values import CHECKPOINT, SYNTHETIC_DATA, SYNTHETIC_ROUTINGS, Name, Size, one_of


class _ModelFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name | None
    format: Annotated[Literal["hf", "csv"], one_of("hf", "csv")]
    path: Name | None = None


def with_files_read(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Path]]:
    """`content` with its model, data and routing as `Settings` takes them, and the absolute path behind each key."""
    content, paths = dict(content), dict[str, Path]()
    model, data, recipe = content.get("model"), content.get("data"), content.get("recipe")
    as_stored = isinstance(recipe, dict) and recipe.get("name") == CHECKPOINT
    checkpoint = None
    if isinstance(model, dict) and model.keys() & {"format", "path"}:
        content["model"], checkpoint, local = _read_model(model, as_stored)
        paths |= {"model.path": local} if local else {}
    if as_stored:
        _require(checkpoint, content, "recipe")
        content |= _as_stored(content)
    if isinstance(data, str) and fold(data) == CHECKPOINT:
        paths["text"] = _text(content)
        content |= _captured(content, _require(checkpoint, content, "data"), paths["text"])
    elif content.get("text") is not None:
        raise InputError("text is what data=checkpoint runs the model on; set that too, or leave text out")
    elif isinstance(data, str) and fold(data) not in SYNTHETIC_DATA and _is_file(data):
        content["data"], paths["data"] = data_name(_absolute(data)), _absolute(data)
    routing: Any = content.get("routing")
    if any(map(_is_file, routings := routing if isinstance(routing, list) else [routing])):
        expanded = (routings_in(_absolute(each)) if _is_file(each) else [each] for each in routings)
        content["routing"] = [each for some in expanded for each in some]
        paths |= {"routing": _absolute(routing)} if isinstance(routing, str) else {}
    return content, paths


def _is_file(value: Any) -> bool:
    """Any other word is a name or a misspelling, which validation explains."""
    if not isinstance(value, str) or fold(value) in (*SYNTHETIC_ROUTINGS, CHECKPOINT):
        return False
    return "." in value or "/" in value or os.path.isfile(_absolute(value))  # noqa: PTH113 (Path.is_file can raise)


def _read_model(model: dict[str, Any], as_stored: bool) -> tuple[Catalog, Checkpoint | None, Path | None]:
    """And its path, unless it was named as on the hub."""
    if "format" not in model:
        raise InputError("model.path needs model=hf for a config.json, or model=csv for a list of shapes")
    try:
        source = _ModelFile.model_validate({"name": None} | model)
        if source.path is None:
            others = ", a folder or a name on the hub" if source.format == "hf" else ""
            raise InputError(f"model={source.format} needs model.path=FILE{others}")
        path = _absolute(source.path)
        if source.format == "csv":
            return read_csv(path, source.name), None, path
        checkpoint = on_hub(source.path) if is_hub_name(source.path) else in_folder(path)
        if as_stored:
            checkpoint.fetched(MODELOPT_CONFIG)
        return read_hf(checkpoint, source.name), checkpoint, None if checkpoint.hub_name else path
    except ValidationError as error:
        raise InputError(f"model: {explain(error, _ModelFile)[1]}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _require(checkpoint: Checkpoint | None, content: dict[str, Any], key: str) -> Checkpoint:
    if checkpoint is None or content.get("shapes"):
        raise InputError(f"{key}=checkpoint needs the layers of model=hf model.path=NAME, and no shapes")
    return checkpoint


def _as_stored(content: dict[str, Any]) -> dict[str, Any]:
    catalog, recipe = by_stored_format(content["model"]), content["recipe"]
    if (recipe.get("x"), recipe.get("w")) != ({"element": "bf16"},) * 2:
        raise InputError("recipe=checkpoint takes its formats from the checkpoint, so they cannot be changed")
    formats = {layer.stored[0].name for layer in catalog.derived_layers.values()}
    wanted = fold(str(content.get("out_dtype") or ""))
    sixteen = {"element": "fp16" if wanted == "fp16" or (not wanted and "fp16" in formats) else "bf16"}
    return {"model": catalog, "recipe": recipe | {"x": sixteen, "w": sixteen}}


def _text(content: dict[str, Any]) -> Path:
    if content.get("text") is None:
        raise InputError("data=checkpoint needs text=FILE, a text to run the model on")
    return _absolute(str(content["text"]))


def _captured(content: dict[str, Any], checkpoint: Checkpoint, text: Path) -> dict[str, Any]:
    catalog: DerivedCatalog = content["model"]
    for name, layer in catalog.derived_layers.items():
        if not layer.places:
            cure = f"transformers to know {catalog.name}; pip install --upgrade 'gemmexp[models]'"
            raise InputError(f"data=checkpoint runs the model, so it needs {cure}")
        if unread := next((each for each in layer.stored if not each.has_recipe), None):
            raise InputError(f"data=checkpoint cannot read {name}, which {catalog.name} stores in {unread}")
    try:
        tokens = TypeAdapter(Size).validate_python(content.get("text_tokens"))
    except ValidationError:
        raise InputError(f"text_tokens should be a whole number from 1, not {content.get('text_tokens')!r}") from None
    capture = Capture.of(checkpoint, text, tokens)
    model = by_block(catalog).model_copy(update={"capture": capture})
    return {"model": model, "data": f"{CHECKPOINT}#{capture.id}", "text": str(text)}


def _absolute(path: str) -> Path:
    """Links are not followed: in the hub's cache they lead to files named by hash."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111

"""The settings that send jobs to hydra-submitit-launcher. They say where jobs run, so they are no part of any job."""

import dataclasses
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gemmexp.config.job import key_of
from gemmexp.config.library import Library
from gemmexp.config.overrides import parse_override
from gemmexp.config.yaml_file import read_yaml
from gemmexp.spec.errors import InputError, choose, fold

SLURM, LOCAL = "submitit_slurm", "submitit_local"

_GROUP, _OPTION, _BATCH = "hydra/launcher", "hydra.launcher.", "hydra.sweeper.max_batch_size"
_SCHEMAS = {SLURM: "SlurmQueueConf", LOCAL: "LocalQueueConf"}
_FIXED = {
    "nodes": "a job runs on one node",
    "tasks_per_node": "a job is one task; for several cards, set gpus_per_node and device=[cuda:0,cuda:1]",
    "submitit_folder": "the jobs' logs go in output_dir",
    "_target_": "choose the launcher with hydra/launcher=",
}


@dataclass(frozen=True)
class Launcher:
    """`options` are the plugin's. `device` replaces a job's `auto`. `overrides` are the settings as they were typed."""

    kind: str
    options: dict[str, Any]
    device: str | None
    batch_size: int | None
    overrides: tuple[str, ...]


def split_launcher(typed: Sequence[str], library: Library) -> tuple[list[str], Launcher | None]:
    """The overrides that compose the jobs, and the launcher that the others ask for."""
    own = tuple(text for text in typed if fold(key_of(text)).startswith((_GROUP, _OPTION, _BATCH)))
    rest = [text for text in typed if text not in own]
    values = dict(map(_key_and_value, own))
    name, batch_size = values.pop(_GROUP, None), values.pop(_BATCH, None)
    if name in (None, "basic"):
        if values:
            raise InputError(f"{next(iter(values))} needs a launcher, such as hydra/launcher=slurm")
        return rest, None
    if batch_size is not None and not (type(batch_size) is int and batch_size > 0):
        raise InputError(f"{_BATCH} should be a whole number of at least 1, not {batch_size!r}")
    name = choose("launcher", str(name), [*_SCHEMAS, *library.names(_GROUP)])
    kind, options, device = (name, {}, None) if name in _SCHEMAS else _read_file(library, name)
    typed_options = {key.removeprefix(_OPTION): value for key, value in values.items()}
    # Local jobs that ran together would share a card, and spoil each other's times.
    batch_size = batch_size or (1 if kind == LOCAL else None)
    return rest, Launcher(kind, options | _checked(kind, typed_options, _OPTION, options), device, batch_size, own)


def _key_and_value(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    key = key_of(key).strip()
    if not value or text.startswith("~"):
        raise InputError(f"{key} needs a value after '='; null removes one")
    override = parse_override(OverridesParser.create(), f"value={value}")
    if override.is_sweep_override():
        raise InputError(f"{key} takes one value; to keep a comma in it, write \"{key}='{value}'\"")
    return key if key.startswith(_OPTION) else fold(key), override.value()


def _read_file(library: Library, name: str) -> tuple[str, dict[str, Any], str | None]:
    """A file builds on one of the plugin's launchers, or on a shipped file."""
    path = library.find(_GROUP, name)
    content = dict(read_yaml(path).content)
    listed = content.pop("defaults", None)
    bases = [base for base in (listed if isinstance(listed, list) else [listed]) if base != "_self_"]
    allowed = [*_SCHEMAS, *(shipped for shipped in Library().names(_GROUP) if shipped != name)]
    if len(bases) != 1 or bases[0] not in allowed:
        raise InputError(f"{path}: begin with 'defaults: [NAME]', where NAME is one of {', '.join(allowed)}")
    kind, options, device = (bases[0], {}, None) if bases[0] in _SCHEMAS else _read_file(library, bases[0])
    device = content.pop("device", device)
    if device not in (None, "auto", "cpu", "cuda"):
        raise InputError(f"{path}: device should be auto, cpu or cuda, not {device!r}")
    return kind, options | _checked(kind, content, f"{path}: ", options), device


def _checked(kind: str, given: dict[str, Any], where: str, earlier: dict[str, Any]) -> dict[str, Any]:
    """The options that `given` sets, in the plugin's own types. A dotted key adds to the mapping in `earlier`."""
    try:
        schema = getattr(importlib.import_module("hydra_plugins.hydra_submitit_launcher.config"), _SCHEMAS[kind])
    except ImportError:
        raise InputError("a launcher needs hydra-submitit-launcher: in the clone, pip install '.[slurm]'") from None
    config, names = OmegaConf.merge(OmegaConf.structured(schema), earlier), []
    for key, value in given.items():
        head, dot, rest = key.partition(".")
        try:
            name = choose("option", head, [field.name for field in dataclasses.fields(schema)])
            if name in _FIXED and value != 1:
                raise InputError(f"this cannot be changed: {_FIXED[name]}")
            OmegaConf.update(config, f"{name}{dot}{rest}", value)
        except (InputError, OmegaConfBaseException) as error:
            raise InputError(f"{where}{key}: {str(error).splitlines()[0]}") from None
        names.append(name)
    options: Any = OmegaConf.to_container(config)
    return {name: options[name] for name in names}

"""What a launcher's settings mean for a measurement."""

from dataclasses import fields, is_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from gemmexp.config.library import Library
from gemmexp.config.yaml_file import read_yaml
from gemmexp.spec.errors import InputError, unknown

GROUP = "hydra/launcher"


def check_launcher(hydra: DictConfig) -> None:
    if "submitit" in hydra.launcher._target_ and is_dataclass(schema := OmegaConf.get_type(hydra.launcher)):
        known = [field.name for field in fields(schema)]
        for option in hydra.launcher.keys() - known:  # The plugin would refuse it only as it submits.
            raise InputError(f"hydra.launcher: {unknown('option', option, known)}")
    if hydra.launcher.get("nodes", 1) != 1 or hydra.launcher.get("tasks_per_node", 1) != 1:
        cure = "for several GPUs, set gpus_per_node and device=[cuda:0,cuda:1]"
        raise InputError(f"hydra.launcher: a job runs on one node, as one task; {cure}")
    if (size := hydra.sweeper.get("max_batch_size")) is not None and size < 1:
        raise InputError(f"hydra.sweeper.max_batch_size should be a whole number of at least 1, not {size}")


def launcher_device(library: Library, name: Any) -> str | None:
    """What replaces a job's `device=auto`: the `device` of the launcher's file, or of one that it builds on."""
    if name not in library.names(GROUP):
        return None
    content = read_yaml(path := library.find(GROUP, name)).content
    bases = content["defaults"] if isinstance(content.get("defaults"), list) else [content.get("defaults")]
    device = content.get("device", next(filter(None, (launcher_device(library, base) for base in bases)), None))
    if device not in (None, "auto", "cpu", "cuda"):
        raise InputError(f"{path}: device should be auto, cpu or cuda, not {device!r}")
    return device

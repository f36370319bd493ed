"""One job: its validated settings, and how the user asked for them."""

import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, field_validator, model_validator

from gemmexp.models.catalog import Catalog, Shape
from gemmexp.spec.errors import InputError, choose, fold
from gemmexp.spec.messages import BASELINE
from gemmexp.spec.recipe import RecipeConfig
from gemmexp.spec.timing import TimingPolicy
from gemmexp.spec.values import (
    LARGEST_SIZE,
    MOST_GROUPS,
    SYNTHETIC_DATA,
    Activation,
    Axis,
    Count,
    Groups,
    Name,
    Seconds,
    Seed,
    Several,
    Size,
    one_of,
)

MOST_COMBINATIONS = 256


class ProviderConfig(BaseModel):
    """`file` is the choice in the provider group that brought this entry; one file may hold several.

    Each combination of the values in `sweep`, the entry's `_sweep_`, is laid over `options` and gets its own row.
    `python` is the interpreter of the environment that the provider runs in, if that is not this one.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    target: str
    file: str | None
    options: dict[str, JsonValue]
    sweep: dict[str, list[JsonValue]] = {}
    python: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_entry(cls, entry: dict[str, Any]) -> dict[str, Any]:
        options = dict(entry)
        target = options.pop("_target_")
        if not isinstance(target, str) or "." not in target or not all(map(str.isidentifier, target.split("."))):
            raise ValueError(f"_target_ should be a class's dotted path, as in my_kernel.Mine, not {target!r}")
        file, sweep, python = (options.pop(key, None) for key in ("_file_", "_sweep_", "python"))
        sweep = {} if sweep is None else sweep
        return {"target": target, "file": file, "options": options, "sweep": sweep, "python": python}

    @field_validator("python")
    @classmethod
    def _an_executable(cls, python: str | None) -> str | None:
        """Links are not followed: a virtual environment's interpreter is one."""
        if python is None or (found := shutil.which(Path(python).expanduser().absolute())):
            return python and str(found)
        raise ValueError(f"{python} is not an executable file; give an environment's bin/python")

    @field_validator("sweep", mode="before")
    @classmethod
    def _distinct_values(cls, sweep: Any) -> Any:
        if not isinstance(sweep, dict) or not all(isinstance(values, list) and values for values in sweep.values()):
            raise ValueError("give each option a list of values, as in _sweep_: {tile: [64, 128]}")
        if (combinations := math.prod(map(len, sweep.values()))) > MOST_COMBINATIONS:
            raise ValueError(f"{combinations:,} combinations are more than the limit of {MOST_COMBINATIONS}")
        for option, values in sweep.items():
            value, count = Counter(json.dumps(each, sort_keys=True, default=str) for each in values).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{option} lists {value} twice")
        return sweep


class Settings(BaseModel):
    """The composed config. Defaults are in conf/config.yaml; planning checks the names that it owns."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Catalog
    recipe: RecipeConfig
    provider: dict[Name, ProviderConfig]
    timing: TimingPolicy

    op: Name
    variant: Axis[Name] | None = None
    shapes: Axis[Shape] | None = None
    layers: Axis[Name] | None = None
    m: Axis[Size]
    tp: Axis[Size]
    ep: Axis[Size]
    groups: Axis[Groups] | None = None
    routing: Axis[Name]
    splits: Several[Count] | None = None
    top_k: Groups | None = None
    activation: Activation | None = None
    microbatches: Size | None
    bias: bool
    out_dtype: Annotated[Literal["bf16", "fp16"], one_of("bf16", "fp16")] | None = None
    grad_dtype: Annotated[Literal["fp32", "bf16"], one_of("fp32", "bf16")]
    data: Name
    """One of `SYNTHETIC_DATA`, a checked file as PATH#HASH, or a model and its text as checkpoint#HASH."""
    text: Name | None = None
    text_tokens: Size = 1024
    seed: Seed
    tag: Name | None = None

    baseline: bool
    profile: bool
    cpu_only: tuple[Name, ...] = ()
    device: Several[str]
    timeout_s: Seconds
    compile_ahead: Literal["auto"] | int
    output_dir: Name
    resume: Name | None = None

    @property
    def output_path(self) -> Path:
        return Path(self.output_dir).expanduser().absolute()

    @field_validator("data")
    @classmethod
    def _synthetic_or_a_file(cls, data: str) -> str:
        try:
            return data if data.startswith(("/", "checkpoint#")) else choose("value", data, SYNTHETIC_DATA)
        except InputError as error:
            raise ValueError(f"{error} (or give the path of a .safetensors file)") from None

    @field_validator("tag", mode="before")
    @classmethod
    def _any_scalar_is_text(cls, tag: Any) -> Any:
        return json.dumps(tag) if isinstance(tag, bool | float) else tag

    @field_validator("cpu_only", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names or []

    @field_validator("device", mode="before")
    @classmethod
    def _one_device_or_several_cards(cls, given: Any) -> list[str]:
        devices = [fold(str(device)) for device in (given if isinstance(given, list) else [given])]
        for device in devices:
            if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", device):
                raise ValueError(f"should be auto, cpu, cuda, cuda:1 or a list such as [cuda:0,cuda:1], not {device!r}")
            if len(devices) > 1 and ":" not in device:
                raise ValueError(f"a list names GPUs by number, as in [cuda:0,cuda:1], so it cannot hold {device!r}")
            if devices.count(device) > 1:
                raise ValueError(f"{device} is listed twice; two workers on one GPU would spoil each other's times")
        return devices

    @field_validator("compile_ahead", mode="before")
    @classmethod
    def _auto_or_processes(cls, given: Any) -> str | int:
        text = "0" if given is False else fold(str(given))
        if not re.fullmatch(r"auto|0|[1-9][0-9]{0,2}", text):
            raise ValueError(f"should be auto, or a number of processes below 1000 (0 for none), not {given!r}")
        return text if text == "auto" else int(text)

    @field_validator("provider")
    @classmethod
    def _baseline_is_reserved(cls, providers: dict[str, ProviderConfig]) -> dict[str, ProviderConfig]:
        if BASELINE in map(fold, providers):
            raise ValueError(f"the name {BASELINE!r} belongs to PyTorch's 16-bit version of a case; choose another")
        return providers

    @field_validator("shapes")
    @classmethod
    def _names_differ(cls, shapes: tuple[Shape, ...] | None) -> tuple[Shape, ...] | None:
        for name, count in Counter(shape.name for shape in shapes or ()).items():
            if count > 1:
                raise ValueError(f"{count} different shapes are named {name!r}; give each its own name")
        return shapes

    @field_validator("splits")
    @classmethod
    def _splits_fit(cls, splits: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if splits is not None and not 0 < sum(splits) <= LARGEST_SIZE:
            raise ValueError(f"the rows add up to {sum(splits)}; the sum must be at least 1 and below 2^31")
        if splits is not None and len(splits) > MOST_GROUPS:
            raise ValueError(f"{len(splits)} experts are more than the limit of {MOST_GROUPS}")
        return splits

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not self.provider and not self.baseline:
            raise ValueError("there is nothing to measure: no provider is selected and baseline is false")
        own = self.recipe.x
        if own.bits == 16 and self.out_dtype not in (None, own.element):
            raise ValueError(
                f"out_dtype={self.out_dtype} does not go with recipe {self.recipe.name}, whose output is "
                f"{own.element}; leave out_dtype out"
            )
        return self


@dataclass(frozen=True, kw_only=True)
class Job:
    """`overrides` and `flags` compose this job again. `composed_yaml` is what Hydra made of them.

    `set_by` has the experiment file behind each key that came from one. `environment` is `hydra.job.env_set`.
    `folders` are `config_dir` and those of `hydra.searchpath`.
    """

    settings: Settings
    experiment: str | None
    overrides: tuple[str, ...]
    config_dir: Path | None
    config_name: str | None
    folders: tuple[Path, ...]
    set_by: Mapping[str, Path]
    environment: dict[str, str]
    composed_yaml: str

    @property
    def typed(self) -> frozenset[str]:
        """The dotted keys that were set on the command line, other than Hydra's."""
        return frozenset(key for key in map(key_of, self.overrides) if not key.startswith("hydra"))

    @property
    def flags(self) -> list[str]:
        given = {"--config-dir": self.config_dir, "--config-name": self.config_name}
        return [word for flag, value in given.items() if value for word in (flag, str(value))]

    def choose(self, key: str, kind: str, name: str, choices: Iterable[str]) -> str:
        """The choice that `name`, a value of `key`, means. If none, the error names the file that gave it."""
        try:
            return choose(kind, name, choices)
        except InputError as error:
            raise self.refusal(key, str(error)) from None

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.set_by[key]}: {key}: {problem}" if key in self.set_by else problem)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=changes))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")

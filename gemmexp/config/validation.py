"""From the config that Hydra composed for a job to its validated settings, with errors that name the file at fault."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose
from hydra.core.utils import env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from gemmexp.config.hydra_state import bounded_interpolation, without_hydra
from gemmexp.config.job import Job, Settings, key_of
from gemmexp.config.library import GROUPS, Library
from gemmexp.config.overrides import literal, spelled
from gemmexp.config.providers import selected_providers
from gemmexp.config.source import FILES, SET_BY
from gemmexp.config.yaml_file import read_yaml
from gemmexp.models.data_files import with_files_read
from gemmexp.spec.errors import InputError, explain, unknown
from gemmexp.spec.recipe import RecipeConfig

# A key typed on the command line displaces the keys in files that would otherwise overrule it.
_DISPLACES = {
    "m": ("splits",),
    "routing": ("splits",),
    "groups": ("splits",),
    "ep": ("splits", "groups"),
    "model": ("shapes", "layers"),
    "shapes": ("layers",),
    "provider": ("cpu_only",),
}
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, ValueError, TypeError, KeyError, ImportError, AttributeError)


def job_of(config: DictConfig, hydra: Any, library: Library, config_dir: Path | None, typed: Sequence[str]) -> Job:
    """`config` is what a task function gets, and `hydra` the job's `hydra` node.

    A sweeper spells overrides its own way, so those that it did not sweep are taken from `typed`.
    """
    as_typed = {key_of(line): line for line in typed}
    overrides = {key_of(line): as_typed.get(key_of(line), line) for line in resolved(hydra.overrides.task, False)}
    choices = resolved(hydra.runtime.choices, False)
    set_by = {key: library.find(*place) for key, place in choices.get(SET_BY, {}).items()}
    with explained({key: file for key, file in set_by.items() if key not in overrides}):
        environment = resolved(hydra.job.env_set)
        with env_override(environment):
            content: Any = without_hydra(config, resolve=True) | dict.fromkeys(displaced(overrides))
    lines, files = list(overrides.values()), choices.get(FILES, {})
    entries = selected_providers(content.get("provider", {}), files, lines, library, set_by.get("provider"))
    complete, paths = with_files_read(content | {"provider": entries})
    try:
        settings = Settings.model_validate(complete)
    except ValidationError as error:
        key, problem = explain(error, Settings)
        origin = _origin(key, library, {*overrides}, choices, set_by, entries)
        raise InputError(f"{origin}: {problem}" if origin else problem) from None
    content["provider"] = {name: {k: v for k, v in entry.items() if k != "_file_"} for name, entry in entries.items()}
    edited = any(key.startswith("recipe.") for key in overrides)
    # The job must be the same when it is composed again alone, later and in another folder.
    overrides |= {key: f"++{key}={spelled(value)}" for key, value in _passing(without_hydra(config, False), content)}
    overrides |= {key: f"{key}={literal(str(path))}" for key, path in paths.items() if key in overrides}
    lines = [*overrides.values(), *(line for line in typed if key_of(line) == "hydra.searchpath")]
    lines += [f"++hydra.job.env_set.{name}={literal(value)}" for name, value in environment.items()]
    if "hydra" in set_by:
        lines.append("hydra.mode=RUN")
    job = Job(
        settings=settings,
        experiment=choices.get("experiment"),
        overrides=tuple(lines),
        config_dir=config_dir,
        folders=library.own,
        config_name=hydra.job.config_name.rpartition(".")[0] or None,
        set_by={key: file for key, file in set_by.items() if key not in overrides},
        environment=environment,
        composed_yaml=yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None),
    )
    providers = dict.fromkeys([*settings.provider, *library.names("provider")])
    return job.with_settings(
        recipe=_honestly_named(settings.recipe, library, choices.get("recipe"), edited),
        cpu_only=tuple(job.choose("cpu_only", "provider", name, providers) for name in settings.cpu_only),
    )


def displaced(typed: Collection[str]) -> list[str]:
    return [other for key in typed for other in _DISPLACES.get(key, ()) if other not in typed]


def resolved(config: Any, resolve: bool = True) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=True)


@contextlib.contextmanager
def explained(set_by: Mapping[str, Path]) -> Iterator[None]:
    """Hydra's and OmegaConf's errors as one line."""
    try:
        with bounded_interpolation():
            yield
    except InputError:
        raise
    except _CONFIG_ERRORS as error:
        cause: Any = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        where = getattr(cause, "full_key", None)
        problem = (str(cause) or type(cause).__name__).replace(":\n", ": ").splitlines()[0]
        if type(error) is KeyError:  # as for a variable in `hydra.job.env_copy`
            problem = f"{error} is not set"
        elif "To append to your config" in str(error) and cause.parent_node is not None:
            known = [key for key in cause.parent_node if not key.startswith("_")]
            where, problem = str(where).rpartition(".")[0], unknown("option", cause.key, known)
            problem += f" (to pass one that its file lacks, write {str(error).rpartition(' use ')[2]})"
            if where == "provider":
                problem = unknown("selected provider", cause.key, known)
            elif where == "hydra.launcher" and not known:
                problem = f"{cause.key} needs a launcher, such as hydra/launcher=slurm"
        file = set_by.get(str(where).partition(".")[0].partition("[")[0])
        raise InputError(": ".join(str(part) for part in (file, where, problem) if part)) from None


def _passing(written: Any, content: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The keys and values that depend on the time, or on the job's place in a sweep."""
    if isinstance(written, dict) and isinstance(content, dict):
        for name in filter(content.__contains__, written):
            yield from _passing(written[name], content[name], f"{key}.{name}".lstrip("."))
    elif "${hydra:" in str(written) or "${now:" in str(written):
        yield key, content


def _origin(
    key: str, library: Library, typed: set[str], choices: dict[str, Any], set_by: dict[str, Path], providers: Any
) -> Path | None:
    """The file that set `key`; None for the command line."""
    if not key or any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in typed - {*GROUPS}):
        return None
    group, inner, *_ = *key.split("."), ""
    experiment = set_by.get(group)
    if group == "provider":
        file = providers.get(inner, {}).get("_file_")
        return library.find(group, file) if file else experiment
    if group not in choices or (experiment and inner in read_yaml(experiment).content.get(group, ())):
        return experiment
    return library.find(group, choices[group])


def _honestly_named(recipe: RecipeConfig, library: Library, choice: str | None, edited: bool) -> RecipeConfig:
    """Mark a recipe that carries the name of a file whose fields it does not have."""
    rivals = {choice} if edited and choice else set()
    if recipe.name != choice and recipe.name in library.names("recipe"):
        rivals.add(recipe.name)
    for rival in rivals:
        with explained({}):
            plain = resolved(compose(f"recipe/{rival}").recipe)
        if plain["name"] == recipe.name and not _is_recipe(plain, recipe):
            fields = recipe.model_dump_json(exclude={"name"}, exclude_defaults=True)
            mark = hashlib.sha256(fields.encode()).hexdigest()[:6]
            return recipe.model_copy(update={"name": f"{recipe.name}+{mark}"})
    return recipe


def _is_recipe(content: dict[str, Any], recipe: RecipeConfig) -> bool:
    try:
        return RecipeConfig.model_validate(content) == recipe
    except ValidationError:
        return False

"""From a command line to validated jobs. Hydra's global state is left alone, so this works inside other programs."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from gemmexp.config.job import Job, Settings, key_of
from gemmexp.config.library import GROUPS, Library
from gemmexp.config.overrides import expand, integer_list, literal
from gemmexp.config.providers import selected_providers
from gemmexp.config.source import PRIMARY, SET_BY, LibrarySource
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


class Composer:
    """Composes jobs from the shipped configs and those in `config_dir`."""

    def __init__(self, config_dir: Path | None = None) -> None:
        self.library = Library(config_dir and config_dir.expanduser().absolute())
        setup_globals()
        Plugins.instance().register(LibrarySource)
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        search_path.append("main", f"{LibrarySource.scheme()}://{self.library.config_dir or ''}")
        search_path.append("schema", "structured://")
        self._loader = ConfigLoaderImpl(search_path)

    def jobs(self, typed: Sequence[str], multirun: bool = False) -> Iterator[Job]:
        for overrides in expand(typed, multirun, self.library, self._loader):
            yield self._job(overrides)

    def _job(self, overrides: tuple[str, ...]) -> Job:
        typed = {key_of(override) for override in overrides}
        content, choices = self._compose(PRIMARY, overrides)
        set_by = {key: self.library.find("experiment", name) for key, name in content.pop(SET_BY, {}).items()}
        for key in typed & _DISPLACES.keys():
            content |= {displaced: None for displaced in _DISPLACES[key] if displaced not in typed}
        entries = selected_providers(content.get("provider", {}), overrides, self.library, set_by.get("provider"))
        content["provider"] = entries
        complete, paths = with_files_read(content)
        try:
            settings = Settings.model_validate(complete)
        except ValidationError as error:
            key, problem = explain(error, Settings)
            origin = self._origin(key, typed, choices, set_by, entries)
            raise InputError(f"{origin}: {problem}" if origin else problem) from None
        for entry in entries.values():
            del entry["_file_"]
        job = Job(
            settings=settings,
            experiment=choices.get("experiment"),
            overrides=tuple(_anchored(override, paths) for override in overrides),
            config_dir=self.library.config_dir,
            set_by={key: file for key, file in set_by.items() if key not in typed},
            composed_yaml=yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None),
        )
        edited = any(key.startswith("recipe.") for key in typed)
        providers = dict.fromkeys([*settings.provider, *self.library.names("provider")])
        return job.with_settings(
            recipe=self._honestly_named(settings.recipe, choices["recipe"], edited),
            cpu_only=tuple(job.choose("cpu_only", "provider", name, providers) for name in settings.cpu_only),
        )

    def _compose(self, name: str, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The resolved config, and the file chosen in each group."""
        try:
            lists = {line: values for line in overrides if (values := integer_list(line))}
            config = self._loader.load_configuration(
                name, [line for line in overrides if line not in lists], RunMode.RUN
            )
            for line, values in lists.items():
                config[key_of(line)] = values
            choices = _resolved(config.hydra.runtime.choices)
            with open_dict(config):
                del config["hydra"]
            return _resolved(config), choices
        except RecursionError:
            origin = self._experiment(overrides) or "the config"
            raise InputError(f"{origin}: its defaults lists include each other in a circle; remove one") from None
        except InputError:
            raise
        except (HydraException, OmegaConfBaseException, ValueError, TypeError) as error:
            if name == PRIMARY:
                self._check_provider_options(overrides)
            cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
            where = getattr(cause, "full_key", None)
            problem = (str(cause) or type(cause).__name__).splitlines()[0]
            file, head = self._experiment(overrides), str(where).partition(".")[0]
            if file and head in read_yaml(file).content and head not in map(key_of, overrides):
                where = f"{file}: {where}"
            raise InputError(f"{where}: {problem}" if where else problem) from None

    def _experiment(self, overrides: Sequence[str]) -> Path | None:
        names = [line.partition("=")[2].strip('"') for line in overrides if key_of(line) == "experiment"]
        return self.library.find("experiment", names[0]) if names else None

    def _check_provider_options(self, overrides: Sequence[str]) -> None:
        """Raise the precise error, if Hydra failed on a provider's option."""
        options = [override for override in overrides if override.startswith("provider.")]
        if not options:
            return
        content, _ = self._compose(PRIMARY, [override for override in overrides if override not in options])
        providers = selected_providers(content.get("provider", {}), options, self.library, None)
        for override in options:
            _, name, *option = key_of(override).split(".")
            known = [key for key in providers[name] if not key.startswith("_")]
            if option and option[0] not in providers[name]:
                problem = unknown("option", option[0], known)
                raise InputError(f"provider.{name}: {problem} (to pass one that its file lacks, write +{override})")

    def _origin(
        self, key: str, typed: set[str], choices: dict[str, Any], set_by: dict[str, Path], providers: dict[str, Any]
    ) -> Path | None:
        """The file that set `key`; None for the command line."""
        if not key or any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in typed - {*GROUPS}):
            return None
        group, inner, *_ = *key.split("."), ""
        experiment = set_by.get(group)
        if group == "provider":
            file = providers.get(inner, {}).get("_file_")
            return self.library.find(group, file) if file else experiment
        if group not in GROUPS[1:] or (experiment and inner in read_yaml(experiment).content.get(group, ())):
            return experiment
        return self.library.find(group, choices[group])

    def _honestly_named(self, recipe: RecipeConfig, choice: str, edited: bool) -> RecipeConfig:
        """Mark a recipe that carries the name of a file whose fields it does not have."""
        rivals = {choice} if edited else set()
        if recipe.name != choice and recipe.name in self.library.names("recipe"):
            rivals.add(recipe.name)
        for rival in rivals:
            plain = self._compose(f"recipe/{rival}", ())[0]["recipe"]
            if plain["name"] == recipe.name and not _is_recipe(plain, recipe):
                fields = recipe.model_dump_json(exclude={"name"}, exclude_defaults=True)
                mark = hashlib.sha256(fields.encode()).hexdigest()[:6]
                return recipe.model_copy(update={"name": f"{recipe.name}+{mark}"})
        return recipe


def _anchored(override: str, paths: dict[str, Path]) -> str:
    """With a file's path made absolute, so that the job can be repeated from any folder."""
    path = paths.get(key_of(override))
    return f"{override.partition('=')[0].lstrip('+')}={literal(str(path))}" if path else override


def _resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _is_recipe(content: dict[str, Any], recipe: RecipeConfig) -> bool:
    try:
        return RecipeConfig.model_validate(content) == recipe
    except ValidationError:
        return False

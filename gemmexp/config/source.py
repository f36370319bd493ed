"""The config source through which Hydra sees a `Library`, each file put in the form that Hydra expects."""

import contextlib
import functools
import pickle
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gemmexp.config.job import Settings
from gemmexp.config.library import GROUPS, SHIPPED, SUFFIXES, Library
from gemmexp.config.yaml_file import read_yaml
from gemmexp.spec.errors import InputError, choose, fold, unknown
from gemmexp.spec.values import fold_keys

PRIMARY = "config"
"""The shipped primary config. A user's is named with its suffix."""
_GLOBAL = "_global_"

# Marks that Hydra merges into hydra.runtime.choices, so that a config says where its parts came from.
SET_BY = "_set_by_"
"""For each key that an experiment or a user's primary config set, the group and name of that file."""
FILES = "_files_"
"""For each provider, the names of the selected files that define it, as keys."""

Content = dict[str, Any]


class LibrarySource(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider=provider, path=path)
        self.library = Library(tuple(Path(unquote(folder)) for folder in self.path.split(":") if folder))

    @staticmethod
    def address(library: Library) -> str:
        return "gemmexp://" + ":".join(quote(str(folder)) for folder in library.own)

    @staticmethod
    def scheme() -> str:
        return "gemmexp"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        own = config_path not in Settings.model_fields and self.library.files(config_path)
        return config_path in ("", *GROUPS) or bool(own)

    def is_config(self, config_path: str) -> bool:
        # Claim every name in our groups, so that a missing file gets `Library.find`'s message and not Hydra's.
        group, _, name = config_path.rpartition("/")
        return (group in ("", *GROUPS) and "_dummy_" not in name) or name in self.library.names(group)

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.rpartition("/")
        path = SHIPPED / f"{PRIMARY}.yaml" if config_path == PRIMARY else self.library.find(group, name)
        file = read_yaml(path)
        content, package = file.content, file.package
        try:
            if group in ("", "experiment") and config_path != PRIMARY:
                content, package = _experiment(content, group, path.stem, self.library), _GLOBAL
            elif group == "provider":
                entries = _providers(_unwrapped(content, group, package), path.stem)
                content, package = (
                    _marked({group: entries}, FILES, {key: {path.stem: True} for key in entries}),
                    _GLOBAL,
                )
            elif group in GROUPS:
                content, package = {"name": path.stem} | fold_keys(_unwrapped(content, group, package)), None
            elif group == "hydra/launcher" and "hydra" not in content:
                content, package = _launcher(content), None
            config = pickle.loads(_as_config(pickle.dumps(content)))
        except (ValueError, OmegaConfBaseException) as error:
            raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header={"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter != ObjectType.GROUP:
            return self.library.names(config_path)
        inside = (
            Path(config_path, path.name) for folder in self.library.own for path in (folder / config_path).glob("*")
        )
        return [path.name for path in inside if self.is_group(str(path))]


@functools.lru_cache(64)
def _as_config(content: bytes) -> bytes:
    """Each job of a sweep loads the same files, and Hydra changes what it is given. Unpickling is the quickest copy."""
    return pickle.dumps(OmegaConf.create(pickle.loads(content)))


def _listed(entries: Any) -> list[Any]:
    return entries if isinstance(entries, list) else [entries] if entries else []


def _marked(content: Content, mark: str, value: Content) -> Content:
    if not isinstance(hydra := content.get("hydra") or {}, dict):
        raise InputError("hydra should be a mapping of Hydra's settings")
    if str(hydra.get("mode")).upper() in RunMode.__members__:
        hydra["mode"] = hydra["mode"].upper()
    return content | {"hydra": hydra | {"runtime": {"choices": {mark: value}}}}


def _unwrapped(content: Content, group: str, package: str | None) -> Content:
    """A file may put its settings under its group's name, with or without a package line."""
    if content.keys() == {group} and isinstance(content[group], dict):
        return content[group]
    if package not in (None, group, "_group_", _GLOBAL):
        raise InputError(f"'# @package {package}' would move these settings out of {group}; remove the line")
    return content


def _launcher(content: Content) -> Any:
    """Its own options beat its base's. `device` is the jobs', not the plugin's: see `launcher_device`."""
    options = OmegaConf.create({"defaults": [each for each in _listed(content.get("defaults")) if each != "_self_"]})
    for key, value in content.items():
        head, dot, rest = key.partition(".")
        if key not in ("defaults", "device"):
            OmegaConf.update(options, f"{fold(head)}{dot}{rest}", value)
    return options


def _providers(content: Content, stem: str) -> Content:
    """Each provider has a top-level key of its own, so that several files can be selected together."""
    if "_target_" in content:
        content = {stem: content}
    if not content:
        raise InputError(f"the file is empty; write '{stem}: {{_target_: my_kernel.Mine}}'")
    for name, entry in content.items():
        if not isinstance(entry, dict) or "_target_" not in entry:
            raise InputError(f"{name} has no _target_; write '{name}: {{_target_: my_kernel.Mine}}'")
    return content


def _experiment(content: Content, home: str, stem: str, library: Library) -> Content:
    """Turn each way of selecting a group into Hydra's `override /group: choice`.

    A user's primary config, whose `home` is "", builds on the shipped one, unless it is a whole job's saved config.
    """
    content = fold_keys(content)
    if not content:
        raise InputError("the file is empty; it should select groups or set keys, as in 'm: [16, 256]'")
    if isinstance(content.get("recipe"), dict):
        if not home and "defaults" not in content and content.keys() >= {*GROUPS[1:]}:
            return content
        raise InputError(
            "recipe: an experiment cannot edit a recipe's fields, since the edit would also apply to a recipe chosen "
            "on the command line; put them in recipe/NAME.yaml and select that"
        )
    if isinstance(options := content.get("provider"), dict):
        content["provider"] = {provider_named(library, name): entry for name, entry in options.items()}
    parents: list[Any] = []
    overrides: list[Any] = []
    choices = {}
    for entry in _listed(content.pop("defaults", None)):
        for key, choice in entry.items() if isinstance(entry, dict) else ():
            group = key.rpartition(" ")[2].strip("/")
            if group == "experiment":
                parents += [_parent(library, group, name) for name in _listed(choice)]
            elif group.startswith("hydra/") or (fold(group) not in GROUPS and library.files(group)):
                (overrides if key.startswith("override") else parents).append({key: choice})
            else:
                choices[choose("group", fold(key).removeprefix("override").strip(" /"), GROUPS[1:])] = choice
        if not isinstance(entry, dict) and entry != "_self_" and (home or str(entry).strip("/") != PRIMARY):
            parents.append(_parent(library, "experiment" if "experiment/" in str(entry) else home, entry))
    if not home and not any(str(parent).endswith(SUFFIXES) for parent in parents):
        parents.insert(0, PRIMARY)
    for group in GROUPS[1:]:
        if group in content and not isinstance(content[group], dict):
            choices[group] = content.pop(group)
    overrides += [{f"override /{group}": select(library, group, choice)} for group, choice in choices.items()]
    marked = _marked(content, SET_BY, {key: [home, stem] for key in content})
    return {"defaults": [*parents, "_self_", *overrides], **marked}


def _parent(library: Library, group: str, name: Any) -> str:
    path = library.find(group, str(name).removeprefix("/").removeprefix("experiment/"))
    return f"/{group}/{path.stem}" if group else path.name


def defined_providers(library: Library) -> list[str]:
    defined: set[str] = set()
    for path in library.files("provider"):
        with contextlib.suppress(InputError):  # A broken file matters only once it is selected.
            file = read_yaml(path)
            defined.update(_providers(_unwrapped(file.content, "provider", file.package), path.stem))
    return sorted(defined)


def is_swept(library: Library, provider: str, option: str) -> bool:
    """Whether a provider's file, an experiment or a primary config lists values for the option in a `_sweep_`."""
    for group in ("provider", "experiment", ""):
        for path in library.files(group):
            with contextlib.suppress(InputError, LookupError, TypeError, AttributeError):
                content = read_yaml(path).content
                entries = {path.stem: content} if "_target_" in content else content.get("provider", content)
                if any(fold(name) == fold(provider) and option in entries[name]["_sweep_"] for name in entries):
                    return True
    return False


def provider_named(library: Library, name: str) -> str:
    """The provider that `name` means in any case of letters, if just one does. Otherwise it is left for validation."""
    matches = [each for each in defined_providers(library) if fold(each) == fold(name)]
    return matches[0] if len(matches) == 1 else name


def select(library: Library, group: str, choice: Any) -> str | list[str]:
    """The exact names of the files that `group=choice` means. Only `provider` takes several."""
    names = choice if isinstance(choice, list) else [choice]
    if any(name is None or isinstance(name, dict | list) for name in names):
        raise InputError(unknown(group, "" if choice is None else str(choice), library.names(group)))
    stems = list(dict.fromkeys(library.find(group, str(name)).stem for name in names))
    if group == "provider":
        return stems
    if len(stems) != 1:
        example = ",".join(stems or library.names(group)[:2])
        raise InputError(f"a job has one {group}; to run several, sweep them: -m {group}={example}")
    return stems[0]

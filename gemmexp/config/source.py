"""The config source through which Hydra sees a `Library`, each file put in the form that Hydra expects."""

import contextlib
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gemmexp.config.library import GROUPS, SHIPPED, Library
from gemmexp.config.yaml_file import read_yaml
from gemmexp.spec.errors import InputError, choose, fold, unknown
from gemmexp.spec.values import fold_keys

PRIMARY = "config"
_GLOBAL = "_global_"

# Marks that Hydra merges along with the settings, so that the result says where its parts came from.
SET_BY = "_set_by_"
"""At the top: for each key that an experiment set, that experiment's name."""
FILES = "_files_"
"""In a provider's entry: the names of the files that define it, as keys."""

Content = dict[str, Any]


class LibrarySource(ConfigSource):
    """Its path is the user's config folder, or empty."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider=provider, path=path)
        self.library = Library(Path(self.path) if self.path else None)

    @staticmethod
    def scheme() -> str:
        return "gemmexp"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", *GROUPS)

    def is_config(self, config_path: str) -> bool:
        # Claim every name in a group, so that a missing file gets `Library.find`'s message and not Hydra's.
        return config_path == PRIMARY or config_path.rpartition("/")[0] in GROUPS

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.rpartition("/")
        path = self.library.find(group, name) if group else SHIPPED / f"{PRIMARY}.yaml"
        file = read_yaml(path)
        content, package = file.content, file.package
        try:
            if group == "experiment":
                content, package = _experiment(content, path.stem, self.library), _GLOBAL
            elif group:
                shape = _providers if group == "provider" else _named
                content, package = shape(_unwrapped(content, group, package), path.stem), None
            config = OmegaConf.create(content)
        except (ValueError, OmegaConfBaseException) as error:
            raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header={"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if not config_path:
            return [*GROUPS] if results_filter == ObjectType.GROUP else [PRIMARY]
        return [] if results_filter == ObjectType.GROUP else self.library.names(config_path)


def _unwrapped(content: Content, group: str, package: str | None) -> Content:
    """A file may put its settings under its group's name, with or without a package line."""
    if content.keys() == {group} and isinstance(content[group], dict):
        return content[group]
    if package not in (None, group, "_group_", _GLOBAL):
        raise InputError(f"'# @package {package}' would move these settings out of {group}; remove the line")
    return content


def _named(content: Content, stem: str) -> Content:
    return {"name": stem} | fold_keys(content)


def _providers(content: Content, stem: str) -> Content:
    """Each provider has a top-level key of its own, so that several files can be selected together."""
    if "_target_" in content:
        content = {stem: content}
    if not content:
        raise InputError(f"the file is empty; write '{stem}: {{_target_: my_kernel.Mine}}'")
    for name, entry in content.items():
        if not isinstance(entry, dict) or "_target_" not in entry:
            raise InputError(f"{name} has no _target_; write '{name}: {{_target_: my_kernel.Mine}}'")
    return {name: entry | {FILES: {stem: True}} for name, entry in content.items()}


def _experiment(content: Content, stem: str, library: Library) -> Content:
    """Turn each way of selecting a group into Hydra's `override /group: choice`."""
    content = fold_keys(content)
    if "hydra" in content:
        raise InputError("hydra: Hydra's own settings are not used; sweep with -m and set output_dir")
    if isinstance(content.get("recipe"), dict):
        raise InputError(
            "recipe: an experiment cannot edit a recipe's fields, since the edit would also apply to a recipe chosen "
            "on the command line; put them in recipe/NAME.yaml and select that"
        )
    if isinstance(options := content.get("provider"), dict):
        content["provider"] = {provider_named(library, name): entry for name, entry in options.items()}
    entries = content.pop("defaults", None) or []
    parents, choices = [], {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict):
            for key, choice in entry.items():
                choices[choose("group", fold(key).removeprefix("override").strip(" /"), GROUPS[1:])] = choice
        elif entry != "_self_":
            parent = str(entry).removeprefix("/").removeprefix("experiment/")
            parents.append(library.find("experiment", parent).stem)
    for group in GROUPS[1:]:
        if group in content and not isinstance(content[group], dict):
            choices[group] = content.pop(group)
    selections = [{f"override /{group}": select(library, group, choice)} for group, choice in choices.items()]
    return {"defaults": [*parents, "_self_", *selections], **content, SET_BY: dict.fromkeys(content, stem)}


def defined_providers(library: Library) -> list[str]:
    defined: set[str] = set()
    for path in library.files("provider"):
        with contextlib.suppress(InputError):  # A broken file matters only once it is selected.
            file = read_yaml(path)
            defined.update(_providers(_unwrapped(file.content, "provider", file.package), path.stem))
    return sorted(defined)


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

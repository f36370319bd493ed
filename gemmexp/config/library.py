"""Where config files are: the shipped ones, and a user's folders laid out the same way."""

import functools
from dataclasses import dataclass
from pathlib import Path

from gemmexp.spec.errors import InputError, choose, fold

GROUPS = ("experiment", "model", "recipe", "provider", "timing")
SUFFIXES = (".yaml", ".yml")

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package in a wheel, beside it in a checkout."""


@dataclass(frozen=True)
class Library:
    """`own` has the folder of `--config-dir`, then those of `hydra.searchpath`."""

    own: tuple[Path, ...] = ()

    @property
    def import_folders(self) -> list[str]:
        return [str(folder) for folder in (*self.own, Path.cwd())]

    @functools.cached_property
    def folders(self) -> list[Path]:
        return list({folder.resolve(): folder for folder in (SHIPPED, *self.own)}.values())

    def files(self, group: str) -> list[Path]:
        """The group "" has the user's primary configs."""
        folders = self.folders if group else self.folders[1:]
        found = (path for folder in folders for path in sorted((folder / group).glob("[!.]*")))
        return [path for path in found if path.suffix.lower() in SUFFIXES and path.is_file()]

    def names(self, group: str) -> list[str]:
        return sorted({path.stem for path in self.files(group)})

    def find(self, group: str, name: str) -> Path:
        """The one file that `name` means in `group`."""
        kind = group or "--config-name"
        if name.lower().endswith(SUFFIXES):
            name = name.rpartition(".")[0]
        if "/" in name:
            place = Path("DIR", group, "NAME.yaml")
            raise InputError(f"{kind} takes a name, not a path: save the file as {place} and add --config-dir DIR")
        try:
            name = choose(kind, name, self.names(group))
        except InputError:
            for stray in self.files(""):
                if fold(stray.stem) == fold(name):
                    raise InputError(f"{stray} belongs in {stray.parent / group}; move it there") from None
            raise
        first, *others = (path for path in self.files(group) if path.stem == name)
        if others:
            rival = f"the built-in {group} {name!r}" if first.is_relative_to(SHIPPED) else str(first)
            raise InputError(f"{others[0]} has the same name as {rival}; rename it")
        return first

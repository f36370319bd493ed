"""Where config files are: the shipped ones, and a user's folder laid out the same way."""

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
    config_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.config_dir is not None and not self.config_dir.is_dir():
            raise InputError(f"--config-dir {self.config_dir} is not a folder")

    @property
    def folders(self) -> tuple[Path, ...]:
        own = self.config_dir is not None and self.config_dir.resolve() != SHIPPED
        return (SHIPPED, self.config_dir) if own and self.config_dir else (SHIPPED,)

    def files(self, group: str) -> list[Path]:
        found = (path for folder in self.folders for path in sorted((folder / group).glob("[!.]*")))
        return [path for path in found if path.suffix.lower() in SUFFIXES and path.is_file()]

    def names(self, group: str) -> list[str]:
        return sorted({path.stem for path in self.files(group)})

    def find(self, group: str, name: str) -> Path:
        """The one file that `name` means in `group`."""
        if name.lower().endswith(SUFFIXES):
            name = name.rpartition(".")[0]
        if "/" in name:
            raise InputError(
                f"{group} takes a name, not a path: save the file as DIR/{group}/NAME.yaml and add --config-dir DIR"
            )
        try:
            name = choose(group, name, self.names(group))
        except InputError:
            for stray in self.files(""):
                if stray.parent != SHIPPED and fold(stray.stem) == fold(name):
                    raise InputError(f"{stray} belongs in {stray.parent / group}; move it there") from None
            raise
        first, *others = (path for path in self.files(group) if path.stem == name)
        if others:
            rival = f"the built-in {group} {name!r}" if first.is_relative_to(SHIPPED) else str(first)
            raise InputError(f"{others[0]} has the same name as {rival}; rename it")
        return first

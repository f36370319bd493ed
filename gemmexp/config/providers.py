"""Which of the entries that Hydra merged under `provider` are selected providers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemmexp.config.job import key_of
from gemmexp.config.library import Library
from gemmexp.config.source import defined_providers
from gemmexp.spec.errors import InputError, unknown


def selected_providers(
    entries: dict[str, Any], files: dict[str, Any], overrides: Sequence[str], library: Library, experiment: Path | None
) -> dict[str, dict[str, Any]]:
    """The entries that have a class, each with the name of its file, or None, as `_file_`.

    An experiment's options for a provider that is not selected leave an entry with no class, which is dropped.
    """
    where = f"{experiment}: " if experiment else ""
    selected = {}
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise InputError(f"{where}provider.{name} should be a mapping of options, as in {name}: {{tile: 64}}")
        if "_target_" in entry:
            first, *others = files.get(name, [None])
            if others:
                paths = " and ".join(str(library.find("provider", file)) for file in (first, *others))
                raise InputError(f"{paths} each define a provider {name!r}; rename one")
            selected[name] = entry | {"_file_": first}
    for override in overrides:
        group, name, option, *_ = *key_of(override).split("."), "", ""
        if group == "provider" and name and not override.startswith("~") and name not in selected:
            raise InputError(f"{key_of(override)}: {unknown('selected provider', name, selected)}")
        if group == "provider" and option and isinstance(sweep := selected.get(name, {}).get("_sweep_"), dict):
            sweep.pop(option, None)  # The command line beats a file's sweep.
    for name in entries.keys() - selected.keys() - {*library.names("provider")}:
        if name not in (defined := defined_providers(library)):
            raise InputError(f"{where}{unknown('provider', name, defined)}")
    return selected

"""Another commit's kernels as a provider, so that they are timed interleaved with today's.

Both commits' packages have the same names, so the other's are imported from a renamed copy in the cache folder.
Its own `gemmexp` provider calls its kernels. Only the classes of the arguments and results are translated.
"""

import dataclasses
import difflib
import functools
import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import gemmexp
from gemmexp.spec.case import Case
from gemmexp_kernels.disk_cache import cache_dir
from gemmexp_kernels.drafts import replacing

_PACKAGES = "gemmexp", "kernels/gemmexp_kernels"
_NAMES = re.compile(rb'\bgemmexp(?!")')
"""Packages, kernels and PyTorch's operators. In quotes it names the cache folder, which the commits share."""


class Earlier(gemmexp.Provider):
    def __init__(self, checkout: str) -> None:
        self._prefix = _renamed_copy(Path(checkout).expanduser())
        self._provider = importlib.import_module(f"{self._prefix}gemmexp.providers.own").Gemmexp()

    def version(self) -> str:
        return f"{self._provider.version()} {self._prefix.strip('_')}"

    def why_not(self, case: Case) -> str | None:
        try:
            return self._provider.why_not(_translated(case, self._prefix))
        except ValueError as error:
            return f"that commit does not have this case: {error}"

    def __getattr__(self, variant: str) -> Callable[[Case, Any], Any]:
        method = getattr(self._provider, variant)

        def prepare(case: Case, inputs: Any) -> Any:
            made = method(_translated(case, self._prefix), _translated(inputs, self._prefix))
            if case.op == "quantize":
                return lambda: _translated(made(), "")
            if isinstance(made, dict):
                return {name: _translated(way, "") for name, way in made.items()}
            return _translated(made, "")

        return prepare


@functools.cache
def _renamed_copy(checkout: Path) -> str:
    """Makes the checkout's packages importable with a prefix to their names, and returns it."""
    sources: dict[Path, bytes] = {}
    for package in (checkout / each for each in _PACKAGES):
        if not package.is_dir():
            raise ValueError(f"{checkout} is no checkout of gemmexp, as it lacks {package.relative_to(checkout)}/")
        files = (file for file in sorted(package.rglob("*.*")) if file.suffix != ".pyc")
        sources |= {file.relative_to(package.parent): file.read_bytes() for file in files}
    prefix, folder = f"at{hashlib.sha256(b''.join(sources.values())).hexdigest()[:8]}_", cache_dir() / "earlier"
    for name, source in sources.items():
        if not (copy := folder / f"{prefix}{name}").exists():
            with replacing(copy) as draft:
                draft.write_bytes(_NAMES.sub(prefix.encode() + rb"\g<0>", source) if name.suffix == ".py" else source)
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    return prefix


def _translated(value: Any, prefix: str) -> Any:
    """With the classes of the packages that have this prefix. Tensors are shared, not copied."""
    kind: type = type(value)
    if kind is tuple:
        return tuple(_translated(each, prefix) for each in value)
    if not (fields := {name: getattr(value, name) for name in _fields(kind)}):
        return value
    known = _fields(twin := _twin(kind, prefix))
    for name, each in fields.items():
        if name not in known and each is not None and each is not False:
            raise ValueError(f"its {kind.__name__} has no {name}")
    return twin(**{name: _translated(each, prefix) for name, each in fields.items() if name in known})


def _fields(kind: type) -> Collection[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return kind.model_fields if issubclass(kind, BaseModel) else getattr(kind, "_fields", ())


@functools.cache
def _twin(kind: type, prefix: str) -> type:
    """The class of the same name. It may have moved, so the nearest module that defines one is taken."""
    home = prefix + kind.__module__[kind.__module__.index("gemmexp") :]
    package = f"{home.partition('.')[0]}."
    found = (vars(module).get(kind.__name__) for name, module in sys.modules.items() if name.startswith(package))
    twins = {each.__module__: each for each in found if isinstance(each, type)}
    return twins[difflib.get_close_matches(home, twins, 1, 0)[0]]

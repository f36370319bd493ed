"""Versions that follow source files, so that rows from before and after an edit differ.

Each is worked out once, since a worker goes on running the code that it imported.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import gemmexp_kernels

_PACKAGE_SOURCES = (".py", ".cu", ".cuh", ".json")
_NAMED_SOURCES = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx", ".cubin")


@functools.cache
def package_hash(package: ModuleType) -> str:
    """Eight hex digits for the names and contents of a package's source files, wherever it is installed."""
    files = {
        str(file.relative_to(folder)): file
        for folder in map(Path, package.__path__)
        for file in folder.rglob("*")
        if file.suffix in _PACKAGE_SOURCES and file.is_file()
    }
    return _hash(part for name in sorted(files) for part in (name.encode(), files[name].read_bytes()))


@functools.cache
def source_version(module: str, *named: str) -> str | None:
    """For a module's file, the user's modules that it imports anywhere in its text, and so on from those.

    A string counts as an import if it names such a module, or a source file beside the module; so do those in `named`.
    """
    try:
        own = Path(sys.modules[module].__file__ or "")
        sources = {module: own.read_bytes()}
    except (KeyError, AttributeError, OSError):
        return None
    waiting = [*_mentions(sources[module], sys.modules[module].__package__, own.parent), *named]
    seen: set[str | Path] = {module}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        with contextlib.suppress(OSError):
            if isinstance(name, Path):
                sources[f"{name.parent.name}/{name.name}"] = name.read_bytes()
            elif name == gemmexp_kernels.__name__:
                sources[name] = package_hash(gemmexp_kernels).encode()
            else:
                waiting.append(name.rpartition(".")[0])
                if (spec := _users_module(name)) and spec.origin:
                    sources[name] = Path(spec.origin).read_bytes()
                    waiting += _mentions(sources[name], spec.parent, Path(spec.origin).parent)
    return f"source-{_hash(sources[name] for name in sorted(sources))}"


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:8]


def _mentions(source: bytes, package: str | None, folder: Path) -> Iterator[str | Path]:
    """What may be a module's name or a source file. A compiled module mentions nothing."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        # Such as a relative import that has no package, in a branch that never runs.
        with contextlib.suppress(ImportError):
            match node:
                case ast.Import(names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module, names, level):
                    parent = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in names)
                case ast.Constant(str(text)) if text.endswith(_NAMED_SOURCES) and text.isprintable():
                    yield folder / text
                case ast.Constant(str(text)):
                    yield importlib.util.resolve_name(text, package)


def _users_module(name: str) -> ModuleSpec | None:
    """Found without importing anything. None for the standard library, installed packages and gemmexp itself."""
    top, *below = parts = name.split(".")
    if not all(map(str.isidentifier, parts)) or top in (*sys.stdlib_module_names, "gemmexp", gemmexp_kernels.__name__):
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A module that was made at run time.
        return None
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    if not places or any(_holds_installed_packages(Path(place).parent) for place in places):
        return None
    for part in below:
        if spec is None or not spec.submodule_search_locations:
            return None
        spec = _submodule(spec, part)
    return spec


def _submodule(package: ModuleSpec, name: str) -> ModuleSpec | None:
    # Given the dotted name, a namespace package would look for its parent among the imported modules.
    if found := PathFinder.find_spec(name, list(package.submodule_search_locations or ())):
        places = found.submodule_search_locations
        found.name, found.submodule_search_locations = f"{package.name}.{name}", None if places is None else [*places]
    return found


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))

"""Hydra's global state, borrowed for one command. All that Hydra and OmegaConf do not document is used here alone."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, env_override
from hydra.experimental.callback import Callback
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from gemmexp.config.library import SHIPPED, Library
from gemmexp.config.source import LibrarySource

_MOST_INTERPOLATIONS, _MOST_CHARACTERS = 3_000, 4_000_000
"""That one job evaluates, and in their values."""
_one_at_a_time = threading.RLock()


class Borrowed(SearchPathPlugin, Callback):
    """Shows Hydra the library, and gives its `${now:}` the values that the jobs were checked with."""

    library: ClassVar[Library | None] = None
    cache: ClassVar[dict[str, Any]] = {}

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.library:
            search_path.prepend("gemmexp", LibrarySource.address(self.library), anchor="main")

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        OmegaConf.set_cache(config, self.cache)

    on_multirun_start = on_run_start


@contextlib.contextmanager
def composing(library: Library) -> Iterator[None]:
    """Hydra's compose API works inside, and a caller that is a Hydra application gets its own state back."""
    with _borrowed(library), hydra.initialize_config_dir(str(SHIPPED), version_base="1.3"):
        yield


def call_main(
    task: Callable[[DictConfig], Any], arguments: Sequence[str], library: Library, cache: dict[str, Any]
) -> None:
    """Run `task` as a Hydra application with this command line. Its errors are raised, not printed."""
    root = logging.getLogger()
    # A launched job unpickles the user's callbacks, so it must find their modules too.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *library.import_folders]))
    with _borrowed(library), env_override({"HYDRA_FULL_ERROR": "1", "PYTHONPATH": path}):
        before = sys.argv, root.handlers[:], root.level
        sys.argv, Borrowed.cache = ["gemmexp", *arguments], cache
        try:
            hydra.main(str(SHIPPED), "config", version_base="1.3")(task)()
        finally:
            sys.argv, root.handlers, level = before
            root.setLevel(level)


@contextlib.contextmanager
def bounded_interpolation() -> Iterator[None]:
    """Nine lines that each refer nine times to the one before would otherwise take hours and gigabytes."""
    resolve, count, characters = Container.resolve_parse_tree, 0, 0

    def counted(container: Container, parse_tree: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal count, characters
        count += parse_tree.getText().count("${")
        characters += len(str(value := resolve(container, parse_tree, *arguments, **options)))
        if count > _MOST_INTERPOLATIONS or characters > _MOST_CHARACTERS:
            raise InterpolationResolutionError("the interpolations are nested too deeply, or expand to too much")
        return value

    with _one_at_a_time, patched(Container, "resolve_parse_tree", counted):
        yield


def without_hydra(config: DictConfig, resolve: bool) -> dict[Any, Any]:
    """As plain values. A masked copy would make `plan` a tenth slower."""
    items = config.items_ex(resolve, keys=[key for key in config if key != "hydra"])
    options: Any = {"resolve": resolve, "throw_on_missing": resolve}
    return {key: OmegaConf.to_container(each, **options) if OmegaConf.is_config(each) else each for key, each in items}


def with_cache(config: DictConfig, cache: dict[str, Any]) -> DictConfig:
    """`OmegaConf.set_cache` would copy it, and each job read the clock anew."""
    config._metadata.resolver_cache = cache
    return config


@contextlib.contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _borrowed(library: Library) -> Iterator[None]:
    kinds: tuple[type, ...] = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    path = [*sys.path, *library.import_folders]
    with _one_at_a_time, patched(Borrowed, "library", library), patched(sys, "path", path):
        Plugins.instance().register(LibrarySource)
        Plugins.instance().register(Borrowed)
        OmegaConf.register_new_resolver("gemmexp.output", _in_output_dir, replace=True)
        theirs = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
        try:
            yield
        finally:
            Singleton._instances = {kind: own for kind, own in Singleton._instances.items() if kind not in kinds}
            Singleton._instances |= theirs


def _in_output_dir(name: str, *, _root_: DictConfig) -> str:
    """Where Hydra's folders go by default. `output_dir` may itself be one of them, and `--cfg hydra` drops it."""
    root: Any = _root_ if "output_dir" in _root_.keys() else cast(DictConfig, HydraConfig.get())._get_root()  # noqa: SIM118
    circular = "${hydra" in str(dict(root.items_ex(resolve=False))["output_dir"])
    return str(Path("outputs" if circular else str(root.output_dir), name).expanduser())

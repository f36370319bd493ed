"""A whole command, composed with Hydra's compose API and validated before Hydra is given it to run."""

import contextlib
import copy
import importlib.resources
import itertools
import math
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hydra import compose
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from gemmexp.config.hydra_state import composing, with_cache, without_hydra
from gemmexp.config.job import Job, key_of
from gemmexp.config.launcher import check_launcher
from gemmexp.config.library import Library
from gemmexp.config.overrides import MOST_JOBS, Exact, exact, parse_override, spelled
from gemmexp.config.source import PRIMARY
from gemmexp.config.validation import explained, job_of
from gemmexp.config.yaml_file import read_yaml
from gemmexp.spec.errors import InputError, fold

_LISTS = ("provider", "variant", "shapes", "layers", "m", "tp", "ep", "groups", "routing", "splits", "device")
_SEARCHPATH = "hydra.searchpath"


@dataclass
class Command:
    """`config` has the settings of Hydra that hold for all of it, and `cache` its values of `${now:}`.

    A sweeper that is `searching` chooses its jobs as it goes, so `jobs` has just one that it might choose.
    """

    overrides: dict[str, Exact]
    multirun: bool
    searching: bool
    library: Library
    config: DictConfig
    cache: dict[str, Any] = field(default_factory=lambda: defaultdict(dict))
    jobs: list[Job] = field(default_factory=list)

    def folder(self, kind: str) -> Path:
        """Hydra's, for a run or a sweep. Refuses now what Hydra would fail on once the runs are recorded."""
        with composing(self.library):
            _, hydra = _as_a_task_gets_it(self.config, 0 if kind == "sweep" else None, self.cache, whole=True)
            with explained(self.jobs[0].set_by), read_write(hydra):
                hydra.sweep.subdir = "."  # A single run has no job number.
                for callback in cast(Any, OmegaConf.to_container(hydra, resolve=True))["callbacks"].values():
                    pkgutil.resolve_name(callback["_target_"])
                return Path(hydra[kind].dir).absolute()

    @property
    def unswept(self) -> list[str]:
        return [each.line for each in self.overrides.values() if not each.swept]

    @property
    def each_job(self) -> Iterator[tuple[str, ...]]:
        return itertools.product(*(each.values[: 1 if self.searching else None] for each in self.overrides.values()))

    @property
    def lines(self) -> list[str]:
        """The overrides for Hydra's command line."""
        lines = [each.line for each in self.overrides.values()]
        if any(each.swept for key, each in self.overrides.items() if key in ("provider", "experiment")):
            # Hydra also composes the command with no sweep in it, and so without the provider that has the option.
            lines = [f"++{line}" if line.startswith("provider.") else line for line in lines]
        # These have the sweeper's `params` too. It would run both, where a key has been respelled.
        respelled = {*(self.config.hydra.sweeper.get("params") or ())} - {line.partition("=")[0] for line in lines}
        return lines + ["hydra.sweeper.params=null"] * bool(self.multirun and respelled)


class Composer:
    """Composes jobs from the shipped configs and those in `config_dir`."""

    def __init__(self, config_dir: Path | None = None, config_name: str | None = None) -> None:
        self._folder = config_dir and config_dir.expanduser().absolute()
        if self._folder and not self._folder.is_dir():
            raise InputError(f"--config-dir {self._folder} is not a folder")
        self.library = Library((self._folder,) if self._folder else ())
        rival = PRIMARY in self.library.names("") and self.library.find("", PRIMARY)
        own = config_name and (rival or Path(config_name).stem != PRIMARY)
        self._primary = self.library.find("", config_name) if config_name and own else None
        if rival and rival != self._primary:
            raise InputError(f"{rival} would be ignored; rename it, or use it with --config-name {PRIMARY}")
        self._name = self._primary.name if self._primary else PRIMARY

    def jobs(self, typed: Sequence[str], multirun: bool = False) -> list[Job]:
        return self.command(typed, multirun).jobs

    def command(self, typed: Sequence[str], multirun: bool = False) -> Command:
        """Of two overrides for one key the later wins, and the command line beats `hydra.sweeper.params`."""
        with explained({}):
            library, searchpath = self._with_searchpath(typed)
        with composing(library):
            overrides = {key_of(each.line): each for each in (exact(text, library) for text in (*typed, *searchpath))}
            # Hydra reads its own settings before it sweeps, so not from an experiment that is swept.
            first = [each.values[0] for each in overrides.values()]
            if "experiment" in overrides and overrides["experiment"].swept:
                first = [line for line in first if key_of(line).startswith("hydra")]
            config = self._compose(first, library)
            with explained({}):
                check_launcher(config.hydra)
                multirun = multirun or config.hydra.mode == RunMode.MULTIRUN
                searching = multirun and not is_basic(config.hydra.sweeper)
                params = config.hydra.sweeper.get("params") if multirun else None
                swept = [exact(f"{key}={value}", library) for key, value in (params or {}).items()]
            overrides = {key_of(each.line): each for each in swept} | overrides
            _check_sweep(overrides, multirun, searching)
            command = Command(overrides, multirun, searching, library, config)
            for number, lines in enumerate(command.each_job):
                own = config if list(lines) == first else self._compose(lines, library)
                task, hydra = _as_a_task_gets_it(own, number if multirun else None, command.cache)
                command.jobs.append(job_of(task, hydra, library, self._folder, command.unswept))
        return command

    def _compose(self, overrides: Sequence[str], library: Library) -> DictConfig:
        try:
            with explained({}):
                return compose(self._name, list(overrides), return_hydra_config=True)
        except RecursionError:
            names = [line.partition("=")[2].strip('"') for line in overrides if key_of(line) == "experiment"]
            origin = library.find("experiment", names[0]) if names else self._primary or "the config"
            raise InputError(f"{origin}: its defaults lists include each other in a circle; remove one") from None

    def _with_searchpath(self, typed: Sequence[str]) -> tuple[Library, list[str]]:
        """The library with the folders of `hydra.searchpath`, and the override that names them from anywhere."""
        values = [parse_override(text).value() for text in typed if fold(key_of(text)) == _SEARCHPATH]
        if self._primary and not values:
            values = [OmegaConf.select(OmegaConf.create(read_yaml(self._primary).content), _SEARCHPATH)]
        if not values or not values[-1]:
            return self.library, []
        if not isinstance(values[-1], Sequence) or isinstance(values[-1], str):
            raise InputError(f"{_SEARCHPATH} takes a list, as in '{_SEARCHPATH}=[file://my/conf]'")
        entries, folders = [], []
        for entry in OmegaConf.create(list(map(str, values[-1]))):
            scheme, _, place = str(entry).rpartition("://")
            if scheme in ("", "file"):
                folders.append(Path(place).absolute())
                entry = f"file://{folders[-1]}"
            elif scheme == "pkg":
                with contextlib.suppress(ImportError):  # Hydra warns of it.
                    folders.append(Path(str(importlib.resources.files(place.replace("/", ".")))))
            entries.append(entry)
        return Library((*self.library.own, *folders)), [f"{_SEARCHPATH}={spelled(entries)}"]


def is_basic(plugin: DictConfig) -> bool:
    return plugin._target_.rpartition(".")[2] in ("BasicLauncher", "BasicSweeper")


def _check_sweep(overrides: dict[str, Exact], multirun: bool, searching: bool) -> None:
    for key, each in overrides.items():
        text, listed = each.line.lstrip("+"), each.line.partition("=")[2]
        if each.swept and not multirun:
            as_list = f", or give one job a list: '{key}=[{listed}]'" if key in _LISTS and "(" not in listed else ""
            raise InputError(f"{text} has several values; add -m to sweep them{as_list}")
        if each.interval and not searching:
            raise InputError(f"{text}: an interval needs hydra/sweeper=optuna; or give a list of values or a range()")
    if not searching and math.prod(len(each.values) for each in overrides.values()) > MOST_JOBS:
        raise InputError(f"the sweep has more than the limit of {MOST_JOBS} jobs; a list such as m=[1,2] is one job")


def _as_a_task_gets_it(config: DictConfig, number: int | None, cache: Any, whole: bool = False) -> tuple[Any, Any]:
    """The job's config and its `hydra` node, which `${hydra:}` reads, with what Hydra fills in as a job starts."""
    if not whole and "${" not in f"{without_hydra(config, resolve=False)}{config.hydra.job.env_set}":
        return config, config.hydra
    task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    config = with_cache(copy.deepcopy(config), cache)
    hydra = config.hydra
    if number is not None:
        hydra.job.id = hydra.job.num = number
    HydraConfig.instance().set_config(config)
    with explained({}), read_write(hydra):
        folder = Path(hydra.run.dir) if number is None else Path(hydra.sweep.dir, hydra.sweep.subdir)
        hydra.runtime.output_dir = str(folder.absolute())
    HydraConfig.instance().set_config(config)
    return with_cache(task, cache), HydraConfig.get()

"""The fastest configs that `gemmexp tune` has measured, in one JSON file for each model of GPU. Without torch."""

import functools
import hashlib
import json
import re
import warnings
from pathlib import Path

from gemmexp_kernels.disk_cache import cache_dir
from gemmexp_kernels.drafts import replacing

Table = dict[str, dict[str, str]]
"""Config ids, by `GemmSpec.kind` and then by `Problem.name`."""

SHIPPED = Path(__file__).with_name("measured")
_BACKENDS = Path(__file__).parents[1] / "backends"


class TableError(ValueError):
    """The file is no table of this GPU and these kernels."""


def file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", gpu.lower()).strip("_") + ".json"


def users_file(gpu: str) -> Path:
    return cache_dir() / "tuned" / file_name(gpu)


def load(gpu: str) -> Table:
    """The user's entries over the shipped ones, which are released with the kernels and so are never stale."""
    table: Table = {}
    for path, sources in ((SHIPPED / file_name(gpu), None), (users_file(gpu), sources_digest())):
        try:
            table = merged(table, read(path, gpu, sources))
        except TableError as error:
            warnings.warn(f"a tuning table is ignored: {error}; `gemmexp tune` makes a new one", stacklevel=1)
    return table


def read(path: Path, gpu: str, sources: str | None) -> Table:
    """Empty if there is no such file. With `sources`, a table that was measured on others is refused."""
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise TableError(f"{path} cannot be read ({error})") from None
    match stored:
        case {"gpu": str(name), "sources": str(digest), "configs": dict(table)} if all(map(_is_ids, table.values())):
            if name != gpu:
                raise TableError(f"{path} was measured on {name!r}, not on {gpu!r}")
            if sources not in (None, digest):
                raise TableError(f"{path} is stale, as the kernels have changed since it was measured")
            return table
    raise TableError(f"{path} does not hold a tuning table")


def write(path: Path, gpu: str, table: Table) -> None:
    """A reader sees the old file or the new one."""
    text = json.dumps({"gpu": gpu, "sources": sources_digest(), "configs": table}, indent=1, sort_keys=True)
    with replacing(path) as draft:
        draft.write_text(text + "\n", "utf-8")


def merged(older: Table, newer: Table) -> Table:
    return {kind: older.get(kind, {}) | newer.get(kind, {}) for kind in older | newer}


@functools.cache
def sources_digest() -> str:
    files = sorted(file for file in _BACKENDS.rglob("*") if file.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _is_ids(entries: object) -> bool:
    return isinstance(entries, dict) and all(isinstance(config, str) for config in entries.values())

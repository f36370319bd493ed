"""The results folder: one Parquet file per run, written whole or not at all."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gemmexp.config.errors import InputError, choose
from gemmexp.results.schema import SCHEMA, Row

_ROWS_PER_GROUP = 4096
_ESSENTIAL = ("schema_version", "run_id", "case_id", "provider", "status")


def publish(rows: Iterable[Row], path: Path, draft: Path) -> None:
    """Write `draft`, then rename it to `path`. With no rows there is no file."""
    rows = iter(rows)
    batch = list(itertools.islice(rows, _ROWS_PER_GROUP))
    if not batch:
        return
    try:
        with draft.open("wb") as file:
            with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
                while batch:
                    writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
                    batch = list(itertools.islice(rows, _ROWS_PER_GROUP))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(*runs: str | os.PathLike[str], output_dir: str | os.PathLike[str] = "outputs") -> pa.Table:
    """The rows of `runs` under today's schema; with none named, of every run in `output_dir`.

    A run is a Parquet file, a folder of them, or, within `output_dir`, a run id, a sweep id or "last".
    """
    output = Path(output_dir).expanduser()
    files = [file for run in runs or [output] for file in _files(run, output)]
    tables = [_read(file) for file in {file.resolve(): file for file in files}.values()]
    return pa.concat_tables(tables) if tables else SCHEMA.empty_table()


def _files(run: str | os.PathLike[str], output: Path) -> list[Path]:
    path = Path(run).expanduser()
    if run != "last" and path.exists():
        return _folder(path) if path.is_dir() else [path]
    if not isinstance(run, str) or path.name != run or path.suffix:
        raise InputError(f"{path} does not exist")
    files = _folder(output) if output.is_dir() else []
    if not files:
        raise InputError(f"there are no results in {output}, so there is no run {run!r}")
    ids: dict[str, list[Path]] = {}
    latest = []
    for file in files:
        table = _read(file, ("run_id", "sweep_id", "timestamp"))
        for column in ("sweep_id", "run_id"):
            for found in pc.unique(table[column]).drop_null().to_pylist():
                ids.setdefault(found, []).append(file)
        if newest := pc.max(table["timestamp"].cast(pa.int64())).as_py():
            latest.append((newest, table["sweep_id"][-1].as_py() or table["run_id"][-1].as_py()))
    return ids[max(latest)[1] if latest and run.casefold() == "last" else choose("run", run, reversed(ids))]


def _folder(folder: Path) -> list[Path]:
    """An output folder stands for the results inside it."""
    if (folder / "results").is_dir():
        folder /= "results"
    return sorted(folder.glob("[!._]*.parquet"))


def _read(path: Path, columns: Sequence[str] = tuple(SCHEMA.names)) -> pa.Table:
    """Columns that the file lacks are null."""
    schema = pa.schema([SCHEMA.field(name) for name in columns])
    try:
        with pq.ParquetFile(path) as file:
            present = set(file.schema_arrow.names)
            if missing := [name for name in _ESSENTIAL if name not in present]:
                raise InputError(f"{path} does not hold gemmexp results: it has no column {missing[0]!r}")
            table = file.read([name for name in columns if name in present])
        arrays = [table[name] if name in present else pa.nulls(len(table)) for name in columns]
        return pa.table(arrays, names=list(columns)).cast(schema)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet results: {str(error).splitlines()[0]}") from None

"""The results folder: one Parquet file per run, written whole or not at all."""

import contextlib
import itertools
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from polars import col

from gemmexp.results.layout import LAST, begun_after
from gemmexp.results.schema import SCHEMA, SCHEMA_VERSION, Row
from gemmexp.spec.canonical import OPTIONS_COLUMNS, stored_options_text
from gemmexp.spec.errors import InputError, choose
from gemmexp_kernels.drafts import replacing

_ROWS_PER_GROUP = 4096
_BYTES_AT_ONCE = 16 << 20
_ESSENTIAL = ("schema_version", "run_id", "case_id", "provider", "status")
_EMPTY = pl.DataFrame(pa.Table.from_batches([], SCHEMA))  # `SCHEMA.empty_table()` would import pandas.


def publish(rows: Iterable[Row], path: Path, draft: Path) -> None:
    """Write `draft`, then rename it to `path`. With no rows there is no file."""
    rows = iter(rows)
    batch = list(itertools.islice(rows, _ROWS_PER_GROUP))
    if not batch:
        return
    with replacing(path, draft), draft.open("wb") as file:
        with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
            while batch:
                writer.write_table(pa.Table.from_pylist(batch, SCHEMA))
                batch = list(itertools.islice(rows, _ROWS_PER_GROUP))
        file.flush()
        os.fsync(file.fileno())


def load(*runs: str | os.PathLike[str], output_dir: str | os.PathLike[str] = "outputs") -> pa.Table:
    """The rows of `runs` under today's schema; with none named, of every run in `output_dir`.

    A run is a Parquet file, a folder of them, or, within `output_dir`, a run id, a sweep id or "last".
    """
    tables = [_read(file, SCHEMA.names) for file in find(runs, output_dir)]
    return pa.concat_tables(tables) if tables else SCHEMA.empty_table()


def find(runs: Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str]) -> list[Path]:
    """The files that `load` reads, each once."""
    output = Path(output_dir).expanduser()
    files = [file for run in runs or [output] for file in _files(run, output)]
    return list({os.path.realpath(file): file for file in files}.values())


def read_frame(files: Sequence[Path], columns: Sequence[str], needed: Collection[Path] = ()) -> pl.DataFrame:
    """A file that cannot be read is named on stderr and left out, unless it is `needed`."""
    parts = _scanned(files, ["schema_version", *columns], needed)
    frame = pl.concat([part.select(columns) for part in (_compact(_EMPTY), *parts)], rechunk=False)
    return frame.with_columns(frame.drop("samples_us", strict=False).rechunk())


def frame_of(table: pa.Table, columns: Sequence[str]) -> pl.DataFrame:
    return _compact(pl.DataFrame(_conformed(table, columns, "the table")))


def _compact(frame: pl.DataFrame) -> pl.DataFrame:
    """Samples can outweigh all else, and a report only asks which of two is larger by a percent."""
    return frame.rechunk().with_columns(
        col(pl.String).cast(pl.Categorical),
        col(pl.Datetime("us", "UTC")).cast(pl.Int64),
        col(pl.List(pl.Float64)).cast(pl.List(pl.Float32)),
    )


def _scanned(files: Sequence[Path], columns: Sequence[str], needed: Collection[Path]) -> Iterator[pl.DataFrame]:
    """Compact, and with the column `file`. Two batches are read at once, since each has steps that use one core."""
    starts = itertools.accumulate((file.stat().st_size if file.exists() else 0 for file in files), initial=0)
    groups = itertools.groupby(zip(files, starts, strict=False), lambda pair: pair[1] // _BYTES_AT_ONCE)
    batches = [[file for file, _ in group] for _, group in groups]
    with ThreadPoolExecutor(2) as threads:
        frames = list(threads.map(lambda batch: _at_once(batch, columns), batches))
    for batch, frame in zip(batches, frames, strict=True):
        if frame is not None:
            yield frame
            continue
        for file in batch:
            try:
                yield _compact(pl.DataFrame(_read(file, columns)).with_columns(file=pl.lit(str(file.absolute()))))
            except InputError as error:
                if file in needed:
                    raise
                print(f"gemmexp: left out: {error}", file=sys.stderr)


def _at_once(files: Sequence[Path], columns: Sequence[str]) -> pl.DataFrame | None:
    """None unless all the files are sound, and as this release writes them."""
    paths = [file.absolute() for file in files]
    try:
        scan = pl.scan_parquet(
            paths, glob=False, hive_partitioning=False, use_statistics=False, include_file_paths="file"
        )
        frame = scan.select(*columns, "file").collect()
        later = "schema_version" in columns and (frame["schema_version"].cast(pl.Int64) > SCHEMA_VERSION).any()
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None
    if later or frame.dtypes[:-1] != _EMPTY.select(columns).dtypes:
        return None
    frame = _compact(frame)
    options = ((name, text) for name in OPTIONS_COLUMNS.keys() & columns for text in frame[name].unique().drop_nulls())
    return frame if all(stored_options_text(name, text) == text for name, text in options) else None


def _files(run: str | os.PathLike[str], output: Path) -> list[Path]:
    path = Path(run).expanduser()
    if run != "last" and path.exists():
        return _folder(path) if path.is_dir() else [path]
    if not isinstance(run, str) or path.name != run or path.suffix:
        raise InputError(f"{path} does not exist")
    files = {str(file.absolute()): file for file in (_folder(output) if output.is_dir() else [])}
    ids: dict[str, dict[Path, None]] = {}
    latest = []
    named = [file for file in files.values() if file.stem == run]
    for part in _scanned(list(files.values()), ("run_id", "sweep_id", "timestamp"), named):
        ends = part.group_by("file", "sweep_id", "run_id", maintain_order=True).agg(col("timestamp").max())
        for file, sweep_id, run_id, newest in ends.iter_rows():
            for found in filter(None, (sweep_id, run_id)):
                ids.setdefault(found, {})[files[file]] = None
            latest += [(newest, sweep_id or run_id)] if newest else []
    if not ids:
        raise InputError(f"there are no results in {output}, so there is no run {run!r}")
    if not latest or run.casefold() not in LAST:
        return list(ids[choose("run", run, reversed(ids))])
    newest, name = max(latest)
    if later := begun_after(newest, output, ids):
        raise InputError(f"the last command, {later}, has no results yet; resume it, or name a run such as {name}")
    return list(ids[name])


def _folder(folder: Path) -> list[Path]:
    """An output folder stands for the results inside it."""
    if (folder / "results").is_dir():
        folder /= "results"
    return sorted(folder.glob("[!._]*.parquet"), key=str)


def _read(path: Path, columns: Sequence[str]) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            present = set(file.schema_arrow.names)
            if missing := [name for name in _ESSENTIAL if name not in present]:
                raise InputError(f"{path} does not hold gemmexp results: it has no column {missing[0]!r}")
            table = file.read([name for name in columns if name in present])
            table.validate(full=True)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet results: {str(error).splitlines()[0]}") from None
    with contextlib.suppress(KeyError, TypeError, pa.ArrowException):
        if (version := pc.max(table["schema_version"]).as_py()) > SCHEMA_VERSION:
            later = f"{path} has schema_version {version}, and this release writes {SCHEMA_VERSION}"
            print(f"gemmexp: {later}; its rows may be misread, so upgrade gemmexp", file=sys.stderr)
    return _conformed(table, columns, path)


def _conformed(table: pa.Table, columns: Sequence[str], source: object) -> pa.Table:
    """Absent columns are null, and options are in today's form. Other libraries write results back in other types."""
    arrays, present = [], set(table.column_names)
    for name in columns:
        kind = SCHEMA.field(name).type
        column = table[name] if name in present else pa.nulls(len(table), kind)
        try:
            if column.type != kind:
                column = pa.nulls(len(table), kind) if column.null_count == len(table) else column.cast(kind)
        except pa.ArrowException:
            raise InputError(f"column {name!r} of {source} holds {column.type} values that are not {kind}") from None
        if name in OPTIONS_COLUMNS:
            stored = column.unique().drop_null()
            today = pa.array([stored_options_text(name, text) for text in stored.to_pylist()], kind)
            column = column if today == stored else today.take(pc.index_in(column, stored))
        arrays.append(column)
    return pa.table(arrays, names=list(columns))

"""The results folder: one Parquet file per run, written whole or not at all."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gemmexp.results.layout import begun_after
from gemmexp.results.schema import SCHEMA, Row
from gemmexp.spec.canonical import OPTIONS_COLUMNS, stored_options_text
from gemmexp.spec.errors import InputError, choose

_ROWS_PER_GROUP = 4096
_READERS = min(4, os.cpu_count() or 1)
_SMALL_FILE_BYTES = 256 << 10
_SMALL_FILES_AT_ONCE = 32
_COMPACT_TEXT = pa.dictionary(pa.int32(), pa.string())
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
    tables = [_read(file) for file in find(runs, output_dir)]
    return pa.concat_tables(tables) if tables else SCHEMA.empty_table()


def find(runs: Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str]) -> list[Path]:
    """The files that `load` reads, each once."""
    output = Path(output_dir).expanduser()
    files = [file for run in runs or [output] for file in _files(run, output)]
    return list({file.resolve(): file for file in files}.values())


def load_compact(files: Sequence[Path], columns: Sequence[str]) -> pa.Table:
    """These columns in one chunk each, with text dictionary-encoded, which takes a tenth of the memory."""
    with ThreadPoolExecutor(_READERS) as pool:
        tables = list(pool.map(lambda batch: _read_compact(batch, columns), _batches(files)))
    return pa.concat_tables(tables).combine_chunks()


def stream_samples(files: Sequence[Path]) -> Iterator[pa.Array]:
    """The column `samples_us`, a few thousand rows at a time. It can outweigh all the others together."""
    pieces = _joined(_sample_pieces(files))
    with ThreadPoolExecutor(1) as pool:  # The next piece is decoded while the caller works on this one.
        coming = pool.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = pool.submit(next, pieces, None)
            yield piece


def _batches(files: Sequence[Path]) -> Iterator[list[Path]]:
    """In order: each large file by itself, and small ones together."""
    for small, group in itertools.groupby(files, _is_small):
        while batch := list(itertools.islice(group, _SMALL_FILES_AT_ONCE if small else 1)):
            yield batch


def _is_small(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size < _SMALL_FILE_BYTES
    return False


def _read_compact(batch: Sequence[Path], columns: Sequence[str]) -> pa.Table:
    """A dictionary for each column of each small file would cost more than reading it."""
    if len(batch) == 1:
        return _read(batch[0], columns, compact=True)
    table = pa.concat_tables([_read(file, columns) for file in batch]).combine_chunks()
    encoded = [column.dictionary_encode() if column.type == pa.string() else column for column in table.columns]
    return pa.table(encoded, names=table.column_names)


def _joined(pieces: Iterable[pa.Array]) -> Iterator[pa.Array]:
    held: list[pa.Array] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= _ROWS_PER_GROUP:
            yield held[0] if len(held) == 1 else pa.concat_arrays(held)
            held = []
    if held:
        yield pa.concat_arrays(held)


def _sample_pieces(files: Sequence[Path]) -> Iterator[pa.Array]:
    kind = SCHEMA.field("samples_us").type
    for path in files:
        with _opened(path) as (file, present):
            if "samples_us" not in present:
                yield pa.nulls(file.metadata.num_rows, kind)
                continue
            for batch in file.iter_batches(_ROWS_PER_GROUP, columns=["samples_us"], use_threads=False):
                yield batch.column(0).cast(kind)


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
    if not latest or run.casefold() != "last":
        return ids[choose("run", run, reversed(ids))]
    newest, name = max(latest)
    if later := begun_after(newest, output, ids):
        raise InputError(f"the last command, {later}, has no results yet; resume it, or name a run such as {name}")
    return ids[name]


def _folder(folder: Path) -> list[Path]:
    """An output folder stands for the results inside it."""
    if (folder / "results").is_dir():
        folder /= "results"
    return sorted(folder.glob("[!._]*.parquet"))


def _read(path: Path, columns: Sequence[str] = tuple(SCHEMA.names), compact: bool = False) -> pa.Table:
    """Columns that the file lacks are null."""
    with _opened(path) as (file, present):
        wanted = [name for name in columns if name in present]
        if compact:
            with pq.ParquetFile(path, metadata=file.metadata, read_dictionary=wanted, pre_buffer=False) as encoded:
                table = encoded.read(wanted, use_threads=False)
        else:
            table = file.read(wanted, use_threads=not _is_small(path))
    schema = _schema(tuple(columns), compact)
    if table.schema == schema:
        return _with_canonical_options(table.replace_schema_metadata())
    arrays = []
    for name, stored in zip(columns, schema.types, strict=True):
        kind = SCHEMA.field(name).type
        column = table[name] if name in present else pa.nulls(len(table), stored)
        try:
            arrays.append(column if column.type == stored else _converted(column, kind, stored))
        except pa.ArrowException:
            raise InputError(f"column {name!r} of {path} holds {column.type} values that are not {kind}") from None
    return _with_canonical_options(pa.table(arrays, names=list(columns)))


def _with_canonical_options(table: pa.Table) -> pa.Table:
    for name in OPTIONS_COLUMNS.keys() & table.column_names:
        stored = table[name].unique().drop_null().cast(pa.string())
        today = pa.array([stored_options_text(name, text) for text in stored.to_pylist()], pa.string())
        if today != stored:
            column = today.take(pc.index_in(table[name].cast(pa.string()), stored)).cast(table[name].type)
            table = table.set_column(table.column_names.index(name), name, column)
    return table


@functools.cache
def _schema(columns: tuple[str, ...], compact: bool) -> pa.Schema:
    fields = (SCHEMA.field(name) for name in columns)
    return pa.schema(each.with_type(_COMPACT_TEXT) if compact and each.type == pa.string() else each for each in fields)


def _converted(column: pa.ChunkedArray, kind: pa.DataType, stored: pa.DataType) -> pa.ChunkedArray:
    """Other libraries write the results back with types of their own, above all for an empty column."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), stored)])
    column = column.cast(kind)
    return column if stored == kind else column.dictionary_encode()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[pq.ParquetFile, set[str]]]:
    """The file and the names of its columns."""
    try:
        # One read of a small file is cheaper than one for each column, above all on a network.
        source = pa.BufferReader(path.read_bytes()) if _is_small(path) else path
        with pq.ParquetFile(source, pre_buffer=False) as file:
            present = set(file.schema_arrow.names)
            if missing := [name for name in _ESSENTIAL if name not in present]:
                raise InputError(f"{path} does not hold gemmexp results: it has no column {missing[0]!r}")
            yield file, present
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet results: {str(error).splitlines()[0]}") from None

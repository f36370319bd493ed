"""Sections as CSV and JSON, written a batch at a time."""

import json
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gemmexp.results.columns import decoded, mapped

_BATCH_ROWS = 16384
_FORMULA = r"^(\s*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}]|[\t\r\n])"


def write_csv(table: pa.Table, file: BinaryIO) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    table = pa.table([_defused(column) for column in table.columns], names=table.column_names)
    with pyarrow.csv.CSVWriter(file, decoded(table.slice(0, 0)).schema) as writer:
        for batch in _batches(table):
            writer.write_table(decoded(batch))


def write_json(sections: Mapping[str, pa.Table], file: BinaryIO) -> None:
    """One object with a list of objects for each section."""
    file.write(b"{")
    for index, (name, table) in enumerate(sections.items()):
        file.write(f"{',' if index else ''}\n{json.dumps(name)}: [".encode())
        for number, batch in enumerate(_batches(table)):
            file.write(b",\n" if number else b"\n")
            file.write(_objects(batch))
        file.write(b"\n]")
    file.write(b"\n}\n")


def _batches(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))


def _defused(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    if pa.types.is_dictionary(column.type):
        array = column.combine_chunks()
        return pa.DictionaryArray.from_arrays(array.indices, _defused(array.dictionary))
    return pc.replace_substring_regex(column, _FORMULA, r"'\1") if pa.types.is_string(column.type) else column


def _objects(batch: pa.Table) -> pa.Buffer:
    parts: list[str | pa.Array] = []
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        if pa.types.is_dictionary(column.type) or pa.types.is_string(column.type):
            column = mapped(column, json.dumps)
        elif pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_finite(column), column, None)  # JSON proper has no NaN or Infinity.
        parts += [f"{', ' if parts else '{'}{json.dumps(name)}: ", column.cast(pa.string()).fill_null("null")]
    lines = pa.chunked_array(pc.binary_join_element_wise(*parts, "}", "")).combine_chunks()
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), ",\n")[0].as_buffer()

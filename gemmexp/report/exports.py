"""Sections as CSV and JSON, written a batch at a time."""

import io
import json
from collections.abc import Mapping
from typing import BinaryIO

import polars as pl
import pyarrow.csv
from polars import col

_BATCH_ROWS = 32768
_FORMULA = r"^(\s*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}]|[\t\n])"
_CONTROLS = [*range(9), *range(11, 32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {chr(code): repr(chr(code))[1:-1] for code in _CONTROLS}
"""For all that a terminal or an editor would obey, but tabs and line feeds."""


def write_csv(table: pl.DataFrame, file: BinaryIO) -> None:
    """Control characters are spelled out, and what a spreadsheet would take for a formula gets an apostrophe."""
    texts = [name for name, kind in table.schema.items() if kind in (pl.String, pl.Categorical)]
    cells = [col(name).cast(pl.String) for name in texts]
    for index, name in enumerate(texts):
        values = table[name].unique().drop_nulls().cast(pl.String)
        safe = values.str.replace_many(_ESCAPES).str.replace(_FORMULA, "'$1")
        if (risky := values != safe).any():
            cells[index] = cells[index].replace(values.filter(risky), safe.filter(risky))
    with pyarrow.csv.CSVWriter(file, table.clear().with_columns(cells).to_arrow().schema) as writer:
        for batch in table.iter_slices(_BATCH_ROWS):
            writer.write_table(batch.with_columns(cells).to_arrow())


def write_json(sections: Mapping[str, pl.DataFrame], file: BinaryIO) -> None:
    """One object with a list of objects for each section. NaN and Infinity, which JSON proper lacks, become null."""
    file.write(b"{")
    for index, (name, table) in enumerate(sections.items()):
        file.write(f"{',' if index else ''}\n{json.dumps(name)}: [".encode())
        for number, batch in enumerate(table.iter_slices(_BATCH_ROWS)):
            file.write(b",\n" if number else b"\n")
            batch.write_ndjson(lines := io.BytesIO())
            file.write(memoryview(lines.getvalue().replace(b"\n", b",\n"))[:-2])
        file.write(b"\n]")
    file.write(b"\n}\n")

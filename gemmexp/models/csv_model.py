"""A list of weight shapes, as spreadsheets and people save it."""

import csv
import io
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmexp.models.catalog import Catalog, Layer, numbered
from gemmexp.models.csv_numbers import grouping_marks, is_comment, whole_number
from gemmexp.models.tunableop import is_tunableop, read_tunableop
from gemmexp.spec.errors import InputError, fold
from gemmexp.spec.text_file import read_text
from gemmexp.spec.values import MOST_CASES, MOST_GROUPS, is_printable

_DELIMITERS = ",;\t| "
_LINES_ABOVE_HEADER = 100
_NUMBERS = {"n": "N", "k": "K", "m": "M", "count": "count", "batch": "batch"}
_SYNONYMS = {"layer": "name", "layer_name": "name", "layer_count": "count", "counts": "count"}
_SYNONYMS |= dict.fromkeys(("b", "batches", "batch_size", "batch_count", "batchsize", "batchcount"), "batch")


@dataclass(frozen=True)
class _Record:
    """`cells` has the columns that are not empty."""

    line: int
    cells: dict[str, str]


def read_csv(path: Path, name: str | None) -> Catalog:
    """Rows that differ only in M are one layer. Otherwise a repeated name is numbered, so that no row is lost."""
    lines = read_text(path, "CSV file", most_mb=16).split("\n")
    if is_tunableop(lines[:_LINES_ABOVE_HEADER]):
        return read_tunableop(path, lines, name or path.stem)
    start, delimiter = _find_header(path, lines)
    records = list(itertools.islice(_records(path, lines, start, delimiter), MOST_CASES + 1))
    if not records:
        raise InputError(f"{path} has no shapes below its header on line {start + 1}")
    if len(records) > MOST_CASES:
        raise InputError(f"{path} has more shapes than the limit of {MOST_CASES:,} cases")
    grouping = grouping_marks((each.cells.get(column, "") for each in records for column in _NUMBERS), delimiter)
    repeats: Counter[tuple[object, ...]] = Counter()
    found: dict[tuple[str, int, int, int, int, bool, int], list[int]] = {}
    for record in records:
        sizes = _sizes(path, record, grouping)
        if (batch := sizes.get("batch", 1)) > MOST_GROUPS:
            raise InputError(f"{path}, line {record.line}: a batch of {batch} is more than the limit of {MOST_GROUPS}")
        label = record.cells.get("name", f"{sizes['n']}x{sizes['k']}" + f" batch {batch}" * (batch > 1))
        if not is_printable(label):
            raise InputError(f"{path}, line {record.line}: the name {reprlib.repr(label)} has a control character")
        layer, m = (label, sizes["n"], sizes["k"], sizes.get("count", 1), batch, "m" in sizes), sizes.get("m", 0)
        repeats[layer, m] += 1
        found.setdefault((*layer, repeats[layer, m]), []).append(m)
    names = numbered([label for label, *_ in found], " #")
    layers = {
        label: Layer(n=n, k=k, count=count, batch=batch, m=tuple(values) if has_m else None)
        for label, ((_, n, k, count, batch, has_m, _), values) in zip(names, found.items(), strict=True)
    }
    return Catalog(name=name or path.stem, layers=layers)


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    """The index of the first line that names N and K, and the delimiter under which it does."""
    candidates = itertools.islice(((index, line) for index, line in enumerate(lines) if line), _LINES_ABOVE_HEADER)
    headers = [
        (index, delimiter)
        for index, line in candidates
        for delimiter in _DELIMITERS
        if len(line) < csv.field_size_limit() and _is_header(next(_reader(line, delimiter)))
    ]
    if not headers:
        raise InputError(f"{path} has no header with the columns N and K; begin it with a line such as name,N,K")
    # A title may mention N and K between spaces, so those delimit only if nothing else does.
    return next((header for header in headers if header[1] != " "), headers[-1])


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _column(heading: str) -> str:
    """Reads `# N (out features)` as `n`."""
    return fold(re.sub(r"[(\[].*", "", heading).strip("#*`'\ufeff ")).replace(" ", "_")


def _is_header(cells: Sequence[str]) -> bool:
    return {"n", "k"} <= {_column(cell) for cell in cells if not cell.isdigit()}


def _columns(where: str, header: Sequence[str]) -> dict[str, int]:
    """The position of each column that means something here."""
    names = [_column(cell) for cell in header]
    if "a" in names:  # Then A and B are the operands, and their columns hold types or layouts.
        names = ["" if name == "b" else name for name in names]
    names = [name if _SYNONYMS.get(name) in names else _SYNONYMS.get(name, name) for name in names]
    known = [name for name in names if name == "name" or name in _NUMBERS]
    if twice := next((name for name in known if known.count(name) > 1), None):
        raise InputError(f"{where}: two columns are called {_NUMBERS.get(twice, twice)}; rename or remove one")
    return {name: names.index(name) for name in known}


def _records(path: Path, lines: Sequence[str], start: int, delimiter: str) -> Iterator[_Record]:
    columns: dict[str, int] = {}
    width, after_gap = 0, False
    for line, cells in _rows(path, lines, start, delimiter):
        where, filled = f"{path}, line {line}", [cell for cell in cells if cell.strip("-:=+ ")]
        if _is_header(cells):
            columns, width = _columns(where, cells), max(index for index, cell in enumerate(cells) if cell) + 1
        elif filled:
            named = {name: cells[index] for name, index in columns.items() if cells[index : index + 1] > [""]}
            if _is_remark(filled, named, set_apart=after_gap or len(cells) == 1):
                continue
            if any(cell[:1].isdigit() for cell in cells[width:]):
                raise InputError(
                    f"{where}: there are more numbers than the header has columns; "
                    "write numbers without thousands separators, or in quotes"
                )
            if delimiter == "," and (halves := _split_number(cells, columns)):
                raise InputError(
                    f"{where}: {','.join(halves)} may be one number; write {''.join(halves)}, "
                    f"or {halves[0]}.0,{halves[1]} if they are two"
                )
            yield _Record(line, named)
        after_gap = not filled


def _split_number(cells: Sequence[str], columns: dict[str, int]) -> tuple[str, str] | None:
    """An unquoted 6,144 fits a row that leaves a later column out. It is a likely size, and 6 an unlikely N or K."""
    last = max(columns["n"], columns["k"])
    if any(cells[last + 1 : last + 2]):
        for first, rest in (cells[columns[name] : columns[name] + 2] for name in "nk"):
            grouped = re.fullmatch(r"\d{1,3},[1-9]\d\d", f"{first},{rest}")
            if grouped and int(first) % 16 and not int(first + rest) % 64:
                return first, rest
    return None


def _rows(path: Path, lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells with their white space tidied."""
    body = [line.strip().removeprefix("# ") if delimiter == " " else line for line in lines[start : start + 1]]
    body += [line.strip() if delimiter == " " else line for line in lines[start + 1 :]]
    # The quote on the last line closes one that was left open, which would otherwise swallow the rest unnoticed.
    reader, line = _reader("\n".join([*body, '"']), delimiter), start + 1
    try:
        for cells in reader:
            if reader.line_num > len(body):
                if line <= len(lines):
                    raise InputError(f"{path}, line {line}: a quote is never closed")
                return
            yield line, [" ".join(cell.split()) for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from None


def _is_remark(filled: Sequence[str], named: dict[str, str], set_apart: bool) -> bool:
    """A comment, a total, or a note with no numbers that stands apart from the table."""
    if is_comment(filled[0]) and not (filled[0] == named.get("name") and re.match(r"#\d", filled[0])):
        return True
    if re.fullmatch(r"(grand |sub)?totals?:?", filled[0], re.IGNORECASE):
        return True
    return set_apart and len(filled) == 1 and not re.search(r"\d[,;\t|] *\d|^[\d ]+$|\d +\d+$", filled[0])


def _sizes(path: Path, record: _Record, grouping: str) -> dict[str, int]:
    sizes = {}
    for column, heading in _NUMBERS.items():
        if cell := record.cells.get(column):
            try:
                sizes[column] = whole_number(cell, grouping)
            except ValueError as error:
                raise InputError(f"{path}, line {record.line}: {heading}: {reprlib.repr(cell)} {error}") from None
        elif column in ("n", "k"):
            raise InputError(f"{path}, line {record.line}: {heading} is empty; fill it in, or start the line with #")
    return sizes

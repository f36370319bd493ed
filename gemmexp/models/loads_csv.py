"""Expert loads in a table: a row for each layer, or with the columns expert and count, a row for each expert."""

import csv
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable

from gemmexp.models.csv_numbers import grouping_marks, is_comment, whole_number
from gemmexp.spec.errors import fold
from gemmexp.spec.values import MOST_GROUPS

_LAYER = ("layer", "layer_id", "layer_idx", "layer_index", "block")
_EXPERT = ("expert", "expert_id", "expert_idx", "expert_index")
_COUNT = ("count", "counts", "load", "tokens", "num_tokens", "token_count", "rows")
_NUMBER = re.compile(r"[-+]?[\d.][\d.,' eE+-]*")
_DELIMITERS = "\t;, "

Rows = list[list[str]]


def loads_in_csv(text: str) -> list[list[float]]:
    lines = [line for line in text.splitlines() if line.strip(_DELIMITERS + "`") and not is_comment(line.strip())]
    delimiter = next((each for each in _DELIMITERS if 2 * sum(each in x.strip() for x in lines) >= len(lines)), ",")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    header, rows = _header_and_body([row for row in rows if any(row) and not fold(row[0]).startswith("total")])
    grouping = grouping_marks((cell for row in rows for cell in row), delimiter)

    def load(cell: str) -> float:
        if re.fullmatch(r"[1-9]\d?\d?([,.' ]\d{3})+", cell) and (delimiter == ";" or "." not in cell):
            try:
                return whole_number(cell, grouping)
            except ValueError as error:
                raise ValueError(f"{reprlib.repr(cell)} {error}") from None
        if not _NUMBER.fullmatch(cell):
            raise ValueError(f"{reprlib.repr(cell)} is not a number of tokens")
        return float(cell.replace(",", "."))

    layer, expert, count = (next((x for x in each if x in header), None) for each in (_LAYER, _EXPERT, _COUNT))
    if expert and not count:
        raise ValueError(f"it has the column {expert}, but none of {', '.join(_COUNT)}")
    if expert and count:
        return _by_expert([dict(zip(header, row, strict=False)) for row in rows], layer, expert, count, load)
    numbered = {index(name): place for place, name in enumerate(header) if re.fullmatch(r"(e(xp(ert)?)?_?)?\d+", name)}
    if numbered and sorted(numbered) != list(range(min(numbered), max(numbered) + 1)):
        raise ValueError("its header skips an expert")
    if (layer or numbered) and _has_numbers_beyond(len(header), rows):
        raise ValueError("its header has fewer columns than its rows; if that line is a title, begin it with #")
    others = [
        place for place in range(max(map(len, rows), default=0)) if header[place : place + 1] not in ([layer], [""])
    ]
    places = [numbered[each] for each in sorted(numbered)] or [
        x for x in others if any(any(r[x : x + 1]) for r in rows)
    ]
    table = [[load("".join(row[place : place + 1])) for place in places] for row in rows]
    return [[row[0] for row in table]] if len(places) == 1 else table


def index(key: str) -> int:
    """The number in 3, layer_3 or model.layers.3.mlp."""
    digits = re.findall(r"\d+", key.removesuffix(".0"))
    if len(digits) != 1 or len(digits[0]) > 5 or int(digits[0]) >= 4 * MOST_GROUPS:
        raise ValueError(f"{reprlib.repr(key)} is not the number of a layer or an expert")
    return int(digits[0])


def _header_and_body(rows: Rows) -> tuple[list[str], Rows]:
    """A header may number the experts, as pandas does, with or without a column for the layer or an unnamed index."""
    names = [[fold(cell).replace(" ", "_") for cell in row] for row in rows]
    start = 0
    for number, row in enumerate(names):
        if {*_LAYER, *_EXPERT} & {*row} or row[:3] in (["", "0", "1"], ["", "0"]):
            return row, rows[number + 1 :]
        if start == number < len(rows) - 1 and _counts_up(list(filter(None, row))):
            return [cell and str(int(float(cell))) for cell in row], rows[number + 1 :]
        if start == number and not any(map(_NUMBER.fullmatch, rows[number])):
            start += 1
    header, body = names[start - 1] if start else [], rows[start:]
    named = [place for place, name in enumerate(header) if name]
    # A spreadsheet pads a title to the table's width, which would leave the other columns unnamed.
    is_title = len(named) == 1 and _has_numbers_beyond(named[0] + 1, body)
    if is_title or not header:
        header = [""] if _counts_up([row[0] for row in body if len(row) > 1]) else []
    return header, body


def _counts_up(cells: list[str]) -> bool:
    """0, 1, 2 and so on are labels. Just 0 and 1 may well be loads."""
    try:
        return len(cells) > 2 and list(map(float, cells)) == list(range(len(cells)))
    except ValueError:
        return False


def _has_numbers_beyond(columns: int, rows: Rows) -> bool:
    return any(_NUMBER.fullmatch(cell) for row in rows for cell in row[columns:])


def _by_expert(
    records: list[dict[str, str]], layer: str | None, expert: str, count: str, load: Callable[[str], float]
) -> list[list[float]]:
    """An expert with no row got no tokens, and several rows of one add up."""
    found: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for cells in records:
        found[index(cells.get(layer, "")) if layer else 0][index(cells.get(expert, ""))] += load(cells.get(count, ""))
    experts = range(max((max(loads) for loads in found.values()), default=0) + 1)
    return [[found[each][one] for one in experts] if each in found else [] for each in range(max(found, default=0) + 1)]

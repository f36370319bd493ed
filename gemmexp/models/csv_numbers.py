"""Whole numbers as spreadsheets write them, in any locale."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from gemmexp.spec.values import LARGEST_SIZE

_LONGEST = 40
_ALWAYS_GROUPING = " '\N{RIGHT SINGLE QUOTATION MARK}_"


def is_comment(text: str) -> bool:
    """A spreadsheet's errors, such as #REF!, begin like one."""
    return text.startswith("#") and not re.match(r"#(N/A|NAME\?|[A-Z/0]+!)", text)


def grouping_marks(cells: Iterable[str], delimiter: str) -> str:
    """Which of the comma and the point separate thousands in a file with these numeric cells.

    Semicolons are the sign of a locale with decimal commas, so there some cell must prove it, as 4.096 does and
    32.000 does not. Elsewhere the comma groups, unless a cell such as 4096,000 shows otherwise.
    """
    marked = {cell for cell in cells if not cell.isdigit()}

    def any_cell(pattern: str) -> bool:
        return any(re.fullmatch(pattern, cell) for cell in marked)

    if delimiter == ";":
        return "".join(mark for mark in ",." if any_cell(rf"[1-9]\d?\d?(?![{mark}]000$)([{mark}]\d{{3}})+([.,]00?)?"))
    return "" if any_cell(r"\d{4,},000") else ","


def whole_number(cell: str, grouping: str) -> int:
    """Raises ValueError with what is wrong, worded to follow the cell."""
    # Spreadsheets keep a number as text behind an apostrophe, or as the formula ="4096".
    text = re.sub(r"""^'|^="(.*)"$|^\+""", r"\1", unicodedata.normalize("NFKC", cell))
    if len(text) > _LONGEST:
        raise ValueError("is not a whole number")
    if re.fullmatch(r"0\d+", text):
        raise ValueError("is ambiguous: it has a leading zero, as the tail of an unquoted 4,096 would")
    if grouped := re.fullmatch(r"[1-9]\d?\d?(\D)\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?", text):
        if grouped[1] in _ALWAYS_GROUPING + grouping or text.count(grouped[1]) > 1 or grouped[2]:
            text = text.replace(grouped[1], "") if grouped[1] in _ALWAYS_GROUPING + ",." else text
        elif grouped[1] in ",.":
            raise ValueError(f"is ambiguous: {grouped[1]!r} may mark thousands or decimals; write plain digits")
    plain = re.fullmatch(r"(\d+(?:[.,]\d*)?)([eE]\+?\d\d?)?", text)
    value = Decimal(text.replace(",", ".")) if plain else None
    if plain is None or value is None or value != value.to_integral_value() or value < 1:
        raise ValueError("is not a whole number of at least 1")
    if value > LARGEST_SIZE:
        raise ValueError("is too large; sizes must be below 2^31")
    if plain[2] and sum(map(str.isdigit, plain[1])) < len(str(int(value))):
        raise ValueError("is ambiguous: the spreadsheet may have rounded it; write plain digits")
    return int(value)

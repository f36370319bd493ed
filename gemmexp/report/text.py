"""How cases and numbers are written for people. Whatever came from a user stays plain text."""

import json
import math
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TextIO

from rich.cells import cell_len
from rich.console import Console

from gemmexp.planning.routing import imbalance
from gemmexp.results.schema import Row, option_names
from gemmexp.spec.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_LOG_WIDTH = 200

DETAILS = ("microbatches", "out_dtype", "grad_dtype", "data", "seed")
"""Case columns that are said once above a table, unless they vary within it."""


def make_console(stderr: bool = False, file: TextIO | None = None) -> Console:
    """With no terminal the page is wide, so that a log has one fact a line."""
    console = Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (console.is_terminal or console.is_jupyter or "COLUMNS" in os.environ):
        console.width = _LOG_WIDTH
    return console


def plain(text: str) -> str:
    """`text` on one line, with no character that a terminal would obey."""
    text = " ".join(text.split())
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def aligned(lines: Sequence[Sequence[str]], numeric: Sequence[bool]) -> list[str]:
    """Cells padded into columns, numbers to the right. This is many times faster than rich's table."""
    columns = []
    for cells, right in zip(zip(*lines, strict=True), numeric, strict=True):
        widest = max(widths := list(map(cell_len, cells)))
        pads = (" " * (widest - width) for width in widths)
        columns.append([pad + cell if right else cell + pad for cell, pad in zip(cells, pads, strict=True)])
    return list(map("  ".join, zip(*columns, strict=True)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def figure(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, one decimal from 1 to 1000, and no exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), int(abs(value) < 1000))
    return f"{value:.{decimals}f}"


def amount(value: float | None) -> str:
    return "" if value is None else figure(value) if value >= 1e-4 else error(value)


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"


class OptionNames:
    """Names a provider, recipe or timing policy, with those of its options that vary in a table."""

    def __init__(self, table: "pl.DataFrame", column: str) -> None:
        self._columns = column, f"{column}_options"
        names = option_names(table.select(self._columns).unique(maintain_order=True).rows(), self._columns[1])
        self.names = {pair: plain(name) for pair, name in names.items()}

    def __call__(self, row: Row) -> str:
        return self.names.get((row[self._columns[0]], row[self._columns[1]])) or plain(row[self._columns[0]] or "")


def work(case: Row) -> str:
    """What a case does, from its case columns."""
    sizes = " ".join(f"{size}={case[size]}" for size in ("m", "n", "k") if case[size] is not None)
    return plain(f"{case['variant']} {case['recipe']} {case['layer']} {sizes}")


def setting(case: Row, varying: Collection[str] = ()) -> str:
    """The rest of a case: its experts and their imbalance, its parallel sizes, and the columns in `varying`."""
    parts = [counted(case["tokens"], "token")] if case["tokens"] not in (None, case["m"]) else []
    parts += [counted(case["groups"], "expert")] if case["groups"] else []
    parts += [f"{size}={case[size]}" for size in ("tp", "ep") if case[size] not in (None, 1)]
    if case["splits"] and case["groups"] != 1:
        parts += [case["routing"] or "given splits", f"imbalance {_imbalance(case['splits']):.2f}"]
    if case["bias"]:
        parts.append("bias")
    return plain(", ".join(parts + [f"{name}={case[name]}" for name in varying if case[name] is not None]))


def _imbalance(splits: str) -> float:
    try:
        return imbalance(json.loads(splits))
    except (ValueError, TypeError, ZeroDivisionError):
        raise InputError(f"the results' column 'splits' should hold each expert's rows, not {splits[:60]!r}") from None

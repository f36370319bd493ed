"""How cases and numbers are written for people. Whatever came from a user stays plain text."""

import json
import math
import os
from collections.abc import Collection

from rich.console import Console

from gemmexp.planning.routing import imbalance
from gemmexp.results.schema import Row

_LOG_WIDTH = 200

DETAILS = ("microbatches", "out_dtype", "grad_dtype", "data", "seed")
"""Case columns that are said once above a table, unless they vary within it."""


def make_console(stderr: bool = False) -> Console:
    """With no terminal the page is wide, so that a log has one fact a line."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not (console.is_terminal or console.is_jupyter or "COLUMNS" in os.environ):
        console.width = _LOG_WIDTH
    return console


def plain(text: str) -> str:
    """`text` on one line, with no character that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(text.split()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, one decimal from 1 to 1000, and no exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), int(abs(value) < 1000))
    return f"{value:.{decimals}f}"


def work(case: Row) -> str:
    """What a case does, from its case columns."""
    sizes = " ".join(f"{size}={case[size]}" for size in ("m", "n", "k") if case[size] is not None)
    return plain(f"{case['variant']} {case['recipe']} {case['layer']} {sizes}")


def setting(case: Row, varying: Collection[str] = ()) -> str:
    """The rest of a case: its experts and their imbalance, its parallel sizes, and the columns in `varying`."""
    parts = [counted(case["groups"], "expert")] if case["groups"] else []
    parts += [f"{size}={case[size]}" for size in ("tp", "ep") if case[size] not in (None, 1)]
    if case["splits"] and case["groups"] != 1:
        parts += [case["routing"] or "given splits", f"imbalance {imbalance(json.loads(case['splits'])):.2f}"]
    if case["bias"]:
        parts.append("bias")
    return plain(", ".join(parts + [f"{name}={case[name]}" for name in varying if case[name] is not None]))

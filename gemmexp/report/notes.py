"""The reasons and warnings of a table's rows, gathered below it so that each is said once."""

import json
import re
from dataclasses import dataclass, field

import polars as pl
from polars import col
from rich.table import Table

from gemmexp.planning.sizes import SHRUNK
from gemmexp.report.text import counted, plain
from gemmexp.results.frames import distinct
from gemmexp.results.schema import FAILURES, Row

_LONGEST_NOTE = 600
_MOST_CHANGES = 12
_NUMBER = re.compile(r"\b\d[\d.]*(e[-+]?\d+)?")


@dataclass
class _Note:
    number: int
    kind: str
    text: str
    providers: dict[str, None] = field(default_factory=dict)
    rows: int = 0
    varies: bool = False


class Notes:
    """Notes that differ only in their numbers count as one, and the first stands for them all."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, str], _Note] = {}

    def add(self, row: Row, times: int = 1) -> list[int]:
        """The numbers of this row's notes."""
        said = [] if row["status"] == "ok" else [(row["status"], row["reason"] or "")]
        if row["status"] == "ok":
            said += [("warning", line) for line in (row["warnings"] or "").splitlines() if not line.startswith(SHRUNK)]
        numbers = []
        for kind, text in said:
            note = self._notes.setdefault((kind, _NUMBER.sub("0", text)), _Note(len(self._notes) + 1, kind, text))
            note.providers[str(row["provider"])] = None
            note.rows += times
            note.varies |= text != note.text
            numbers.append(note.number)
        return numbers

    def table(self) -> Table:
        table = Table.grid(padding=(0, 1))
        table.add_column(justify="right", no_wrap=True)
        table.add_column(overflow="fold")
        for note in self._notes.values():
            rows = counted(note.rows, "row") + (", such as" if note.varies else "")
            line = plain(f"{', '.join(note.providers)}: {note.kind} ({rows}): {shortened(note.text)}")
            table.add_row(f"[{note.number}]", line, style="red" if note.kind in FAILURES else None)
        return table

    def frame(self) -> pl.DataFrame:
        lines = [(", ".join(note.providers), note.kind, note.rows, note.text) for note in self._notes.values()]
        return pl.DataFrame(lines, {"providers": str, "kind": str, "rows": int, "example": str}, orient="row")


def gathered(table: pl.DataFrame) -> pl.DataFrame:
    """The notes of a table of any size."""
    texts = col("reason", "warnings")
    said = table.group_by("provider", "status", texts, maintain_order=True).len()
    patterns = texts.cast(pl.String).str.replace_all(_NUMBER.pattern, "0").name.suffix("_pattern")
    kinds = said.group_by("provider", "status", patterns, maintain_order=True).agg(texts.first(), pl.sum("len"))
    notes = Notes()
    for row in kinds.iter_rows(named=True):
        notes.add(row, row["len"])
    return notes.frame()


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_NOTE else f"{text[:_LONGEST_NOTE]}..."


def shrinking(table: pl.DataFrame) -> str | None:
    """A sentence that says how sizes were shrunk, if any were."""
    found = map(json.loads, table["shrinking"].unique(maintain_order=True).drop_nulls())
    changes = list(dict.fromkeys(f"{name} {pair[0]} -> {pair[1]}" for sizes in found for name, pair in sizes.items()))
    shown = ", ".join(changes[:_MOST_CHANGES]) + (" and more" if len(changes) > _MOST_CHANGES else "")
    return plain(f"{SHRUNK[0].upper()}{SHRUNK[1:]}: {shown}.") if changes else None


def mixed_versions(table: pl.DataFrame) -> str | None:
    """A sentence that names the providers that changed within a run, as when one was edited before a resume."""
    known = distinct(table, "provider", "run_id", "python", "provider_version").filter(col("provider_version") != "")
    versions = known.group_by("provider", "run_id", "python", maintain_order=True).all()
    mixed = [f"{name} in {run} ({', '.join(found)})" for name, run, _, found in versions.rows() if len(found) > 1]
    return shortened(plain(f"One run has rows from several versions of {'; '.join(mixed)}.")) if mixed else None

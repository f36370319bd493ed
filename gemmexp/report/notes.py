"""The reasons and warnings of a table's rows, gathered below it so that each is said once."""

import re
from dataclasses import dataclass, field

from rich.table import Table

from gemmexp.planning.sizes import SHRUNK
from gemmexp.report.text import counted, plain
from gemmexp.results.schema import FAILURES, Row

_LONGEST_NOTE = 600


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

    def add(self, row: Row) -> list[int]:
        """The numbers of this row's notes."""
        said = [] if row["status"] == "ok" else [(row["status"], row["reason"] or "")]
        if row["status"] == "ok":
            said += [("warning", line) for line in (row["warnings"] or "").splitlines() if not line.startswith(SHRUNK)]
        numbers = []
        for kind, text in said:
            key = kind, re.sub(r"\b\d[\d.]*(e[-+]?\d+)?", "0", text)
            note = self._notes.setdefault(key, _Note(len(self._notes) + 1, kind, text))
            note.providers[row["provider"]] = None
            note.rows += 1
            note.varies |= text != note.text
            numbers.append(note.number)
        return numbers

    def table(self) -> Table:
        table = Table.grid(padding=(0, 1))
        table.add_column(justify="right", no_wrap=True)
        table.add_column(overflow="fold")
        for note in self._notes.values():
            text = note.text if len(note.text) <= _LONGEST_NOTE else f"{note.text[:_LONGEST_NOTE]}..."
            rows = counted(note.rows, "row") + (", such as" if note.varies else "")
            line = plain(f"{', '.join(note.providers)}: {note.kind} ({rows}): {text}")
            table.add_row(f"[{note.number}]", line, style="red" if note.kind in FAILURES else None)
        return table

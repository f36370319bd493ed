"""The reasons and warnings of a table's rows, gathered below it so that each is said once."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.table import Table

from gemmexp.planning.sizes import SHRUNK
from gemmexp.report.text import counted, plain
from gemmexp.results.columns import distinct, distinct_rows, firsts, group_ids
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

    def as_arrow(self) -> pa.Table:
        notes = self._notes.values()
        return pa.table(
            {
                "providers": pa.array([", ".join(note.providers) for note in notes], pa.string()),
                "kind": pa.array([note.kind for note in notes], pa.string()),
                "rows": pa.array([note.rows for note in notes], pa.int64()),
                "example": pa.array([note.text for note in notes], pa.string()),
            }
        )


def gathered(table: pa.Table) -> pa.Table:
    """The notes of a table of any size."""
    table = table.select(["provider", "status", "reason", "warnings"])
    patterns = {}
    for name in ("reason", "warnings"):
        values, codes = distinct(table[name])
        patterns[name] = pc.replace_substring_regex(values, _NUMBER.pattern, "0").dictionary_encode().take(codes)
    ids = group_ids(pa.table(patterns), list(patterns), group_ids(table, ("provider", "status")))
    notes = Notes()
    for row, times in zip(table.take(firsts(ids)).to_pylist(), np.bincount(ids), strict=True):
        notes.add(row, int(times))
    return notes.as_arrow()


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_NOTE else f"{text[:_LONGEST_NOTE]}..."


def shrinking(table: pa.Table) -> str | None:
    """A sentence that says how sizes were shrunk, if any were."""
    values, codes = distinct(table["warnings"])
    lines = pc.list_flatten(pc.split_pattern(values.take(np.flatnonzero(np.bincount(codes))), "\n"))
    shrunk = pc.unique(lines.filter(pc.starts_with(lines, SHRUNK))).to_pylist()
    changes = list(dict.fromkeys(part for line in shrunk for part in line.removeprefix(f"{SHRUNK}: ").split(", ")))
    shown = ", ".join(changes[:_MOST_CHANGES]) + (" and more" if len(changes) > _MOST_CHANGES else "")
    return plain(f"{SHRUNK[0].upper()}{SHRUNK[1:]}: {shown}.") if shrunk else None


def mixed_versions(table: pa.Table) -> str | None:
    """A sentence that names the providers that changed within a run, as when one was edited before a resume."""
    versions: dict[tuple[str, str], list[str]] = {}
    for row in distinct_rows(table, ["run_id", "provider", "provider_version"]):
        if row["provider_version"]:
            versions.setdefault((row["provider"], row["run_id"]), []).append(row["provider_version"])
    mixed = [f"{name} in {run} ({', '.join(found)})" for (name, run), found in versions.items() if len(found) > 1]
    return shortened(plain(f"One run has rows from several versions of {'; '.join(mixed)}.")) if mixed else None

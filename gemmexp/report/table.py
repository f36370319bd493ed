"""Results as a table that fits 80 columns: each case is a caption, and its providers are the rows under it."""

import json
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from gemmexp.planning.sizes import SHRUNK
from gemmexp.report.notes import Notes
from gemmexp.report.text import DETAILS, figure, plain, setting, work
from gemmexp.results.ranking import leaders
from gemmexp.results.schema import FAILURES, Row

_SECTION = ("device", "timing", "timing_options")
_SHAPE = ("op", "variant", "layer", "m", "n", "k", "splits", "tp", "ep")
_HEADINGS = {"time (us)": 11, "TFLOP/s": 8, "speedup": 7, "kernel err": 10, "format err": 10}
_VERDICT_WIDTH = 12
_LEGEND = (
    "Times are medians, and speedup is over the baseline, PyTorch's 16-bit call. Errors are relative L2: the kernel's "
    "against the exact product of its operands, the format's against the unquantized product."
)


def print_results(table: pa.Table, console: Console) -> None:
    """Device models and timing policies are never compared, so each gets a section of its own."""
    notes = Notes()
    sections = _grouped(table, _SECTION)
    for indices in sections:
        for part in _Section(table.take(indices), notes, console.width, len(sections) > 1).parts():
            console.print(part)
    console.print(notes.table())
    console.print(_LEGEND, style="dim", width=min(console.width, 120))


class _Section:
    def __init__(self, table: pa.Table, notes: Notes, page_width: int, has_siblings: bool) -> None:
        self._table, self._notes, self._has_siblings = table, notes, has_siblings
        self._details = {name: pc.unique(table[name]).drop_null().to_pylist() for name in DETAILS}
        self._varying = [name for name, values in self._details.items() if len(values) > 1]
        self._options: dict[str, list[dict[str, object]]] = {}
        entrants = table.group_by(["provider", "provider_options"]).aggregate([]).to_pylist()
        for entrant in entrants:
            self._options.setdefault(entrant["provider"], []).append(json.loads(entrant["provider_options"] or "{}"))
        others = sum(_HEADINGS.values()) + _VERDICT_WIDTH + len(_HEADINGS) + 3
        longest = max(len("provider"), *(cell_len(self._name(entrant)) for entrant in entrants))
        self._name_width = max(min(longest, page_width - others), 4)
        self._width = min(self._name_width + others, page_width)
        self._page_width = page_width

    def parts(self) -> Iterator[RenderableType]:
        yield Text(self._title(), style="bold")
        lines = pc.list_flatten(pc.split_pattern(pc.unique(self._table["warnings"]), "\n")).to_pylist()
        if shrunk := sorted({line.removeprefix(f"{SHRUNK}: ") for line in lines if line.startswith(SHRUNK)}):
            changes = dict.fromkeys(change for line in shrunk for change in line.split(", "))
            yield Text(plain(f"{SHRUNK[0].upper()}{SHRUNK[1:]}: {', '.join(changes)}."), style="yellow")
        header = self._grid()
        header.add_row("", "provider", *_HEADINGS, "", style="bold")
        rule = Table.grid()
        rule.add_column(width=self._width)
        rule.add_row(Rule(style="dim"))
        yield Group("", header, rule)
        for rows in self._cases():
            yield Group(self._caption(rows[0]), self._providers(rows), "")

    def _title(self) -> str:
        first = self._table.slice(0, 1).to_pylist()[0]
        timing = f"{first['timing']} {first['timing_options']}" if self._has_siblings else first["timing"]
        constant = [f"{name}={values[0]}" for name, values in self._details.items() if len(values) == 1]
        return f"{plain(str(first['device']))}\n{plain(', '.join([f'timing={timing}', *constant]))}"

    def _cases(self) -> Iterator[list[Row]]:
        """The rows of each case and run. A sweep's runs of one shape come together."""
        for indices in _grouped(self._table, _SHAPE):
            cases: dict[tuple[str, str], list[Row]] = {}
            for row in pa.concat_tables(self._table.slice(index, 1) for index in indices).to_pylist():
                cases.setdefault((row["run_id"], row["case_id"]), []).append(row)
            repeated = len({case_id for _, case_id in cases}) < len(cases)
            for rows in cases.values():
                yield [row | {"repeated": repeated} for row in rows]

    def _caption(self, case: Row) -> Text:
        what, rest = work(case), setting(case, [*self._varying, *["run_id"] * case["repeated"]])
        gap = "  " if cell_len(what + rest) + 2 <= self._page_width else "\n"
        return Text.assemble((what, "bold cyan"), (gap + rest if rest else "", "cyan"))

    def _providers(self, rows: Sequence[Row]) -> Table:
        grid = self._grid()
        leading = [row["provider"] for row in leaders(rows)]
        for row in rows:
            marks = "".join(f"[{number}]" for number in self._notes.add(row))
            if row["status"] == "unavailable" and any(other["status"] != "unavailable" for other in rows):
                continue  # That is a fact about the machine, which the note states once.
            verdict = "" if row["provider"] not in leading else "winner" if len(leading) == 1 else "tie"
            style = "red" if row["status"] in FAILURES else "dim" if row["status"] != "ok" else ""
            remarks = " ".join(filter(None, (verdict, "emulated" if row["emulated"] else "", marks)))
            grid.add_row("", self._name(row), *_figures(row), remarks, style="bold green" if verdict else style)
        return grid

    def _grid(self) -> Table:
        grid = Table(box=None, show_header=False, padding=(0, 1, 0, 0), pad_edge=False)
        grid.add_column(width=1)
        grid.add_column(width=self._name_width, overflow="fold")
        for width in _HEADINGS.values():
            grid.add_column(width=width, justify="right", overflow="fold")
        grid.add_column(overflow="fold")
        return grid

    def _name(self, row: Row) -> str:
        """The provider, with those of its options that vary in this table."""
        own, every = json.loads(row["provider_options"] or "{}"), self._options[row["provider"]]
        swept = [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in every)]
        return plain(" ".join([row["provider"], *swept]))


def _figures(row: Row) -> list[str]:
    errors = [
        "" if row[name] is None else f"{row[name]:.1e}" if row[name] else "0"
        for name in ("kernel_rel_l2", "format_rel_l2")
    ]
    if row["status"] != "ok":
        return [row["status"], "", "", *errors]
    rate = "" if row["tflops"] is None else figure(row["tflops"]) if row["tflops"] >= 1e-4 else f"{row['tflops']:.1e}"
    return [figure(row["median_us"]), rate, "" if row["speedup"] is None else f"{row['speedup']:.2f}x", *errors]


def _grouped(table: pa.Table, columns: Sequence[str]) -> list[list[int]]:
    """The indices of the rows that agree in `columns`, in order of first appearance."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, key in enumerate(zip(*(table[name].to_pylist() for name in columns), strict=True)):
        groups.setdefault(key, []).append(index)
    return list(groups.values())

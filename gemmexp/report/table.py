"""Results as a table that fits 80 columns: each case is a caption, and its providers are the rows under it.

Lines are padded here, since rich takes milliseconds to lay out each small table.
"""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from polars import col
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from gemmexp.planning.ops import OPS
from gemmexp.report.notes import Notes, mixed_versions, shrinking
from gemmexp.report.sections import Report
from gemmexp.report.terminal import print_summaries
from gemmexp.report.text import DETAILS, OptionNames, amount, error, plain, ratio, setting, work
from gemmexp.results.frames import KIND, among, annotated, first_of, in_extra
from gemmexp.results.models import QUANTIZES
from gemmexp.results.ranking import CANDIDATE, COLUMNS, FORMAT_ERRORS, LABELS, OWN_VERDICT, ranking
from gemmexp.results.schema import FAILURES, Row
from gemmexp.results.store import frame_of

_SECTION = ("device", "timing", "timing_options", "quantizes", "moves")
_MOVES_ONLY = among("variant", *(name for op in OPS.values() for name, each in op.variants.items() if not each.flops))
_SHAPE = ("op", "variant", "layer", "m", "n", "k", "splits", "tp", "ep")
_REMARKS_WIDTH = 12

_Line = tuple[str, str]
"""Text and its style."""


@dataclass(frozen=True)
class _Figure:
    heading: str
    width: int
    column: str
    write: Callable[..., str]


_TIME, _SPEEDUP = _Figure("time (us)", 11, "median_us", amount), _Figure("speedup", 7, "speedup", ratio)
_BANDWIDTH, _KERNEL_ERROR = _Figure("GB/s", 8, "gb_per_s", amount), _Figure("kernel err", 10, "kernel_rel_l2", error)
_GEMM = (
    *(_TIME, _Figure("TFLOP/s", 8, "tflops", amount), _SPEEDUP),
    *(_KERNEL_ERROR, _Figure("format err", 10, "format_rel_l2", error)),
)
_QUANTIZER = (_TIME, _BANDWIDTH, _SPEEDUP, _Figure("max error", 9, "format_max_abs", error))
_ROUTING = (_TIME, _BANDWIDTH, _SPEEDUP, _KERNEL_ERROR)
_ORIENTATIONS = _Figure("orientations", 12, "orientations", lambda text: text or "")
_GEMM_LEGEND = (
    "Times are medians, and speedup is over the baseline, PyTorch's 16-bit call. Errors are relative L2: the kernel's "
    "against the exact product of its operands, the format's against the unquantized product."
)
_QUANTIZER_LEGEND = (
    "A quantizer's time is the median, and its speedup is over the baseline, PyTorch's bare cast. Its error is the "
    "largest absolute one after decoding."
)


def print_results(table: pa.Table, console: Console) -> None:
    report = Report(ranking(annotated(frame_of(table, COLUMNS))))
    print_ranking(report.ranking, console)
    print_summaries(report, console)


def print_ranking(table: pl.DataFrame, console: Console, whole: bool = False) -> None:
    """Device models and timing policies are never compared, so each gets a section of its own."""
    table = table.with_columns(
        quantizes=QUANTIZES,
        moves=_MOVES_ONLY,
        orientations=in_extra("orientations_agree").replace({"true": "agree", "false": "differ"}),
        verdict=OWN_VERDICT,
        superseded=~col("current") & among("status", "ok", *FAILURES),
    )
    if not whole and table["by_block"].any():
        table = _without_repeats(table)
    notes, timings, quantizes = Notes(), OptionNames(table, "timing"), table["quantizes"]
    for section in table.partition_by(_SECTION):
        lines = _Section(section, notes, console.width).lines(timings)
        segments = [part for text, style in lines for part in (Segment(text, Style.parse(style)), Segment.line())]
        console.print(Segments(segments), crop=False)
    console.print(notes.table())
    for legend, applies in ((_GEMM_LEGEND, ~quantizes), (_QUANTIZER_LEGEND, quantizes)):
        if applies.any():
            console.print(legend, style="dim", width=min(console.width, 120))


def _without_repeats(table: pl.DataFrame) -> pl.DataFrame:
    """Blocks that share a timing become one, with the worst of their errors."""
    keys = ("comparison", *LABELS, "run_id", *CANDIDATE, "is_baseline")
    blocks = col("name").n_unique().over("comparison", *LABELS)
    table = table.with_columns(name="layer", layer=KIND)
    shown = table.with_columns(
        col(FORMAT_ERRORS).max().over(keys),
        place=col("place").min().over("comparison", *LABELS),
        layer=pl.when(blocks > 1).then(pl.format("{} (worst of {})", "layer", blocks)).otherwise("name"),
    )
    return shown.filter(table.select(pl.struct(keys).is_first_distinct()).to_series())


class _Section:
    def __init__(self, table: pl.DataFrame, notes: Notes, page_width: int) -> None:
        self._table, self._notes, self._page_width = table, notes, page_width
        self._details = {name: table[name].unique().drop_nulls().to_list() for name in (*DETAILS, "model")}
        self._varying = [name for name, values in self._details.items() if len(values) > 1]
        self._name, self._recipe = OptionNames(table, "provider"), OptionNames(table, "recipe")
        quantizes, moves = table["quantizes"][0], table["moves"][0]
        self._figures: Sequence[_Figure] = _QUANTIZER if quantizes else _ROUTING if moves else _GEMM
        if table["orientations"].count():
            self._figures = (*self._figures, _ORIENTATIONS)
        others = sum(figure.width + 1 for figure in self._figures) + _REMARKS_WIDTH + 3
        longest = max(map(cell_len, ["provider", *self._name.names.values()]))
        self._name_width = max(min(longest, page_width - others), 4)
        self._width = min(self._name_width + others, page_width)

    def lines(self, timings: OptionNames) -> Iterator[_Line]:
        table = self._table
        # A sweep's runs of one shape come together, and the layers that stay 16-bit come last.
        rows = table.sort("keeps_16_bits", first_of(*_SHAPE), "place", first_of("run_id"), "row").to_dicts()
        constant = [f"{name}={values[0]}" for name, values in self._details.items() if len(values) == 1]
        yield from self._wrapped(plain(str(rows[0]["device"])), "bold")
        yield from self._wrapped(plain(", ".join([f"timing={timings(rows[0])}", *constant])), "bold")
        for caveat in (shrinking(table), mixed_versions(table)):
            yield from self._wrapped(caveat or "", "yellow")
        yield "", "none"
        yield from self._row("provider", [figure.heading for figure in self._figures], "", "bold")
        yield "-" * self._width, "dim"
        for _, case in itertools.groupby(rows, lambda row: row["place"]):
            yield from self._case(list(case))
            yield "", "none"

    def _case(self, rows: Sequence[Row]) -> Iterator[_Line]:
        first = rows[0]
        what = work(first | {"recipe": self._recipe(first)})
        marks = ("stays 16-bit" if first["keeps_16_bits"] else "", "" if first["paired"] else "unpaired")
        rest = ", ".join(filter(None, (setting(first, self._varying), *marks)))
        for line in [f"{what}  {rest}".rstrip()] if cell_len(what + rest) + 2 <= self._page_width else [what, rest]:
            yield from self._wrapped(line, "bold cyan")
        anyone_tried = any(row["status"] != "unavailable" for row in rows)
        for run_id, of_run in itertools.groupby(rows, lambda row: row["run_id"]):
            if first["run_id"] != rows[-1]["run_id"]:
                yield from self._wrapped(plain(f"run_id={run_id}"), "dim")
            for row in of_run:
                notes = "".join(f"[{number}]" for number in self._notes.add(row))
                # That a provider is unavailable is a fact about the machine, which the note states once.
                if row["status"] != "unavailable" or not anyone_tried:
                    yield from self._provider(row, notes)

    def _provider(self, row: Row, notes: str) -> Iterator[_Line]:
        verdict = row["verdict"] if row["verdict"] != "only" else None
        traits = [name for name in ("emulated", "profiled", "superseded") if row[name]]
        cells = [figure.write(row[figure.column]) for figure in self._figures]
        style = "bold green" if verdict else "dim" if row["superseded"] else "none"
        if row["status"] != "ok":
            cells[0], style = plain(str(row["status"])), "red" if row["status"] in FAILURES else "dim"
        return self._row(self._name(row), cells, " ".join(filter(None, (verdict, *traits, notes))), style)

    def _row(self, name: str, cells: Sequence[str], remarks: str, style: str) -> Iterator[_Line]:
        figures = " ".join(cell.rjust(figure.width) for cell, figure in zip(cells, self._figures, strict=True))
        room = max(self._page_width - self._name_width - len(figures) - 4, 8)
        names = [name] if cell_len(name) <= self._name_width else chop_cells(name, self._name_width)
        said = [remarks] if len(remarks) <= room else textwrap.wrap(remarks, room)
        for left, middle, right in itertools.zip_longest(names, [figures], said, fillvalue=""):
            yield f"  {set_cell_size(left, self._name_width)} {middle.ljust(len(figures))} {right}".rstrip(), style

    def _wrapped(self, text: str, style: str) -> Iterator[_Line]:
        for line in [text] if text and len(text) <= self._page_width else textwrap.wrap(text, self._page_width):
            yield line, style

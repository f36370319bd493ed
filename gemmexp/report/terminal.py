"""A report's summaries on a terminal."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gemmexp.report.document import Chapter, Grid, chapters
from gemmexp.report.sections import Report

_WIDEST_TEXT = 120
_GAP = 2


def print_summaries(report: Report, console: Console) -> None:
    """A mean over one case would only repeat that case."""
    means = [name for name in ("providers", "versus") if (report.section(name)["cases"] > 1).any()]
    print_chapters(chapters(report, [*means, "crossovers", "kept_16_bit", "models"], whole=False), console)


def print_chapters(chapters: Sequence[Chapter], console: Console) -> None:
    width = min(console.width, _WIDEST_TEXT)
    for chapter in chapters:
        console.print(Text(f"\n{chapter.title}", style="bold"))
        for paragraph in chapter.paragraphs:
            console.print(Text(paragraph, style="dim"), width=width)
        for grid in chapter.grids:
            console.print(Text(f"\n{grid.caption}".rstrip(), style="cyan"), width=width)
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
            for heading, numeric in zip(grid.headings, grid.numeric, strict=True):
                table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
            for line in _stacked(grid, console.width):
                table.add_row(*map(Text, line))
            console.print(table)


def _stacked(grid: Grid, width: int) -> Sequence[Sequence[str]]:
    """Where no cell wraps, one row of whole columns looks the same, and rich draws it several times faster."""
    widths = [max(map(cell_len, column)) for column in zip(grid.headings, *grid.lines, strict=True)]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        return grid.lines
    return [["\n".join(column) for column in zip(*grid.lines, strict=True)]]

"""A report's summaries on a terminal."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from gemmexp.report.document import Chapter, Grid, chapters
from gemmexp.report.sections import Report
from gemmexp.report.text import aligned

_WIDEST_TEXT = 120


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
            console.print(_table(grid, console), crop=False)
        for command in chapter.commands:
            console.print(Text(f"  {command}"), soft_wrap=True)


def _table(grid: Grid, console: Console) -> RenderableType:
    """rich lays out only a table whose cells must wrap."""
    heading, *lines = aligned([grid.headings, *grid.lines], grid.numeric)
    if (whole := cell_len(heading)) <= console.width:
        rule = "-" if console.options.ascii_only else "\u2500"
        body = "\n".join(["", rule * whole, *map(str.rstrip, lines), ""])
        return Segments([Segment(heading.rstrip(), Style(bold=True)), Segment(body)])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading, numeric in zip(grid.headings, grid.numeric, strict=True):
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for line in grid.lines:
        table.add_row(*map(Text, line))
    return table

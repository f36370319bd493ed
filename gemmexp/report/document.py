"""A report as titled tables of plain text, for the terminal, Markdown or HTML to set."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
from polars import col

from gemmexp.report.layouts import LAYOUTS, Layout
from gemmexp.report.notes import mixed_versions, shrinking
from gemmexp.report.sections import Report
from gemmexp.report.text import OptionNames, counted, plain
from gemmexp.results.frames import first_of
from gemmexp.results.ranking import SETTING
from gemmexp.results.schema import Row

MOST_LINES = 1000
"""Of one section, unless it was asked for by name."""

_MOST_RUNS_NAMED = 6
_SYNTHETIC = (
    "The format error was measured on synthetic data. On normal data every FP8 recipe has about the same error, so "
    "it cannot choose between them: run data=outliers or data=FILE.safetensors too, and report the runs together."
)
_M_OF_EXPERTS = {
    False: "Under op=gemm and op=moe, M counts tokens, of which routed experts get their share.",
    True: "Under op=grouped and op=block_sparse, M counts the rows of each layer, over all its experts.",
}
_OTHER_DATA = "An error on outliers or real data is from this model's layers if they were run, else from other shapes."


@dataclass(frozen=True)
class Grid:
    """Every string is plain text on one line."""

    caption: str
    headings: Sequence[str]
    numeric: Sequence[bool]
    lines: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Chapter:
    title: str
    paragraphs: Sequence[str]
    grids: Sequence[Grid]
    commands: Sequence[str] = ()
    """To be copied, so never wrapped."""


def grid_of(caption: str, headings: Sequence[str], numeric: Sequence[bool], lines: Sequence[Sequence[str]]) -> Grid:
    """From any text. A column with nothing in it is left out."""
    kept = [index for index in range(len(headings)) if any(line[index].strip() for line in lines)]
    texts = ([plain(line[index]) for index in kept] for line in (headings, *lines))
    return Grid(caption, next(texts), [numeric[index] for index in kept], list(texts))


class Captions:
    """Names what a row was measured under. Options and small details are named only where they vary."""

    def __init__(self, table: pl.DataFrame) -> None:
        self._options = {name: OptionNames(table, name) for name in ("provider", "recipe", "timing")}
        self._quiet = {name for name in ("seed", "bias", "grad_dtype") if table[name].drop_nulls().n_unique() <= 1}

    def named(self, row: Row) -> Row:
        return row | {name: names(row) for name, names in self._options.items() if f"{name}_options" in row}

    def caption(self, named_row: Row, names: Sequence[str]) -> str:
        if "device" not in named_row:
            return ""
        known = [name for name in ("timing", "data", *names) if named_row[name] is not None and name not in self._quiet]
        return plain(", ".join([str(named_row["device"]), *(f"{name}={named_row[name]}" for name in known)]))


def preface(report: Report) -> list[str]:
    table = report.ranking
    runs = table["run_id"].unique(maintain_order=True).drop_nulls()
    named = ", ".join(runs[:_MOST_RUNS_NAMED]) + (" and more" if len(runs) > _MOST_RUNS_NAMED else "")
    statuses = table.group_by("status", maintain_order=True).len().drop_nulls()
    tally = ", ".join(f"{count:,} {name}" for name, count in statuses.iter_rows())
    summary = plain(f"{counted(len(table), 'row')} ({tally}) from {counted(len(runs), 'run')}: {named}.")
    return [summary, *filter(None, [shrinking(table), mixed_versions(table)])]


def chapters(report: Report, names: Sequence[str], whole: bool) -> list[Chapter]:
    """`whole` keeps long sections uncut, and empty ones in."""
    captions, found = Captions(report.ranking), []
    for name in names:
        table, layout = report.section(name), LAYOUTS[name]
        if not len(table) and not whole:
            continue
        paragraphs = [layout.explanation] if len(table) else ["These results have nothing for this section."]
        if name == "models" and table["synthetic"].any():
            paragraphs.append(_SYNTHETIC)
        if name == "models" and any(table[each].count() for each in ("outliers_rel_l2", "real_rel_l2")):
            paragraphs.append(_OTHER_DATA)
        if name in ("models", "crossovers") and len(table):
            ops = report.best.filter(col("groups").is_not_null()).select(col("tokens").is_null()).to_series()
            paragraphs += [_M_OF_EXPERTS[counts_rows] for counts_rows in ops.unique().sort()]
        keys = [key for key in (*SETTING, *layout.captioned) if key in table.columns]
        grid = first_of(*keys, *["recipe_options"] * ("recipe" in keys)) if keys else pl.lit(0)
        shown = (
            table.with_row_index("row").select("row", grid=grid).sort("grid", "row")[: None if whole else MOST_LINES]
        )
        if len(shown) < len(table):
            paragraphs.append(f"These are the first {len(shown):,} of {len(table):,} lines; --section {name} has all.")
        parts: dict[int, list[Row]] = {}
        for number, row in zip(shown["grid"], table[shown["row"]].to_dicts(), strict=True):
            parts.setdefault(number, []).append(captions.named(row))
        grids = [_grid(layout, rows, captions) for rows in parts.values()]
        found.append(Chapter(plain(layout.title.format(provider=report.provider)), paragraphs, grids))
    return found


def _grid(layout: Layout, rows: Sequence[Row], captions: Captions) -> Grid:
    if all(row.get("tokens") == row["m"] for row in rows if "m" in row) and "m" in rows[0]:
        rows = [row | {"tokens": None} for row in rows]
    if len({row.get("op") for row in rows}) == 1:
        rows = [row | {"op": None} for row in rows]
    caption = captions.caption(rows[0], layout.captioned)
    if layers := dict.fromkeys(layer for row in rows for layer in (row.get("layers") or "").split(", ") if layer):
        caption += plain(f"; layers {', '.join(layers)}")
    headings, numeric = [column.heading for column in layout.columns], [column.numeric for column in layout.columns]
    return grid_of(caption, headings, numeric, [[column.write(row) for column in layout.columns] for row in rows])

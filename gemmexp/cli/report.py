"""`gemmexp report`: sum up earlier results."""

import importlib.util
import io
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import polars as pl
from rich.console import Console

from gemmexp.cli.arguments import FILTERS, REPORT_FORMATS, REPORT_SECTIONS
from gemmexp.cli.destination import check_destination, writing
from gemmexp.report.document import chapters, preface
from gemmexp.report.exports import write_csv, write_json
from gemmexp.report.markdown import markdown
from gemmexp.report.sections import Report
from gemmexp.report.table import print_ranking
from gemmexp.report.terminal import print_chapters, print_summaries
from gemmexp.report.text import make_console, plain
from gemmexp.results.filters import filtered
from gemmexp.results.frames import annotated
from gemmexp.results.layout import unfinished
from gemmexp.results.ranking import COLUMNS, ranking
from gemmexp.results.store import find, read_frame
from gemmexp.spec.errors import InputError

MOST_ROWS_LISTED = 50_000

_IMAGES = ("png", "svg")
_BY_SUFFIX = {"md": "markdown", "htm": "html"} | {name: name for name in REPORT_FORMATS}
_OTHER_PROGRAMS = ("xlsx", "xls", "ods", "tsv", "pdf", "docx", "jpg", "jpeg")
"""Suffixes under which a plain table would not open."""


def execute(options: Namespace) -> int:
    output: Path | None = options.output and options.output.expanduser()
    kind = _format(options, output)
    files = find(options.runs or ["last"], options.output_dir)
    if output:
        check_destination(output, files, is_folder=kind in _IMAGES)
    report = Report(ranked(files, options, COLUMNS), options.provider)
    if output and kind in _IMAGES:
        _write_images(report, kind, output, options.max_error)
    elif kind == "table" and not output:
        _print_table(report, options.section, make_console())
    else:
        _write(report, kind, options.section, output, options.max_error)
    name_unfinished(files)
    return 0


def ranked(files: Sequence[Path], options: Namespace, columns: Sequence[str]) -> pl.DataFrame:
    """The ranking of the rows that pass the filters."""
    named = [Path(run).expanduser() for run in options.runs]
    frame = read_frame(files, columns, needed=files if len(files) == 1 else named)
    if frame.is_empty():
        raise InputError(f"there are no results in {' or '.join(options.runs or ['last'])}")
    wanted = {kind: names for kind in FILTERS if (names := getattr(options, f"{kind}s", None))}
    return ranking(filtered(annotated(frame), wanted))


def name_unfinished(files: Sequence[Path]) -> None:
    if runs := unfinished(files):
        more = f" and {len(runs) - 1} more" if len(runs) > 1 else ""
        print(f"gemmexp: {runs[0]}{more} did not finish, or not yet; resume=RUN adds the other cases", file=sys.stderr)


def _format(options: Namespace, output: Path | None) -> str:
    suffix = output.suffix[1:].lower() if output else ""
    if not options.format and suffix in _OTHER_PROGRAMS:
        raise InputError(f"a report cannot be written as .{suffix}; the formats are {', '.join(REPORT_FORMATS)}")
    kind: str = options.format or _BY_SUFFIX.get(suffix, "table")
    if kind in _IMAGES and (not output or (suffix in _IMAGES and not output.is_dir())):
        raise InputError(f"each chart is a file of its own, so name a folder: --format {kind} --output charts")
    if kind in _IMAGES and options.section:
        raise InputError(f"--section chooses a table, and --format {kind} writes only charts")
    if kind in ("html", *_IMAGES) and not all(map(importlib.util.find_spec, ("altair", "vl_convert"))):
        raise InputError(f"--format {kind} needs the charts extra: pip install altair vl-convert-python")
    return kind


def _write(report: Report, kind: str, section: str | None, output: Path | None, max_error: float) -> None:
    names = [section] if section else [name for name in REPORT_SECTIONS if name != "rows"]
    with writing(output) as file:
        if kind == "csv":
            write_csv(report.section(section or "rows"), file)
        elif kind == "json":
            write_json({name: report.section(name) for name in names}, file)
        elif kind == "markdown":
            file.write(markdown("gemmexp report", preface(report), chapters(report, names, bool(section))).encode())
        elif kind == "html":
            from gemmexp.advice.section import advice_section
            from gemmexp.report.page import page

            advice = [] if section else advice_section(report, max_error)
            file.write(page(report, names, bool(section), advice).encode())
        else:
            text = io.StringIO()
            _print_table(report, section, make_console(file=text))
            file.write(text.getvalue().encode())


def _print_table(report: Report, section: str | None, console: Console) -> None:
    if section == "rows":
        print_ranking(report.ranking, console, whole=True)
    elif section:
        console.print("\n".join(preface(report)))
        print_chapters(chapters(report, [section], whole=True), console)
    else:
        if len(report.ranking) <= MOST_ROWS_LISTED:
            print_ranking(report.ranking, console)
        else:
            console.print("\n".join([*preface(report), "That is too many to list; --format csv has every row."]))
            print_chapters(chapters(report, ["notes"], whole=False), console)
        print_summaries(report, console)


def _write_images(report: Report, kind: str, folder: Path, max_error: float) -> None:
    from gemmexp.advice.section import advice_section
    from gemmexp.report.page import images

    files, remarks = images(report, kind, advice_section(report, max_error))
    if not files:
        raise InputError("there is nothing to chart: no row of these results has a time")
    for name, content in files.items():
        with writing(folder / name) as file:
            file.write(content)
        print(plain(str(folder / name)))
    for remark in remarks:
        print(remark, file=sys.stderr)

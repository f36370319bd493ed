"""The charts as image files, and the whole report as one HTML page that needs no network."""

import json
from collections.abc import Iterator, Sequence
from html import escape

import vl_convert

from gemmexp.report.chart_parts import Chart
from gemmexp.report.charts import charts
from gemmexp.report.document import Chapter, Grid, chapters, preface
from gemmexp.report.points import point_sets
from gemmexp.report.sections import Report

_ABOVE_CHARTS = ("models", "kept_16_bit")
_LONGEST_OPEN_CHAPTER = 60
_PNG_SCALE = 2
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white; max-width: 76rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { display: inline; font-size: 1.25rem; }
h3 { font-size: .9rem; margin: 1.25rem 0 .25rem; color: #3b5b82; overflow-wrap: anywhere; }
p { max-width: 56rem; margin: .5rem 0; color: #4a535e; overflow-wrap: anywhere; }
body > details { margin: 1.75rem 0; }
summary { cursor: pointer; }
.wide { overflow-x: auto; }
.chart { margin: 1.25rem 0; }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #e1e5ea; }
th { background: #f3f5f8; }
.number { text-align: right; white-space: nowrap; }
"""
_DRAW = """
for (const place of document.querySelectorAll(".chart")) {
  const actions = {export: true, source: false, compiled: false, editor: false};
  const options = {renderer: "svg", actions, scaleFactor: 2, downloadFileName: place.id};
  vegaEmbed(place, JSON.parse(place.nextElementSibling.textContent), options);
}
"""


def images(report: Report, kind: str, advice: Sequence[Chapter | Chart]) -> tuple[dict[str, bytes], list[str]]:
    """Each chart as a PNG or SVG file, by its name, and what to tell the user about them."""
    drawn, remarks = _charts(report)
    drawn += [part for part in advice if isinstance(part, Chart)]
    files = {
        f"{chart.name}.{kind}": vl_convert.vegalite_to_png(chart.spec, scale=_PNG_SCALE, allowed_base_urls=[])
        if kind == "png"
        else vl_convert.vegalite_to_svg(chart.spec, allowed_base_urls=[]).encode()
        for chart in drawn
    }
    return files, remarks


def page(report: Report, sections: Sequence[str], whole: bool, advice: Sequence[Chapter | Chart]) -> str:
    drawn, remarks = _charts(report)
    above, below = ([name for name in sections if (name in _ABOVE_CHARTS) is side] for side in (True, False))
    remarks.append("Point at a mark for its figures. Each chart's menu saves it as PNG or SVG.")
    pictures = [*_paragraphs(remarks), *map(_figure, drawn)]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f'<title>gemmexp report</title>\n<link rel="icon" href="data:,">\n<style>{_STYLE}</style>\n</head>\n<body>',
            "<h1>gemmexp report</h1>",
            *_paragraphs(preface(report)),
            *(_figure(part) if isinstance(part, Chart) else _chapter(part) for part in advice),
            *(_chapter(chapter, always_open=True) for chapter in chapters(report, above, whole)),
            _folding("Charts", pictures, is_open=True) if drawn else "",
            *map(_chapter, chapters(report, below, whole)),
            f"<script>{vl_convert.javascript_bundle(_DRAW)}</script>" if drawn or advice else "",
            "</body>\n</html>\n",
        ]
    )


def _charts(report: Report) -> tuple[list[Chart], list[str]]:
    sets, remarks = point_sets(report.ranking)
    return [chart for found in sets for chart in charts(found)], remarks


def _figure(chart: Chart) -> str:
    spec = json.dumps(chart.spec, separators=(",", ":")).replace("<", r"\u003c")  # No name can end the script.
    place = f'<div class="chart" id="{chart.name}"></div>'
    return f'<div class="wide">{place}<script type="application/json">{spec}</script></div>'


def _paragraphs(texts: Sequence[str]) -> list[str]:
    return [f"<p>{escape(text)}</p>" for text in texts]


def _chapter(chapter: Chapter, always_open: bool = False) -> str:
    body = [*_paragraphs(chapter.paragraphs), *(line for grid in chapter.grids for line in _table(grid))]
    short = sum(len(grid.lines) for grid in chapter.grids) <= _LONGEST_OPEN_CHAPTER
    return _folding(chapter.title, body, short or always_open)


def _folding(title: str, body: Sequence[str], is_open: bool) -> str:
    opening = f"<details{' open' if is_open else ''}><summary><h2>{escape(title)}</h2></summary>"
    return "\n".join([opening, *body, "</details>"])


def _table(grid: Grid) -> Iterator[str]:
    classes = [' class="number"' if numeric else "" for numeric in grid.numeric]
    if grid.caption:
        yield f"<h3>{escape(grid.caption)}</h3>"
    yield '<div class="wide"><table>'
    for tag, lines in (("th", [grid.headings]), ("td", grid.lines)):
        for line in lines:
            cells = (f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(classes, line, strict=True))
            yield f"<tr>{''.join(cells)}</tr>"
    yield "</table></div>"

"""The advice as a part of the HTML report."""

from dataclasses import replace
from itertools import islice

from gemmexp.advice.answer import Advice
from gemmexp.advice.chart import advice_chart
from gemmexp.advice.gather import studies
from gemmexp.advice.mixes import Goal
from gemmexp.report.chart_parts import Chart
from gemmexp.report.document import Chapter
from gemmexp.report.points import MOST_SETS, file_prefixes
from gemmexp.report.sections import Report
from gemmexp.results.crossovers import FROM_16_BITS

_MOST_TOKEN_COUNTS = 9
_MOST_LINES = 300
_CUT = "These tables are cut short; gemmexp advise has all."


def advice_section(report: Report, max_error: float) -> list[Chapter | Chart]:
    """For each model that ran with its activations' quantization: the answer, its chart, and what it rests on."""
    best = report.best.filter(FROM_16_BITS).drop_nulls("layer_count")
    found = list(islice(studies(report.ranking, best, _MOST_TOKEN_COUNTS), MOST_SETS))
    parts: list[Chapter | Chart] = []
    for study, prefix in zip(found, file_prefixes([study.setting for study in found]), strict=True):
        advice = Advice(study, Goal(max_error))
        layers, answer, *missing = advice.chapters("Advice: ")
        chart = advice_chart(advice, f"{prefix}advice")
        parts += [_cut(replace(answer, paragraphs=[study.caption, *answer.paragraphs])), *filter(None, [chart])]
        parts += [_cut(layers), *missing]
    return parts


def _cut(chapter: Chapter) -> Chapter:
    if all(len(grid.lines) <= _MOST_LINES for grid in chapter.grids):
        return chapter
    grids = [replace(each, lines=each.lines[:_MOST_LINES]) for each in chapter.grids]
    return Chapter(chapter.title, [*chapter.paragraphs, _CUT], grids)

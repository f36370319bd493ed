"""The charts against M, with a panel for each shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import altair as alt

from gemmexp.report.chart_parts import LOG, TICKS, TOOLTIP, Drawing, colors, panels
from gemmexp.report.points import PointSet
from gemmexp.results.schema import Row


def shares(found: PointSet) -> Drawing | None:
    """On a linear axis, where a gap of a few percent shows. Only where providers compete."""
    many = _has_many_recipes(found.points)
    data: list[Row] = [
        point | {"panel": f"{point['recipe']}: {point['shape']}" if many else point["shape"]}
        for point in found.points
        if point["share"] and point["M"]
    ]
    contested = {point["panel"] for point in data if not point["best"]}
    if not (data := [point for point in data if point["panel"] in contested]):
        return None
    least = min(math.floor(10 * min(point["share"] for point in data)) / 10, 0.8)
    scale, axis = alt.Scale(domain=[least, 1], nice=False, padding=6), alt.Axis(format=".0%", tickCount=8)
    series = alt.Chart().encode(
        x=_m_axis(data, found.m_title),
        y=alt.Y("share:Q", title="share of the fastest", scale=scale, axis=axis),
        color=colors(data, "provider", found.points),
    )
    dots = series.mark_point(filled=True, size=36, opacity=1).encode(tooltip=TOOLTIP)
    chart = panels([series.mark_line(strokeWidth=1.5), dots], data, "panel")
    return Drawing("Each provider's speed as a share of the fastest", chart, {"points": data})


def times(found: PointSet) -> Drawing | None:
    return _curves(found, found.points, "Time", alt.Y("value:Q", title="time (us)", scale=LOG, axis=TICKS), _spread)


def rates(found: PointSet) -> Drawing | None:
    def figures(point: Row) -> list[float]:
        return [point["tflops"] * point["median_us"] / time_us for time_us in _spread(point)]

    rated = [point for point in found.points if point["tflops"]]
    return _curves(found, rated, "TFLOP/s", alt.Y("value:Q", title="TFLOP/s", axis=TICKS), figures)


def _curves(
    found: PointSet, points: Sequence[Row], title: str, y: Any, figures: Callable[[Row], Sequence[float]]
) -> Drawing | None:
    """`figures` gives a point's value and the two ends of its band."""
    data = [point | dict(zip(("value", "low", "high"), figures(point), strict=True)) for point in points if point["M"]]
    if not data:
        return None
    many = _has_many_recipes(data)
    color = colors(data, "recipe" if many else "provider", found.points)
    series = alt.Chart().encode(x=_m_axis(data, found.m_title), color=color, detail=["recipe:N", "provider:N"])
    band = series.mark_area(opacity=0.18).encode(y=alt.Y("low:Q", title=y["title"]), y2="high:Q")
    line = series.mark_line(strokeWidth=1.5).encode(y=y)
    dots = series.mark_point(filled=True, size=36, opacity=1).encode(y=y, tooltip=TOOLTIP)
    if many:
        dots = dots.encode(shape="provider:N")
    chart = panels([band, line, dots], data, "shape")
    return Drawing(f"{title} against M, with p20-p80 bands", chart, {"points": data})


def _has_many_recipes(points: Sequence[Row]) -> bool:
    return len({point["recipe"] for point in points if not point["keeps_16_bits"]} - {"baseline"}) > 1


def _spread(point: Row) -> list[float]:
    return [point[name] or point["median_us"] for name in ("median_us", "p20_us", "p80_us")]


def _m_axis(points: Sequence[Row], title: str) -> alt.X:
    sizes = sorted({point["M"] for point in points})
    axis = alt.Axis(values=sizes, format="d", labelOverlap="greedy", labelSeparation=4, grid=False)
    return alt.X("M:Q", title=title, scale=LOG, axis=axis)

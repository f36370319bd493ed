"""The charts of a set of points, as Vega-Lite."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import altair as alt

from gemmexp.report.chart_parts import LARGE, LOG, TICKS, TOOLTIP, Chart, Drawing, base, colors, in_order
from gemmexp.report.curves import rates, shares, times
from gemmexp.report.points import PointSet
from gemmexp.results.schema import Row

_COVERAGE = ["every shape", "only some shapes"]
_SHAPES = alt.Y("shape:N", title=None, sort=None, axis=alt.Axis(labelLimit=360))
_PAGE_WIDTH = 900


def charts(found: PointSet) -> Iterator[Chart]:
    """Those for which there are points: with no baseline there are no speedups."""
    for name, draw in (_QUANTIZER_CHARTS if found.quantizes else _GEMM_CHARTS).items():
        if drawing := draw(found):
            yield drawing.finished(found.name + name, found.caption)


def _roofline(found: PointSet) -> Drawing | None:
    """A point's rates over its `roofline_fraction` lie on its roof, which gives the ceilings back."""
    rated = (point for point in found.points if point["tflops"] and point["gb_per_s"])
    data = [point | {"intensity": 1e3 * point["tflops"] / point["gb_per_s"]} for point in rated]
    if not data:
        return None
    measured = [point for point in data if point["roofline_fraction"]]
    under = [(point, point["roofline_fraction"] or 1) for point in measured or data]
    tb_per_s = max(point["gb_per_s"] / fraction for point, fraction in under) / 1e3
    left, right = (pick(point["intensity"] for point in data) for pick in (min, max))
    peaks: dict[float, list[str]] = {}
    for recipe in in_order(measured or data, "recipe"):
        peak = max(point["tflops"] / fraction for point, fraction in under if point["recipe"] == recipe)
        peak = min(peak, right * 2 * tb_per_s)
        # Roofs that nearly coincide share a line, so that their labels can be read.
        peaks.setdefault(next((other for other in peaks if 0.9 < peak / other < 1 / 0.9), peak), []).append(recipe)
    roofs = [
        {"recipes": ", ".join(recipes), "intensity": x, "tflops": min(peak, x * tb_per_s)}
        for peak, recipes in peaks.items()
        for x in sorted({left / 2, max(peak / tb_per_s, left / 2), right * 2})
    ]
    axes = {
        "x": alt.X("intensity:Q", title="FLOP per byte", scale=LOG, axis=TICKS),
        "y": alt.Y("tflops:Q", title="TFLOP/s", scale=alt.Scale(type="log", nice=False, padding=16), axis=TICKS),
    }
    roof = base("roofs").mark_line(strokeDash=[5, 3], strokeWidth=1, color="black").encode(**axes, detail="recipes:N")
    names = (
        base("ridges").mark_text(align="right", dx=-8, dy=-3, fontSize=10, limit=400).encode(**axes, text="recipes:N")
    )
    dots = base().mark_point(filled=True, size=45).encode(**axes, color=colors(data, "provider", found.points))
    chart = (roof + names + dots.encode(shape="recipe:N", tooltip=TOOLTIP)).properties(**LARGE)
    ridges = [
        {"recipes": ", ".join(peaks[peak]), "intensity": max(peak / tb_per_s, left), "tflops": peak} for peak in peaks
    ]
    source = "the device's measured ceilings" if measured else "the highest rates in these results"
    return Drawing(f"Roofline, from {source}", chart, {"points": data, "roofs": roofs, "ridges": ridges})


def _winners(points: Sequence[Row]) -> list[Row]:
    return [point for point in points if point["best"] and point["speedup"] and not point["keeps_16_bits"]]


def _heat_map(found: PointSet) -> Drawing | None:
    data: list[Row] = [
        point | {"doublings": math.log2(point["speedup"]), "label": ("=" if point["tied"] else "") + point["winner"]}
        for point in _winners(found.points)
    ]
    if not data:
        return None
    reach = max(1, *(abs(point["doublings"]) for point in data)) * 1.8  # The darkest shades would hide the figures.
    shade = alt.Color("doublings:Q", scale=alt.Scale(scheme="redblue", domain=[-reach, reach]), legend=None)
    width = min(max(44, 14 + 6 * max(len(point["label"]) for point in data)), 120)
    x = alt.X("M:O", title=found.m_title, axis=alt.Axis(labelAngle=0))
    cells = alt.Chart().encode(x=x, y=_SHAPES, tooltip=TOOLTIP)
    layers = alt.layer(
        cells.mark_rect(stroke="white").encode(color=shade),
        cells.mark_text(dy=-6, fontWeight="bold").encode(text=alt.Text("speedup:Q", format=".2f")),
        cells.mark_text(dy=7, fontSize=10, limit=width - 4).encode(text="label:N"),
        data=alt.NamedData("points"),
    ).properties(width=alt.Step(width), height=alt.Step(32))
    columns = max(1, _PAGE_WIDTH // (width * len({point["M"] for point in data})))
    chart = layers.facet(alt.Facet("recipe:N", title=None), columns=columns).resolve_axis(x="independent")
    title = "The fastest provider, and its speedup over the baseline"
    return Drawing(
        title + (" (= marks a tie)" if any(point["tied"] for point in data) else ""), chart, {"points": data}
    )


def _tradeoff(found: PointSet) -> Drawing | None:
    points = found.points
    groups: dict[tuple[str, int], list[Row]] = {}
    for point in _winners(points):
        if point["format_rel_l2"] is not None:
            groups.setdefault((point["recipe"], point["M"]), []).append(point)
    shapes = Counter(m for m, _ in {(point["M"], point["shape"]) for point in points if not point["keeps_16_bits"]})
    data = [
        {"recipe": recipe, "M": m, "shapes": len(group), "covers": _COVERAGE[len(group) < shapes[m]]}
        | {"speedup": statistics.geometric_mean(point["speedup"] for point in group)}
        | {"error": max(point["format_rel_l2"] for point in group)}
        for (recipe, m), group in groups.items()
    ]
    if not data:
        return None
    dots = (
        base()
        .mark_point(filled=True, opacity=0.65)
        .encode(
            x=alt.X(
                "error:Q",
                title="format error on this data (relative L2, worst shape)",
                scale=alt.Scale(domainMin=0, padding=20),
                axis=alt.Axis(format="~g", tickCount=6, labelOverlap=True),
            ),
            y=alt.Y("speedup:Q", title="speedup (geometric mean of the measured shapes)"),
            color=colors(data, "recipe", points),
            size=alt.Size("M:O", title=found.m_title, scale=alt.Scale(range=[40, 400])),
            tooltip=[
                "recipe:N",
                "M:Q",
                "shapes:Q",
                *(alt.Tooltip(f"{name}:Q", format=".3~r") for name in ("speedup", "error")),
            ],
        )
    )
    if any(point["covers"] != _COVERAGE[0] for point in data):
        dots = dots.encode(shape=alt.Shape("covers:N", scale=alt.Scale(domain=_COVERAGE, range=["circle", "cross"])))
    even = base("even").mark_rule(strokeDash=[5, 3], color="gray").encode(y="speedup:Q")
    return Drawing("Speed against error", (dots + even).properties(**LARGE), {"points": data, "even": [{"speedup": 1}]})


def _bandwidth(found: PointSet) -> Drawing:
    data = [point | {"series": " ".join(dict.fromkeys((point["recipe"], point["provider"])))} for point in found.points]
    x, color = alt.X("gb_per_s:Q", title="GB/s"), colors(data, "series").title(None)
    bars = base().mark_bar().encode(x=x, y=_SHAPES, yOffset="series:N", color=color, tooltip=TOOLTIP)
    return Drawing("Bytes read and written per second", bars.properties(width=LARGE["width"]), {"points": data})


_GEMM_CHARTS = {
    "speedup": _heat_map,
    "share": shares,
    "time": times,
    "tflops": rates,
    "roofline": _roofline,
    "error": _tradeoff,
}
_QUANTIZER_CHARTS = {"bandwidth": _bandwidth}

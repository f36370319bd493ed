"""The charts, as Vega-Lite. Names from users appear only as data and titles, never as fields or expressions."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt

from gemmexp.report.points import PointSet
from gemmexp.results.schema import Row

_PANEL = {"width": 250, "height": 180}
_LARGE = {"width": 560, "height": 340}
_LOG = alt.Scale(type="log", nice=False, padding=10)
_TICKS = alt.Axis(format="~r", tickCount=5, labelOverlap=True)
_COVERAGE = ["every shape", "only some shapes"]
_TOOLTIP: list[str | alt.Tooltip] = [
    *("shape:N", "M:Q", "recipe:N", "provider:N"),
    *(alt.Tooltip(f"{name}:Q", format=".4~r") for name in ("median_us", "tflops", "gb_per_s", "speedup")),
]


@dataclass(frozen=True)
class Chart:
    """`name` is safe in a file name."""

    name: str
    spec: dict[str, Any]


def charts(found: PointSet) -> Iterator[Chart]:
    """Those for which there are points: with no baseline there are no speedups."""
    for name, draw in (_QUANTIZER_CHARTS if found.quantizes else _PRODUCT_CHARTS).items():
        if drawn := draw(found.points):
            title, chart, data = drawn
            heading = alt.Title(title, subtitle=found.caption, anchor="start", offset=12)
            # Altair's checks of the data and of the finished chart would take longer than all the rest.
            styled = chart.properties(title=heading).configure_legend(labelLimit=300, symbolOpacity=1)
            spec = styled.to_dict(validate=False)
            yield Chart(name, spec | {"datasets": data})


_Drawn = tuple[str, Any, dict[str, list[Row]]] | None


def _base(name: str = "points") -> Any:
    return alt.Chart(alt.NamedData(name))


def _colors(points: Sequence[Row], field: str) -> alt.Color:
    names = list(dict.fromkeys(point[field] for point in points))
    scheme: Any = "tableau10" if len(names) <= 10 else "tableau20"
    return alt.Color(f"{field}:N", scale=alt.Scale(scheme=scheme, domain=sorted(names, key="baseline".__eq__)))


def _curves(points: Sequence[Row], title: str, axis: str, figures: Callable[[Row], Sequence[float]]) -> _Drawn:
    """One panel for each shape. `figures` gives a point's value and the two ends of its band."""
    data = [point | dict(zip(("value", "low", "high"), figures(point), strict=True)) for point in points if point["M"]]
    if not data:
        return None
    many = len({point["recipe"] for point in data if not point["keeps_16_bits"]} - {"baseline"}) > 1
    sizes = sorted({point["M"] for point in data})
    x = alt.X("M:Q", scale=_LOG, axis=alt.Axis(values=sizes, format="d", labelOverlap=True, grid=False))
    y = alt.Y("value:Q", title=axis, scale=_LOG, axis=_TICKS)
    series = alt.Chart().encode(
        x=x, color=_colors(data, "recipe" if many else "provider"), detail=["recipe:N", "provider:N"]
    )
    band = series.mark_area(opacity=0.18).encode(y=alt.Y("low:Q", title=axis), y2="high:Q")
    line = series.mark_line(strokeWidth=1.5).encode(y=y)
    dots = series.mark_point(filled=True, size=36, opacity=1).encode(y=y, tooltip=_TOOLTIP)
    if many:
        dots = dots.encode(shape="provider:N")
    panels = alt.Facet("shape:N", title=None, sort=list(dict.fromkeys(point["shape"] for point in data)))
    layers = alt.layer(band, line, dots, data=alt.NamedData("points")).properties(**_PANEL)
    chart = layers.facet(panels, columns=3).resolve_scale(y="independent").resolve_axis(x="independent")
    return f"{title} against M, with p20-p80 bands", chart, {"points": data}


def _spread(point: Row) -> list[float]:
    return [point[name] or point["median_us"] for name in ("median_us", "p20_us", "p80_us")]


def _time(points: Sequence[Row]) -> _Drawn:
    return _curves(points, "Time", "time (us)", _spread)


def _rate(points: Sequence[Row]) -> _Drawn:
    def rates(point: Row) -> list[float]:
        return [point["tflops"] * point["median_us"] / time_us for time_us in _spread(point)]

    return _curves([point for point in points if point["tflops"]], "TFLOP/s", "TFLOP/s", rates)


def _roofline(points: Sequence[Row]) -> _Drawn:
    """A point's rates over its `roofline_fraction` lie on its roof, which gives the ceilings back."""
    rated = (point for point in points if point["tflops"] and point["gb_per_s"])
    data = [point | {"intensity": 1e3 * point["tflops"] / point["gb_per_s"]} for point in rated]
    if not data:
        return None
    measured = [point for point in data if point["roofline_fraction"]]
    under = [(point, point["roofline_fraction"] or 1) for point in measured or data]
    tb_per_s = max(point["gb_per_s"] / fraction for point, fraction in under) / 1e3
    left, right = (pick(point["intensity"] for point in data) for pick in (min, max))
    roofs = []
    for recipe in dict.fromkeys(point["recipe"] for point, _ in under):
        peak = max(point["tflops"] / fraction for point, fraction in under if point["recipe"] == recipe)
        corners = sorted({left / 2, min(max(peak / tb_per_s, left / 2), right * 2), right * 2})
        roofs += [{"recipe": recipe, "intensity": x, "tflops": min(peak, x * tb_per_s)} for x in corners]
    axes = {
        "x": alt.X("intensity:Q", title="FLOP per byte", scale=_LOG, axis=_TICKS),
        "y": alt.Y("tflops:Q", title="TFLOP/s", scale=_LOG, axis=_TICKS),
        "color": _colors(data, "recipe"),
    }
    roof = _base("roofs").mark_line(strokeDash=[5, 3], strokeWidth=1.5).encode(**axes)
    dots = _base().mark_point(filled=True, size=45).encode(**axes, shape="provider:N", tooltip=_TOOLTIP)
    source = "the device's measured ceilings" if measured else "the highest rates in these results"
    return f"Roofline, from {source}", (roof + dots).properties(**_LARGE), {"points": data, "roofs": roofs}


def _winners(points: Sequence[Row]) -> list[Row]:
    return [point for point in points if point["best"] and point["speedup"] and not point["keeps_16_bits"]]


def _heat_map(points: Sequence[Row]) -> _Drawn:
    data = [point | {"doublings": math.log2(point["speedup"])} for point in _winners(points)]
    if not data:
        return None
    reach = max(1, *(abs(point["doublings"]) for point in data)) * 1.6  # The darkest shades would hide the figures.
    colors = alt.Scale(scheme="redblue", domain=[-reach, reach])
    cells = alt.Chart().encode(
        x=alt.X("M:O", axis=alt.Axis(labelAngle=0)),
        y=alt.Y("shape:N", title=None, sort=None, axis=alt.Axis(labelLimit=300)),
        tooltip=_TOOLTIP,
    )
    tiles = cells.mark_rect(stroke="white").encode(color=alt.Color("doublings:Q", scale=colors, legend=None))
    figures = cells.mark_text().encode(text=alt.Text("speedup:Q", format=".2f"))
    layers = alt.layer(tiles, figures, data=alt.NamedData("points")).properties(width=alt.Step(42), height=alt.Step(22))
    columns = max(1, 16 // len({point["M"] for point in data}))
    chart = layers.facet(alt.Facet("recipe:N", title=None), columns=columns)
    return "Speedup of the best provider over the baseline", chart, {"points": data}


def _tradeoff(points: Sequence[Row]) -> _Drawn:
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
        _base()
        .mark_point(filled=True, opacity=0.65)
        .encode(
            x=alt.X(
                "error:Q",
                title="format error on this data (relative L2, worst shape)",
                scale=alt.Scale(domainMin=0, padding=20),
                axis=alt.Axis(format="~g", tickCount=6, labelOverlap=True),
            ),
            y=alt.Y("speedup:Q", title="speedup (geometric mean of the measured shapes)"),
            color=_colors(points, "recipe").legend(values=list(dict.fromkeys(recipe for recipe, _ in groups))),
            size=alt.Size("M:O", scale=alt.Scale(range=[40, 400])),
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
    even = _base("even").mark_rule(strokeDash=[5, 3], color="gray").encode(y="speedup:Q")
    return "Speed against error", (dots + even).properties(**_LARGE), {"points": data, "even": [{"speedup": 1}]}


def _bandwidth(points: Sequence[Row]) -> _Drawn:
    data = [point | {"series": " ".join(dict.fromkeys((point["recipe"], point["provider"])))} for point in points]
    bars = (
        _base()
        .mark_bar()
        .encode(
            x=alt.X("gb_per_s:Q", title="GB/s"),
            y=alt.Y("shape:N", title=None, sort=None, axis=alt.Axis(labelLimit=300)),
            yOffset="series:N",
            color=_colors(data, "series").title(None),
            tooltip=_TOOLTIP,
        )
    )
    return "Bytes read and written per second", bars.properties(width=_LARGE["width"]), {"points": data}


_PRODUCT_CHARTS = {"time": _time, "tflops": _rate, "roofline": _roofline, "speedup": _heat_map, "error": _tradeoff}
_QUANTIZER_CHARTS = {"bandwidth": _bandwidth}

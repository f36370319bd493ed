"""A model's time against its error: what each limit on the error buys."""

import math

import altair as alt

from gemmexp.advice.answer import Advice
from gemmexp.advice.mixes import frontier
from gemmexp.report.chart_parts import TICKS, Chart, Drawing, colors, panels
from gemmexp.report.text import counted, plain
from gemmexp.results.schema import Row


def advice_chart(advice: Advice, name: str) -> Chart | None:
    """The line is the fastest mix under each limit, and the points are the advised mix and its rivals."""
    data: list[Row] = []
    for tokens in advice.study.tokens:
        totals, panel = advice.totals(tokens), {"panel": counted(tokens, "token")}
        untimed = totals["advised"].untimed
        marks = [("point", plain(mix), each.worst_p99, each) for mix, each in totals.items() if mix != "plan"]
        marks += [("line", "", limit, each) for limit, each in frontier(advice.study, tokens)]
        data += [
            panel | {"mark": mark, "mix": mix, "error": error, "time_us": each.time_us}
            for mark, mix, error, each in marks
            if each.time_us and each.untimed == untimed and error not in (None, math.inf)
        ]
        data.append(panel | {"mark": "limit", "error": advice.goal.max_error})
    if not (points := [point for point in data if point["mark"] == "point"]):
        return None
    axis = alt.Axis(format="~g", tickCount=5, labelOverlap=True)
    x = alt.X("error:Q", title="worst layer's format_token_p99", scale=alt.Scale(domainMin=0, padding=8), axis=axis)
    y = alt.Y("time_us:Q", title="time of the linear layers (us)", axis=TICKS)
    line, limit, dots = (alt.Chart().transform_filter(alt.datum.mark == mark) for mark in ("line", "limit", "point"))
    tooltip: list[str | alt.Tooltip] = [
        "mix:N",
        *(alt.Tooltip(f"{key}:Q", format=".4~r") for key in ("time_us", "error")),
    ]
    # The advised mix is a ring, since it often lies on a rival.
    sizes = alt.condition(alt.datum.mix == "advised", alt.value(220), alt.value(50))
    layers = [
        line.mark_line(interpolate="step-after", color="black", strokeWidth=1).encode(x=x, y=y),
        limit.mark_rule(strokeDash=[5, 3], color="gray").encode(x=x),
        dots.mark_point(strokeWidth=2.5, opacity=1).encode(
            x=x, y=y, color=colors(points, "mix"), size=sizes, tooltip=tooltip
        ),
    ]
    title = "Time against error: the line is the fastest mix under each limit, and the dashes are --max-error"
    return Drawing(title, panels(layers, data, "panel"), {"points": data}).finished(name, advice.study.caption)

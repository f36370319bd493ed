"""What all charts share. Names from users appear only as data and titles, never as fields or expressions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt

from gemmexp.results.schema import Row

PANEL = {"width": 250, "height": 180}
LARGE = {"width": 560, "height": 340}
LOG = alt.Scale(type="log", nice=False, padding=10)
TICKS = alt.Axis(format="~r", tickCount=5, labelOverlap=True)
TOOLTIP: list[str | alt.Tooltip] = [
    *("shape:N", "M:Q", "recipe:N", alt.Tooltip("candidate:N", title="provider")),
    *(alt.Tooltip(f"{name}:Q", format=".4~r") for name in ("median_us", "tflops", "gb_per_s", "speedup")),
    alt.Tooltip("share:Q", title="of the fastest", format=".1%"),
]

# Tableau's palette, less its greys, since grey is the baseline.
_PALETTE = (
    *("#4e79a7", "#f28e2b", "#e15759", "#59a14f", "#b07aa1", "#76b7b2", "#edc948", "#9c755f", "#ff9da7"),
    *("#a0cbe8", "#8cd17d", "#b6992d", "#499894", "#d37295", "#d4a6c8", "#ffbe7d", "#d7b5a6"),
)
_GREY = "#79706e"


@dataclass(frozen=True)
class Chart:
    """`name` is safe in a file name."""

    name: str
    spec: dict[str, Any]


@dataclass(frozen=True)
class Drawing:
    title: str
    chart: Any
    datasets: dict[str, list[Row]]

    def finished(self, name: str, caption: str) -> Chart:
        heading = alt.Title(self.title, subtitle=caption, anchor="start", offset=12)
        styled = self.chart.properties(title=heading).configure_legend(labelLimit=300, symbolOpacity=1)
        # Altair's checks of the data and of the finished chart would take longer than all the rest.
        return Chart(name, styled.to_dict(validate=False) | {"datasets": self.datasets})


def base(name: str = "points") -> Any:
    return alt.Chart(alt.NamedData(name))


def in_order(points: Iterable[Row], field: str) -> list[Any]:
    return list(dict.fromkeys(point[field] for point in points))


def panels(layers: Sequence[Any], points: Sequence[Row], field: str) -> Any:
    header = alt.Header(labelLimit=PANEL["width"] + 50, labelPadding=4)
    facet = alt.Facet(f"{field}:N", title=None, sort=in_order(points, field), header=header)
    layered = alt.layer(*layers, data=alt.NamedData("points")).properties(**PANEL)
    return layered.facet(facet, columns=3).resolve_scale(y="independent").resolve_axis(x="independent")


def colors(shown: Sequence[Row], field: str, every: Sequence[Row] = ()) -> alt.Color:
    """A name has the same colour in all charts that are drawn from `every` point."""
    names = [name for name in in_order(every or shown, field) if name != "baseline"]
    palette = {name: _PALETTE[index % len(_PALETTE)] for index, name in enumerate(names)} | {"baseline": _GREY}
    present = set(in_order(shown, field))
    domain = [name for name in palette if name in present]
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=domain, range=[palette[name] for name in domain]))

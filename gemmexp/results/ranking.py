"""Who is fastest. Baselines and failed rows never compete, and nothing is ranked across devices or timing policies."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gemmexp.results.schema import Row
from gemmexp.results.statistics import clearly_faster

# The data and the recipe are part of `case_id`.
_CONTEST = ["case_id", "model", "layer", "tp", "ep", "device", "timing", "timing_options"]


def best(table: pa.Table) -> pa.Table:
    """The row with the lowest median of each case and layer, for each device model and timing policy."""
    table = table.filter((pc.field("status") == "ok") & ~pc.field("is_baseline"))
    by_speed = pc.sort_indices(table["median_us"]).to_numpy()
    places = table.select(_CONTEST).take(by_speed).append_column("place", pa.array(np.arange(len(table))))
    firsts = places.group_by(_CONTEST).aggregate([("place", "min")])["place_min"].to_numpy()
    return table.take(np.sort(by_speed[firsts]))


def leaders(rows: Sequence[Row]) -> list[Row]:
    """Of one case's rows from one run, the fastest and those that it does not clearly beat.

    One is a winner, and several are a tie. A provider with no rival leads nothing.
    """
    rivals = sorted(
        (row for row in rows if row["status"] == "ok" and not row["is_baseline"]), key=lambda row: row["median_us"]
    )
    if len(rivals) < 2:
        return []
    fastest, *others = rivals
    return [
        fastest,
        *(row for row in others if not clearly_faster(fastest["samples_us"] or (), row["samples_us"] or ())),
    ]

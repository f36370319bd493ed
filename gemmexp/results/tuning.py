"""From rows that timed our configs against each other to the fastest config of each GEMM."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

import pyarrow as pa

from gemmexp.results.schema import json_object


class Winner(NamedTuple):
    kind: str
    problem: str
    """With `kind`, its key in a tuning table."""
    config: str
    median_us: float
    runner_up: float | None
    """The next config's time over this one's."""


def winners(rows: pa.Table) -> dict[str, list[Winner]]:
    """By GPU. Cases that share a key, as 1 and 16 tokens do, choose together among the configs that passed in all."""
    times: dict[tuple[str, str, str], dict[tuple[str, str], dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows.select(["status", "device", "run_id", "case_id", "median_us", "extra"]).to_pylist():
        if row["status"] == "ok" and "gemm_kind" in (extra := json_object(row["extra"], "extra")):
            cases = times[row["device"], extra["gemm_kind"], extra["gemm_problem"]]
            cases[row["run_id"], row["case_id"]][extra["config"]] = row["median_us"]
    found = defaultdict(list)
    for (gpu, kind, problem), cases in times.items():
        everywhere = set.intersection(*map(set, cases.values()))
        if ranking := sorted((geometric_mean(case[each] for case in cases.values()), each) for each in everywhere):
            (median_us, config), others = ranking[0], ranking[1:]
            found[gpu].append(Winner(kind, problem, config, median_us, others[0][0] / median_us if others else None))
    return dict(found)

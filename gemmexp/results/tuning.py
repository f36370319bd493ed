"""From rows that timed our configs against each other to the fastest config of each GEMM."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

import pyarrow as pa

from gemmexp.results.schema import json_object

_TIE = 1.02
"""Configs this close change places from run to run, so the cost model's favourite, which is timed first, stays."""


class Winner(NamedTuple):
    kind: str
    problem: str
    """With `kind`, its key in a tuning table."""
    config: str
    median_us: float
    runner_up: float | None
    """The best other config's time over this one's."""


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
        in_order = (each for each in next(iter(cases.values())) if each in everywhere)
        if us := {each: geometric_mean(case[each] for case in cases.values()) for each in in_order}:
            favourite, fastest = next(iter(us)), min(us, key=us.__getitem__)
            config = favourite if us[favourite] <= _TIE * us[fastest] else fastest
            median_us = us.pop(config)
            found[gpu].append(Winner(kind, problem, config, median_us, min(us.values()) / median_us if us else None))
    return dict(found)

"""How each provider did over an experiment, and how one did against all the others. Equal shapes count once."""

import numpy as np
import pyarrow as pa

from gemmexp.results.cases import ENTRANT
from gemmexp.results.columns import (
    Indices,
    among,
    at,
    count,
    firsts,
    flags,
    geometric_mean,
    group_ids,
    least,
    numbers,
    pick,
    tabulate,
)
from gemmexp.results.ranking import CASE, SETTING, Standings

SCOPE = (*SETTING, "experiment", "op", "variant", "routing", "recipe", "recipe_options")
"""A mean is taken over the cases that agree in these columns."""


def provider_summary(standings: Standings) -> pa.Table:
    """A provider that was unavailable throughout has no line."""
    table, cases = standings.table, _case_rows(standings)
    scopes = group_ids(table, SCOPE)
    lines = group_ids(table, ENTRANT, scopes)
    entries = firsts(group_ids(table, ["case_id"], lines))
    entries = entries[~flags(table, "is_baseline")[entries]]
    ids, rows = group_ids(table.select(ENTRANT).take(entries), ENTRANT, scopes[entries]), standings.standing[entries]
    heads, contests = entries[firsts(ids)], standings.contest[rows]
    times_us = standings.times_us[rows]
    timed, leads = ~np.isnan(times_us), standings.leader[contests] == rows
    won, tie = (among(pa.table({"verdict": standings.verdicts}), "verdict", name) for name in ("winner", "tie"))
    summary = tabulate(
        pick(table, (*SCOPE, *ENTRANT), heads)
        | {
            "cases": np.bincount(scopes[cases])[scopes[heads]],
            "measured": count(ids, timed),
            "wins": count(ids, leads & won[contests]),
            "ties": count(ids, leads & tie[contests] | standings.tied[rows]),
            "speedup": geometric_mean(ids, np.where(timed, numbers(table, "speedup")[rows], np.nan)),
            "of_best": geometric_mean(ids, at(standings.times_us, standings.leader[contests]) / times_us),
            "paired": count(ids, timed & ~standings.paired[contests]) == 0,
            "emulated": count(ids, timed & flags(table, "emulated")[rows]) > 0,
        }
    )
    available = count(ids, ~among(table, "status", "unavailable")[rows]) > 0
    order = np.argsort(scopes[heads], kind="stable")
    return summary.take(order[available[order]])


def versus_cases(standings: Standings, provider: str) -> pa.Table:
    """`provider` against the fastest other one, in each case that it was asked. A ratio above 1 is in its favour."""
    table, times_us = standings.table, standings.times_us
    own = among(table, "provider", provider) & standings.competes
    cases = _case_rows(standings)
    mine = least(standings.contest, np.where(own, np.nan_to_num(times_us, nan=np.inf), np.nan))
    cases = cases[mine[standings.contest[cases]] >= 0]
    mine = mine[standings.contest[cases]]
    rivals = least(standings.contest, np.where(own, np.nan, times_us))[standings.contest[cases]]
    ratios = at(times_us, rivals) / times_us[mine]
    return tabulate(
        pick(table, (*SETTING, "experiment", *CASE), cases)
        | pick(table, (*ENTRANT, "status", "emulated"), mine)
        | {
            "median_us": times_us[mine],
            "rival": pick(table, ["provider"], rivals)["provider"],
            "rival_us": at(times_us, rivals),
            "ratio": ratios,
            "paired": (standings.run[mine] == standings.run[rivals]) | np.isnan(ratios),
        }
    )


def versus_summary(cases: pa.Table) -> pa.Table:
    """From `versus_cases`: the geometric mean of the ratios, and the case with the lowest."""
    ids, ratios = group_ids(cases, SCOPE), numbers(cases, "ratio")
    worst = pick(cases, ("ratio", "layer", "m", "n", "k", "groups", "rival", "case_id"), least(ids, ratios))
    return tabulate(
        pick(cases, (*SCOPE, "provider"), firsts(ids))
        | {"cases": np.bincount(ids), "compared": count(ids, ratios > 0), "ratio": geometric_mean(ids, ratios)}
        | {f"worst_{name}": column for name, column in worst.items()}
        | {"paired": count(ids, ~flags(cases, "paired")) == 0, "emulated": count(ids, flags(cases, "emulated")) > 0}
    )


def _case_rows(standings: Standings) -> Indices:
    """One row for each case of each scope."""
    return firsts(group_ids(standings.table, SCOPE, standings.contest))

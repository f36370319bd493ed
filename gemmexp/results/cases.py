"""The standings as tables: every row with its verdict, and the best provider of each case and layer."""

import numpy as np
import pyarrow as pa

from gemmexp.planning.sizes import SHRUNK
from gemmexp.results.columns import Mask, among, extra_is, least, listed, mentions, pick, tabulate
from gemmexp.results.ranking import CASE, FIGURES, SETTING, Standings
from gemmexp.results.schema import FAILURES
from gemmexp.results.statistics import FEWEST_ROUNDS

ENTRANT = ("provider", "provider_options")


def judged_rows(standings: Standings) -> pa.Table:
    table = standings.table
    return tabulate(
        {name: table[name] for name in ("run_id", *SETTING, *CASE, *ENTRANT, "is_baseline", "emulated", "status")}
        | {"best": standings.leads, "verdict": standings.row_verdicts(), "paired": standings.paired[standings.contest]}
        | {name: table[name] for name in (*FIGURES, "reason", "warnings")}
    )


def best_providers(standings: Standings) -> pa.Table:
    """A line for each case and layer. Where nothing was measured, the provider is null and `status` says why.

    A speedup from too few rounds has no interval here, so that no summary takes it for sure.
    """
    table = standings.table
    places = standings.places
    contests = standings.contest[places]
    leaders = standings.leader[contests]
    nearness = np.select([among(table, "status", *FAILURES), among(table, "status", "unsupported")], [0.0, 1.0], 2.0)
    excuses = least(standings.contest, np.where(standings.competes & ~among(table, "status", "ok"), nearness, np.nan))
    tied = np.flatnonzero(standings.tied)
    tied_with = listed(standings.contest[tied], table["provider"].take(tied), len(standings.leader))
    sure = np.where(standings.rounds[leaders] >= FEWEST_ROUNDS, leaders, -1)
    return tabulate(
        pick(table, (*SETTING, *CASE), places)
        | {"keeps_16_bits": extra_is(table, "keeps_16_bits")[places]}
        | {"shrunk": mentions(table, "warnings", SHRUNK)[places]}
        | pick(table, ["status"], np.where(leaders < 0, excuses[contests], leaders))
        | pick(table, ENTRANT, leaders)
        | {
            "verdict": standings.verdicts.take(contests),
            "tied_with": tied_with.take(contests),
            "paired": standings.paired[contests],
        }
        | pick(table, ("emulated", *FIGURES, "run_id"), leaders)
        | pick(table, ("speedup_low", "speedup_high"), sure)
    )


def failed(best: pa.Table) -> Mask:
    """The lines of `best_providers` whose case was tried, and that no provider could run."""
    return among(best, "status", "unsupported", *FAILURES)

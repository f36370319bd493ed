"""A report's sections as Arrow tables. Each is worked out when it is first asked for."""

from functools import cached_property

import pyarrow as pa

from gemmexp.report.notes import gathered
from gemmexp.results.cases import best_providers, judged_rows
from gemmexp.results.columns import distinct, flags
from gemmexp.results.crossovers import crossovers
from gemmexp.results.models import model_totals
from gemmexp.results.providers import provider_summary, versus_cases, versus_summary
from gemmexp.results.ranking import Standings
from gemmexp.spec.errors import choose

_OWN_PROVIDER = "gemmexp"


class Report:
    """The properties are the sections that `--section` names."""

    def __init__(self, standings: Standings, provider: str | None = None) -> None:
        self.standings, self.provider = standings, _OWN_PROVIDER
        if provider is not None:
            names, _ = distinct(standings.table["provider"].filter(standings.competes).cast(pa.string()))
            self.provider = choose("provider", provider, names.drop_null().to_pylist())

    def section(self, name: str) -> pa.Table:
        return getattr(self, name)

    @cached_property
    def _totals(self) -> pa.Table:
        return model_totals(self.best, self.standings.table)

    @cached_property
    def models(self) -> pa.Table:
        return self._totals.drop_columns("failed")

    @cached_property
    def kept_16_bit(self) -> pa.Table:
        return self.best.filter(flags(self.best, "keeps_16_bits"))

    @cached_property
    def crossovers(self) -> pa.Table:
        return crossovers(self.best, self._totals)

    @cached_property
    def providers(self) -> pa.Table:
        return provider_summary(self.standings)

    @cached_property
    def versus(self) -> pa.Table:
        return versus_summary(self.versus_cases)

    @cached_property
    def versus_cases(self) -> pa.Table:
        return versus_cases(self.standings, self.provider)

    @cached_property
    def best(self) -> pa.Table:
        return best_providers(self.standings)

    @cached_property
    def notes(self) -> pa.Table:
        return gathered(self.standings.table)

    @cached_property
    def rows(self) -> pa.Table:
        return judged_rows(self.standings)

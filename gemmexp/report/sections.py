"""A report's sections as Polars frames. Each is worked out when it is first asked for."""

from functools import cached_property

import polars as pl

from gemmexp.report.notes import gathered
from gemmexp.results.cases import WORKING, best_providers, judged_rows, kept_16_bit
from gemmexp.results.crossovers import crossovers
from gemmexp.results.models import model_totals
from gemmexp.results.providers import provider_summary, versus_cases, versus_summary
from gemmexp.spec.errors import choose

_OWN_PROVIDER = "gemmexp"


class Report:
    """The properties are the sections that `--section` names."""

    def __init__(self, ranking: pl.DataFrame, provider: str | None = None) -> None:
        self.ranking, self.provider = ranking, _OWN_PROVIDER
        if provider is not None:
            names = ranking["provider"].filter(ranking["competes"]).unique(maintain_order=True).drop_nulls()
            self.provider = choose("provider", provider, names)

    def section(self, name: str) -> pl.DataFrame:
        return getattr(self, name).drop(WORKING, strict=False)

    @cached_property
    def models(self) -> pl.DataFrame:
        return model_totals(self.best, self.ranking)

    @cached_property
    def kept_16_bit(self) -> pl.DataFrame:
        return kept_16_bit(self.best)

    @cached_property
    def crossovers(self) -> pl.DataFrame:
        return crossovers(self.best, self.models)

    @cached_property
    def providers(self) -> pl.DataFrame:
        return provider_summary(self.ranking)

    @cached_property
    def versus(self) -> pl.DataFrame:
        return versus_summary(self.versus_cases)

    @cached_property
    def versus_cases(self) -> pl.DataFrame:
        return versus_cases(self.ranking, self.provider)

    @cached_property
    def best(self) -> pl.DataFrame:
        return best_providers(self.ranking)

    @cached_property
    def notes(self) -> pl.DataFrame:
        return gathered(self.ranking)

    @cached_property
    def rows(self) -> pl.DataFrame:
        return judged_rows(self.ranking)

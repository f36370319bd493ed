"""From a case's outcomes to its result rows."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from gemmexp import __version__
from gemmexp.config.job import Job
from gemmexp.planning.command import rerun_command
from gemmexp.planning.ops import OPS, flops, nbytes
from gemmexp.planning.plan import Label, PlannedCase
from gemmexp.results.catalogs import catalog_mark
from gemmexp.results.commit import git_commit
from gemmexp.results.schema import SCHEMA, SCHEMA_VERSION, Row
from gemmexp.results.statistics import speedup, summarize
from gemmexp.results.work_ids import has_other_limits
from gemmexp.spec.canonical import canonical_json, finite, options_text, provider_options
from gemmexp.spec.case import Case
from gemmexp.spec.identity import work_id
from gemmexp.spec.messages import BASELINE, Machine, Outcome

_COLUMNS = frozenset(SCHEMA.names)
_FORMAT_ERRORS = ("format_max_abs", "format_rel_l2", "format_token_median", "format_token_p99")


@dataclass(frozen=True)
class RowMaker:
    """Rows hold only what JSON can: the timestamp is in microseconds since 1970, and an absent column is null."""

    job: Job
    run_id: str
    sweep_id: str | None
    commit: str | None = field(default_factory=git_commit)

    def rows(self, planned: PlannedCase, outcomes: Sequence[Outcome], machine: Machine) -> list[Row]:
        shared = self._run_columns() | asdict(machine)
        baselines = {each.python: each for each in outcomes if each.provider == BASELINE and each.status == "ok"}
        measured = [
            _outcome_columns(planned.case, outcome, baselines.get(outcome.python)) | self._options(outcome)
            for outcome in outcomes
        ]
        return [
            shared
            | planned.columns(label)
            | columns
            | {name: error for name, error in _own_errors(label, outcome).items() if name in _COLUMNS}
            | {
                "extra": canonical_json(_extra(label, outcome) | self._marks(planned, label)),
                "command": rerun_command(self.job, planned, label, self._brought_by(outcome), self._swept(outcome)),
                "warnings": "\n".join((*label.warnings, *outcome.warnings)) or None,
            }
            for label in planned.labels
            for outcome, columns in zip(outcomes, measured, strict=True)
        ]

    def _run_columns(self) -> Row:
        timing = self.job.settings.timing
        return {
            "schema_version": SCHEMA_VERSION,
            "run_id": self.run_id,
            "sweep_id": self.sweep_id,
            "timestamp": time.time_ns() // 1000,
            "experiment": self.job.experiment,
            "timing": timing.name,
            "timing_options": options_text(timing),
            "gemmexp_version": __version__,
        }

    def _marks(self, planned: PlannedCase, label: Label) -> dict[str, Any]:
        """What reports must know of a row beyond its columns."""
        marks: dict[str, Any] = {
            "profiled": self.job.settings.profile,
            "tag": self.job.settings.tag,
            "git_commit": self.commit,
            "shrunk": {name: [asked, ran] for name, asked, ran in label.shrunk},
        }
        marks = {name: value for name, value in marks.items() if value}
        if has_other_limits(options_text(planned.case.recipe)):
            marks["work_id"] = work_id(planned.case)
        if label.shard.keeps_16_bits:
            marks["keeps_16_bits"] = True
        if label.shard.keeps_16_bits or self.job.settings.recipe.is_checkpoints:
            marks["job_recipe"] = self.job.settings.recipe.name
        if OPS[planned.case.op].linear and label.shard.model and label.shard.layer_count:
            marks |= self._catalog_mark
        return marks | planned.marks | label.marks

    @cached_property
    def _catalog_mark(self) -> dict[str, Any]:
        return catalog_mark(self.job.settings.model)

    def _brought_by(self, outcome: Outcome) -> str:
        """The provider to run for this row. Another environment's baseline runs only beside one of its providers."""
        if outcome.provider != BASELINE or not outcome.python:
            return outcome.provider
        return next(name for name, entry in self.job.settings.provider.items() if entry.python == outcome.python)

    def _swept(self, outcome: Outcome) -> dict[str, Any]:
        """What the provider's config does not fix of this outcome's options."""
        if outcome.provider == BASELINE:
            return {}
        provider = self.job.settings.provider[outcome.provider]
        fixed = {name: value for name, value in provider.options.items() if name not in provider.sweep}
        return {name: value for name, value in outcome.options.items() if name not in fixed or fixed[name] != value}

    def _options(self, outcome: Outcome) -> Row:
        if outcome.provider == BASELINE:
            return {"provider_options": canonical_json(_environment(outcome)), "is_baseline": True}
        provider = self.job.settings.provider[outcome.provider]
        options = provider_options(provider.target, {**provider.options, **outcome.options}) | _environment(outcome)
        return {"provider_options": canonical_json(options), "is_baseline": False}


def _own_errors(label: Label, outcome: Outcome) -> dict[str, float | None]:
    """Those that a layer has on its own data. They are null if it has none, and never another layer's."""
    if label.errors is None or outcome.accuracy is None or outcome.provider == BASELINE:
        return {}
    return {name: label.errors.get(name) for name in _FORMAT_ERRORS}


def _extra(label: Label, outcome: Outcome) -> dict[str, Any]:
    own = {name: error for name, error in _own_errors(label, outcome).items() if name not in _COLUMNS}
    return finite({**outcome.extra, **own, **_environment(outcome)})


def _environment(outcome: Outcome) -> dict[str, str]:
    return {"python": outcome.python} if outcome.python else {}


def _outcome_columns(case: Case, outcome: Outcome, baseline: Outcome | None) -> Row:
    """Each field of the outcome and of its accuracy goes to the column of the same name. The samples give the rest."""
    fields = vars(outcome) | (asdict(outcome.accuracy) if outcome.accuracy else {})
    fields |= asdict(outcome.machine) if outcome.machine else {}
    row = {name: value for name, value in fields.items() if name in _COLUMNS}
    row |= {"kernels": outcome.kernels or None}
    work = {"flops": flops(case), "bytes": nbytes(case, baseline=outcome.provider == BASELINE)}
    # A case far too large to run can overflow the columns.
    row |= {name: amount for name, amount in work.items() if 0 < amount < 2**63}
    if outcome.status != "ok":
        return row | {"samples_us": None, "host_us": None, "reason": outcome.reason or "no reason was given"}
    row |= summarize(outcome.samples_us)
    if median_us := row["median_us"]:
        row |= {"tflops": work["flops"] / median_us / 1e6 or None, "gb_per_s": work["bytes"] / median_us / 1e3}
    if baseline and (ratio := speedup(outcome.samples_us, baseline.samples_us)):
        row |= {"speedup": ratio.value, "speedup_low": ratio.low, "speedup_high": ratio.high}
    return row

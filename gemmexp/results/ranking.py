"""Who is fastest in each case, over any number of runs.

Baselines and profiled or failed rows never compete, and nothing is ranked across devices, timing policies or data.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gemmexp.results.catalogs import with_namesakes_told_apart
from gemmexp.results.columns import (
    Floats,
    Indices,
    Mask,
    among,
    at,
    count,
    extra_is,
    flags,
    group_ids,
    least,
    mapped,
    numbers,
)
from gemmexp.results.data_names import with_copies_named_alike
from gemmexp.results.schema import FAILURES
from gemmexp.results.statistics import DRIFT, clearly_faster
from gemmexp.results.store import load_compact, stream_samples

SETTING = ("device", "timing", "timing_options", "data")
"""Times are ranked and summed only where these columns agree."""

LABELS = ("model", "layer", "tp", "ep", "tokens", "routing", "recipe")
"""With the case, these tell one place in a model from another."""

CASE = (
    *("case_id", "op", "variant", "model", "layer", "layer_count", "tokens", "m", "n", "k", "groups", "tp", "ep"),
    *("routing", "microbatches", "bias", "out_dtype", "grad_dtype", "seed", "recipe", "recipe_options"),
)
FIGURES = (
    *("median_us", "p20_us", "p80_us", "tflops", "gb_per_s", "speedup", "speedup_low", "speedup_high"),
    *("kernel_rel_l2", "format_rel_l2", "format_max_abs"),
)
_ENTRY = ("provider", "provider_options", "is_baseline")
_LONGEST_SPLITS = 24
_READ = (
    *(*SETTING, *CASE, *FIGURES, "run_id", "timestamp", "experiment", "splits", "roofline_fraction"),
    *("provider_version", *_ENTRY, "emulated", "status", "reason", "warnings", "extra"),
)


def best(table: pa.Table) -> pa.Table:
    """The fastest correct row of each case and layer, for each device model and timing policy.

    A provider's latest attempt at a case stands, so one that has since failed is out.
    """
    contests = group_ids(with_copies_named_alike(table)[0], ("case_id", *SETTING))
    entries, places = group_ids(table, _ENTRY, contests), group_ids(table, LABELS, contests)
    times_us = np.where(flags(table, "is_baseline"), np.nan, usable_times(table))
    still_right = ~np.isnan(times_us[standing_rows(table, entries)[entries]])
    latest = np.zeros(len(table), bool)
    latest[standing_rows(table, group_ids(table, _ENTRY, places))] = True
    fastest = least(places, np.where(latest & still_right, times_us, np.nan))
    return table.take(np.sort(fastest[fastest >= 0]))


def usable_times(table: pa.Table) -> Floats:
    """The medians, with NaN for rows that failed or ran under a profiler."""
    medians = numbers(table, "median_us")
    usable = among(table, "status", "ok") & ~extra_is(table, "profiled") & (medians > 0) & np.isfinite(medians)
    return np.where(usable, medians, np.nan)


def standing_rows(table: pa.Table, ids: Indices) -> Indices:
    """The row that speaks for each group: its latest attempt, if there was one.

    An environment that lacks a provider says nothing against the one that measured it.
    """
    attempted = among(table, "status", "ok", *FAILURES) & ~extra_is(table, "profiled")
    tier = np.where(attempted, 2, ~among(table, "status", "unavailable"))
    top = np.zeros(ids.max(initial=-1) + 1, np.intp)
    np.maximum.at(top, ids, tier)
    return least(ids, np.where(tier == top[ids], ages(table), np.nan))


def ages(table: pa.Table) -> Floats:
    """Lower for later rows."""
    return -table["timestamp"].cast(pa.int64()).fill_null(0).to_numpy().astype(np.float64)


def _with_given_splits_named(table: pa.Table) -> pa.Table:
    """Recorded splits have no `routing`, which is what tells one spread of the rows from another in a summary."""

    def name(splits: str | None) -> str | None:
        if splits is None or len(splits) <= _LONGEST_SPLITS:
            return splits
        return f"{splits[: _LONGEST_SPLITS - 10].rpartition(',')[0]},... #{zlib.crc32(splits.encode()) >> 8:06x}"

    given = table["routing"].is_null().to_numpy() & table["splits"].is_valid().to_numpy()
    if not given.any():
        return table
    names = mapped(table["splits"], name).cast(pa.string())
    routing = pc.coalesce(table["routing"].cast(pa.string()), names).combine_chunks().dictionary_encode()
    return table.set_column(table.column_names.index("routing"), "routing", routing)


class Standings:
    """A contest is a case in one setting, whatever its labels and runs. An entrant is a provider with its options.

    Of an entrant's rows in a contest, one stands and the others point to it. `leader`, `paired` and `verdicts` have
    an element for each contest, and the other arrays one for each row.
    """

    def __init__(self, table: pa.Table, samples_us: Iterable[pa.Array]) -> None:
        """`samples_us` is that column in pieces, which `table` then need not have."""
        (table,) = with_copies_named_alike(table)
        self.table = table = with_namesakes_told_apart(_with_given_splits_named(table))
        self.contest = group_ids(table, ("case_id", *SETTING))
        self.run = group_ids(table, ["run_id"])
        entries = group_ids(table, _ENTRY, self.contest)
        self.standing = standing_rows(table, entries)[entries]
        self.stands = self.standing == np.arange(len(table))
        self.competes = self.stands & ~flags(table, "is_baseline")
        self.times_us = np.where(self.competes, usable_times(table), np.nan)
        self.leader = least(self.contest, self.times_us)
        timed, leaders = ~np.isnan(self.times_us), self.leader[self.contest]
        rivals, same_run = timed & (leaders != np.arange(len(table))), self.run == self.run[leaders]
        self.paired = count(self.contest, rivals & ~same_run) == 0
        # Samples of different runs do not pair up, so the lead must exceed both the drift and the samples' spread.
        beaten = self.times_us > at(self.times_us, leaders) * (1 + DRIFT)
        beaten &= ~(numbers(table, "p20_us") <= at(numbers(table, "p80_us"), leaders))
        # The baselines show whether one run had the slower machine.
        speedups = numbers(table, "speedup")
        beaten &= ~(at(speedups, leaders) <= speedups * (1 + DRIFT))
        pairs = np.flatnonzero(rivals & same_run)
        self.rounds = np.zeros(len(table), np.intp)
        beaten[pairs] = _clear_leads(leaders[pairs], pairs, self._counting_rounds(samples_us), len(table))
        self.tied = rivals & ~beaten
        outcomes = [self.leader < 0, count(self.contest, rivals) == 0, count(self.contest, self.tied) > 0]
        self.verdicts = (
            pa.array(["none", "only", "tie", "winner"]).dictionary_encode().take(np.select(outcomes, [0, 1, 2], 3))
        )

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> "Standings":
        return cls(load_compact(files, _READ), stream_samples(files))

    @classmethod
    def of_table(cls, table: pa.Table) -> "Standings":
        return cls(table.select(_READ).combine_chunks(), table["samples_us"].chunks)

    @property
    def current(self) -> Mask:
        """The rows that hold the standing measurement, under any of its labels."""
        return self.run == self.run[self.standing]

    @cached_property
    def places(self) -> Indices:
        """A row for each place that a contest has in a model: the latest with those labels."""
        return least(group_ids(self.table, LABELS, self.contest), ages(self.table))

    @property
    def leads(self) -> Mask:
        return self.current & (self.standing == self.leader[self.contest])

    def row_verdicts(self) -> pa.Array:
        """The contest's verdict for its leader and those tied with it, and null for the rest."""
        return self.verdicts.take(pa.array(self.contest, mask=~(self.leads | self.current & self.tied[self.standing])))

    def _counting_rounds(self, samples_us: Iterable[pa.Array]) -> Iterator[pa.Array]:
        start = 0
        for piece in samples_us:
            self.rounds[start : start + len(piece)] = pc.list_value_length(piece).fill_null(0)
            start += len(piece)
            yield piece


def _clear_leads(leaders: Indices, rivals: Indices, samples_us: Iterable[pa.Array], all_rows: int) -> Mask:
    """Judges each pair of rows as soon as both have been read, and holds only the samples that are still wanted."""
    clear = np.zeros(len(rivals), bool)
    ready_at = np.maximum(leaders, rivals)
    order = np.argsort(ready_at, kind="stable")
    wanted_until = np.zeros(all_rows, np.intp)
    for rows in (leaders, rivals):
        np.maximum.at(wanted_until, rows, ready_at)
    ready_at = ready_at[order]
    held: list[pa.Array] = []
    held_rows, start = np.arange(0), 0
    for piece in samples_us:
        end = start + len(piece)
        samples, rows = pa.concat_arrays([*held, piece]), np.append(held_rows, np.arange(start, end))
        due = order[np.searchsorted(ready_at, start) : np.searchsorted(ready_at, end)]
        clear[due] = clearly_faster(*(samples.take(np.searchsorted(rows, side[due])) for side in (leaders, rivals)))
        keep = wanted_until[rows] >= end
        held, held_rows, start = [samples.filter(keep)], rows[keep], end
    return clear

"""From a job's settings to the list of cases to measure."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gemmexp.config.errors import InputError
from gemmexp.config.job import Job, Settings
from gemmexp.planning.case import Case
from gemmexp.planning.identity import canonical_json, case_id, recipe_options
from gemmexp.planning.ops import OPS
from gemmexp.planning.routing import ROUTINGS, route
from gemmexp.planning.sharding import Shard, count_shards, shards
from gemmexp.planning.sizes import Sizes, shrink, shrink_warning, typed_sizes

MOST_CASES = 100_000


@dataclass(frozen=True)
class Label:
    """One place in the model where a case occurs. `shard` is not shrunk; `routing` is None for given splits."""

    shard: Shard
    routing: str | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class PlannedCase:
    """Work that is measured once, and gets rows under each of its labels."""

    case_id: str
    case: Case
    labels: tuple[Label, ...]

    def columns(self, label: Label) -> dict[str, Any]:
        """The case columns of a result row."""
        case, shard = self.case, label.shard
        return {
            "case_id": self.case_id,
            "op": case.op,
            "variant": case.variant,
            "model": shard.model,
            "layer": shard.layer,
            "layer_count": shard.layer_count,
            "tokens": None,
            "m": case.m,
            "n": case.n,
            "k": case.k,
            "groups": case.groups,
            "tp": shard.tp,
            "ep": shard.ep,
            "routing": label.routing,
            "splits": canonical_json(case.splits),
            "microbatches": case.microbatches,
            "bias": case.bias,
            "out_dtype": case.out_dtype,
            "grad_dtype": case.grad_dtype,
            "data": case.data,
            "seed": case.seed,
            "recipe": case.recipe.name,
            "recipe_options": recipe_options(case.recipe),
        }


def checked(jobs: Iterable[Job]) -> list[Job]:
    """Refuse whatever `plan` would refuse in any of `jobs`, without building a case."""
    accepted, total = [], 0
    for job in jobs:
        rows, routings = _rows_and_routings(job)
        total += count_shards(job) * len(rows) * len(routings) * len(_variants(job))
        if total > MOST_CASES:
            raise InputError(f"this asks for at least {total:,} cases, more than the limit of {MOST_CASES:,}")
        list(shards(job))
        accepted.append(job)
    return accepted


def plan(job: Job, shrunk: bool = False) -> list[PlannedCase]:
    settings = job.settings
    op = job.choose("op", "op", settings.op, OPS)
    rows, routings = _rows_and_routings(job)
    keep = typed_sizes(job.typed)
    all_shards = list(shards(job))
    effective_tps = {1, *(shard.tp for shard in all_shards if shard.divided)}
    labels: dict[Case, dict[object, Label]] = {}
    for shard, m, routing, variant in itertools.product(all_shards, rows, routings, _variants(job)):
        uses = OPS[op][variant].uses
        asked = Sizes(m, shard.n, shard.k, shard.groups, settings.microbatches if "microbatches" in uses else None)
        sizes = shrink(asked, keep) if shrunk else asked
        warnings = [shrink_warning(asked, sizes)] if sizes != asked else []
        if shard.tp not in effective_tps:
            warnings.append(f"tp={shard.tp} divides nothing: it applies to a model's split layers, when ep is 1")
        case = Case(
            op=op,
            variant=variant,
            m=sizes.m,
            n=sizes.n,
            k=sizes.k,
            splits=route(routing, sizes.m, sizes.groups, settings.seed)
            if routing
            else _fitted(settings.splits or (), sizes),
            recipe=settings.recipe,
            microbatches=sizes.microbatches,
            bias=settings.bias and "bias" in uses,
            out_dtype=_out_dtype(settings),
            grad_dtype=settings.grad_dtype if "grad_dtype" in uses else None,
            data=settings.data,
            seed=settings.seed,
        )
        row_key = (shard.layer, shard.tp, shard.ep)
        labels.setdefault(case, {}).setdefault(row_key, Label(shard, routing, tuple(warnings)))
    return [PlannedCase(case_id(case), case, tuple(found.values())) for case, found in labels.items()]


def _variants(job: Job) -> list[str]:
    op = job.choose("op", "op", job.settings.op, OPS)
    names = job.settings.variant or [next(iter(OPS[op]))]
    return [job.choose("variant", f"{op} variant", name, OPS[op]) for name in names]


def _rows_and_routings(job: Job) -> tuple[Sequence[int], Sequence[str | None]]:
    settings, splits = job.settings, job.settings.splits
    if splits is None:
        return settings.m, [job.choose("routing", "routing", name, ROUTINGS) for name in settings.routing]
    if "m" in job.typed and settings.m != (sum(splits),):
        raise InputError(f"splits add up to {sum(splits)} rows, which is not m; leave m out")
    if "groups" in job.typed and settings.groups not in (None, (len(splits),)):
        raise InputError(f"splits has {len(splits)} experts, which is not groups; leave groups out")
    if "routing" in job.typed:
        raise InputError("routing and splits both set the rows of each expert; give one of them")
    return [sum(splits)], [None]


def _fitted(splits: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    """Given splits at shrunk sizes: neighbours are merged and the rows scaled. At full size nothing changes."""
    starts = [0, *itertools.accumulate(splits)]
    edges = [starts[group * len(splits) // sizes.groups] * sizes.m // starts[-1] for group in range(sizes.groups + 1)]
    return tuple(end - start for start, end in itertools.pairwise(edges))


def _out_dtype(settings: Settings) -> Literal["bf16", "fp16"]:
    return settings.out_dtype or ("fp16" if settings.recipe.x.element == "fp16" else "bf16")

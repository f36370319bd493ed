"""From a job's settings to the list of cases to measure."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gemmexp.config.job import Job, Settings
from gemmexp.models.expert_loads import loads_of
from gemmexp.planning.axes import Axes, axes_of
from gemmexp.planning.cautions import cautions_of
from gemmexp.planning.moe_layers import activation_of
from gemmexp.planning.ops import OPS
from gemmexp.planning.real_data import RealData
from gemmexp.planning.recipes import out_dtype_of, recipe_of
from gemmexp.planning.routing import capped, replayed, route
from gemmexp.planning.sharding import Shard
from gemmexp.planning.sizes import SHRUNK, Sizes, shrink, shrink_m, typed_sizes
from gemmexp.spec.canonical import canonical_json, options_text
from gemmexp.spec.case import Case
from gemmexp.spec.identity import case_id
from gemmexp.spec.values import CHECKPOINT


@dataclass(frozen=True)
class Label:
    """One place in the model where a case occurs. `shard` is not shrunk; `routing` is None for given splits.

    `tokens` is the m of a gemm job, whatever rows a layer gets of them.
    """

    shard: Shard
    routing: str | None
    tokens: int | None
    warnings: tuple[str, ...]
    shrunk: tuple[tuple[str, int, int], ...] = ()
    """Each size that was shrunk for want of a GPU: its name, as asked for, and as it ran."""
    data: str | None = None
    errors: Mapping[str, float] | None = field(default=None, compare=False)
    """With data=checkpoint, this layer's format errors. They replace its case's, which serves other layers too."""

    @property
    def marks(self) -> dict[str, Any]:
        """For a row's `extra`: what the layer is in a Hugging Face model."""
        shard = self.shard
        kind = shard.source and shard.source.kind
        stored = Counter(each.name for each in shard.source.stored) if shard.source else {}
        marks: dict[str, Any] = {"modules": shard.modules, "layer_kind": kind != shard.layer and kind}
        marks["checkpoint_recipes"] = dict(stored) if stored.keys() - {"bf16", "fp16"} else None
        return {name: value for name, value in marks.items() if value}


@dataclass(frozen=True)
class PlannedCase:
    """Work that is measured once, and gets rows under each of its labels."""

    case_id: str
    case: Case
    labels: tuple[Label, ...]

    @property
    def marks(self) -> dict[str, Any]:
        """The case's fields that have no column."""
        return {"top_k": self.case.top_k, "activation": self.case.activation} if self.case.top_k else {}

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
            "tokens": label.tokens,
            "m": case.m or None,
            "n": case.n,
            "k": case.k,
            "groups": case.groups or None,
            "tp": shard.tp,
            "ep": shard.ep,
            "routing": label.routing,
            "splits": canonical_json(case.splits) if case.splits else None,
            "microbatches": case.microbatches,
            "bias": case.bias,
            "out_dtype": case.out_dtype,
            "grad_dtype": case.grad_dtype,
            "data": label.data or case.data,
            "seed": case.seed,
            "recipe": case.recipe.name,
            "recipe_options": options_text(case.recipe),
        }


def checked(jobs: Iterable[Job]) -> list[Job]:
    """Refuse whatever `plan` would refuse in any of `jobs`, without building a case."""
    accepted, cases = [], 0
    for job in jobs:
        cases += axes_of(job, cases).cases
        accepted.append(job)
    return accepted


def plan(job: Job, shrunk: bool = False) -> list[PlannedCase]:
    """With data=checkpoint, the errors and the routing are those that the cache has by now."""
    settings, axes, keep = job.settings, axes_of(job), typed_sizes(job.typed)
    every_m = {m for shard in axes.shards for m in axes.m_of(shard)}
    smaller_m = shrink_m(every_m, OPS[axes.op].whole_layers) if shrunk and "m" not in keep else {}
    real = RealData.of(settings)
    labels: dict[Case, dict[object, Label]] = {}
    for shard, cautions in zip(axes.shards, cautions_of(settings, axes, real), strict=True):
        errors = (real.capture.errors(shard.layer, recipe_of(settings, shard)) or {}) if real else None
        for m, routing, variant in itertools.product(axes.m_of(shard), axes.routings_of(shard), axes.variants):
            groups = shard.groups if axes.is_grouped(shard) else 0
            asked = Sizes(m, shard.n, shard.k, groups, _microbatches(settings, axes.op, variant))
            sizes = shrink(replace(asked, m=smaller_m.get(m, m)), keep) if shrunk else asked
            changes = tuple((key, was, now) for key, was in vars(asked).items() if (now := vars(sizes)[key]) != was)
            warnings = [f"{SHRUNK}: " + ", ".join("{} {} -> {}".format(*each) for each in changes)] if changes else []
            tokens = sizes.m if OPS[axes.op].tokens else None
            label = Label(shard, routing, tokens, (*warnings, *cautions), changes, settings.data, errors)
            case = _case(settings, axes, variant, label, sizes, real)
            labels.setdefault(case, {}).setdefault((shard.layer, shard.tp, shard.ep, label.tokens), label)
    return [PlannedCase(case_id(case), case, tuple(found.values())) for case, found in labels.items()]


def _case(settings: Settings, axes: Axes, variant: str, label: Label, sizes: Sizes, real: RealData | None) -> Case:
    shard = label.shard
    op, variant = (axes.is_grouped(shard) and OPS[axes.op][variant].routed_as) or (axes.op, variant)
    uses, rows = OPS[op][variant].uses, axes.rows(shard, sizes.m, sizes.groups)
    case = Case(
        op=op,
        variant=variant,
        m=rows,
        n=sizes.n,
        k=sizes.k,
        splits=_splits(settings, label, replace(sizes, m=rows), real),
        recipe=recipe_of(settings, shard),
        microbatches=sizes.microbatches,
        bias=settings.bias and "bias" in uses,
        out_dtype=out_dtype_of(settings),
        grad_dtype=settings.grad_dtype if "grad_dtype" in uses else None,
        data=real.data(shard.layer) if real else settings.data,
        seed=settings.seed,
    )
    if not OPS[op].whole_layers:
        return case
    if label.routing:
        splits = capped(case.splits, sizes.m)
    else:
        given = settings.splits or ()
        splits = _fitted(given, replace(sizes, m=min(sum(given), sizes.m * (shard.top_k or 1))))
    return replace(case, m=sizes.m, splits=splits, top_k=shard.top_k, activation=activation_of(settings))


def _splits(settings: Settings, label: Label, sizes: Sizes, real: RealData | None) -> tuple[int, ...]:
    if not label.routing:
        return _fitted(settings.splits, sizes) if sizes.groups and settings.splits else ()
    loads: Sequence[float] | None = loads_of(label.routing)
    if real and label.routing == CHECKPOINT:
        loads = real.loads(label.shard.layer, label.tokens or sizes.m)
    if loads:
        return _fitted(replayed(loads, sizes.m, label.shard.groups), sizes)
    return route("random" if label.routing == CHECKPOINT else label.routing, sizes.m, sizes.groups, settings.seed)


def _microbatches(settings: Settings, op: str, variant: str) -> int | None:
    declared = OPS[op][variant]
    return settings.microbatches or declared.microbatches if "microbatches" in declared.uses else None


def _fitted(splits: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    """Given splits at shrunk sizes: neighbours are merged and the rows scaled. At full size nothing changes."""
    starts = [0, *itertools.accumulate(splits)]
    edges = [starts[group * len(splits) // sizes.groups] * sizes.m // starts[-1] for group in range(sizes.groups + 1)]
    return tuple(end - start for start, end in itertools.pairwise(edges))

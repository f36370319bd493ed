"""The values that a job combines, with the names that planning owns checked."""

from dataclasses import dataclass

from gemmexp.config.job import Job
from gemmexp.models.expert_loads import loads_of
from gemmexp.planning.ops import OPS
from gemmexp.planning.routing import ROUTINGS
from gemmexp.planning.sharding import Shard, count_shards, shards
from gemmexp.spec.errors import InputError, fold
from gemmexp.spec.values import CHECKPOINT, LARGEST_SIZE, MOST_CASES


@dataclass(frozen=True)
class Axes:
    """`m` is (0,) for the quantize op. `routings` is (None,) when splits are given.

    With `own_m`, a layer that has values of m keeps them.
    """

    op: str
    variants: tuple[str, ...]
    m: tuple[int, ...]
    own_m: bool
    routings: tuple[str | None, ...]
    shards: tuple[Shard, ...]

    def routes(self, shard: Shard) -> bool:
        """Whether m counts tokens, which this layer shares out among experts."""
        return shard.routed and OPS[self.op].tokens

    def is_grouped(self, shard: Shard) -> bool:
        return OPS[self.op].experts or self.routes(shard) or shard.batched

    def m_of(self, shard: Shard) -> tuple[int, ...]:
        return shard.m if shard.m and self.own_m else self.m

    def routings_of(self, shard: Shard) -> tuple[str | None, ...]:
        if shard.batched:
            return ("uniform",)
        return self.routings if self.is_grouped(shard) else (None,)

    def rows(self, shard: Shard, m: int, groups: int) -> int:
        """The rows multiplied. Ranks that share their tokens (tp) and hold different experts (ep) split the rows."""
        if shard.batched:
            return m * groups
        if not self.routes(shard):
            return m
        return -(-m * (shard.top_k or 1) // min(shard.tp, shard.ep or 1))

    @property
    def cases(self) -> int:
        """Before equal ones are merged."""
        return sum(len(self.routings_of(shard)) * len(self.m_of(shard)) for shard in self.shards) * len(self.variants)


def axes_of(job: Job, earlier_cases: int = 0) -> Axes:
    """Raises InputError for all that cannot be planned. `earlier_cases` count towards the limit."""
    op = job.choose("op", "op", job.settings.op, OPS)
    variants = _variants(job, op)
    m, routings = _m_and_routings(job, op)
    _check_limit(earlier_cases + count_shards(job, op) * len(variants))
    own_m = not OPS[op].quantizer and "m" not in job.typed and routings != (None,)
    axes = Axes(op, variants, m, own_m, routings, tuple(shards(job, op)))
    _check_limit(earlier_cases + axes.cases)
    if job.settings.text and not (OPS[op].tokens and OPS[op].linear):
        raise InputError(f"data=checkpoint has the inputs of a model's GEMMs, and none for op={op}; set op=gemm")
    for shard in axes.shards:
        _check(job, axes, shard)
    return axes


def _check(job: Job, axes: Axes, shard: Shard) -> None:
    if job.settings.recipe.is_checkpoints and shard.source and not shard.source.stored[0].has_recipe:
        stores = f"{shard.model} stores {shard.layer} in {shard.source.stored[0]}"
        raise InputError(f"recipe=checkpoint: {stores}, which no recipe covers; name a recipe instead")
    if not axes.is_grouped(shard):
        return
    if axes.routes(shard) and shard.top_k is None:
        owner = f"model {shard.model}" if shard.model else f"shape {shard.layer!r}"
        raise InputError(f"{owner} lacks top_k, the experts that each token goes to; add it, or set op=grouped")
    most, splits = max(axes.m_of(shard)), job.settings.splits
    if OPS[axes.op].whole_layers and splits and sum(splits) > (choices := min(axes.m) * (shard.top_k or 1)):
        raise InputError(f"splits add up to {sum(splits)} rows, more than the {choices} choices of m x top_k")
    if (rows := axes.rows(shard, most, shard.groups)) > LARGEST_SIZE:
        raise InputError(f"m={most} gives layer {shard.layer!r} {rows} rows; sizes must be below 2^31")
    for routing in filter(None, axes.routings_of(shard)):
        if (loads := loads_of(routing)) and shard.routed and not _is_one_ranks(shard, len(loads)):
            experts = f"{shard.groups} on a rank" + f" at ep={shard.ep}" * bool(shard.ep)
            raise InputError(f"routing: {routing} has {len(loads)} experts, and layer {shard.layer!r} has {experts}")


def _is_one_ranks(shard: Shard, experts: int) -> bool:
    """Whether loads for that many experts are the layer's, or those of one of its ranks."""
    return shard.groups in (experts, -(-experts // shard.ep)) if shard.ep else shard.groups <= experts


def _check_limit(cases: int) -> None:
    if cases > MOST_CASES:
        raise InputError(f"this asks for at least {cases:,} cases, more than the limit of {MOST_CASES:,}")


def _variants(job: Job, op: str) -> tuple[str, ...]:
    names = job.settings.variant or ()
    if "op" in job.typed and "variant" not in job.typed:
        # The experiment's variants may be those of the op that the command line displaced.
        names = tuple(name for name in names if not _other_op(name, op))
    for name in names:
        if owner := _other_op(name, op):
            raise job.refusal(
                "variant", f"{name} is a variant of op={owner}; set that, or choose from {', '.join(OPS[op].variants)}"
            )
    chosen = [job.choose("variant", f"{op} variant", name, OPS[op].variants) for name in names]
    return tuple(dict.fromkeys(chosen or [next(iter(OPS[op].variants))]))


def _other_op(variant: str, op: str) -> str | None:
    """The op that has `variant`, unless that is `op` itself."""
    owners = [owner for owner in OPS if fold(variant) in OPS[owner].variants]
    return None if op in owners else next(iter(owners), None)


def _m_and_routings(job: Job, op: str) -> tuple[tuple[int, ...], tuple[str | None, ...]]:
    settings, splits = job.settings, job.settings.splits
    if splits is None or not OPS[op].experts:
        known = [*ROUTINGS, *[CHECKPOINT] * bool(settings.text)]
        names = [CHECKPOINT] if settings.text and not {"routing"} & {*job.typed, *job.set_by} else settings.routing
        routings = tuple(name if loads_of(name) else job.choose("routing", "routing", name, known) for name in names)
        return (0,) if OPS[op].quantizer else settings.m, routings
    m: tuple[int, ...] = (sum(splits),)
    if OPS[op].whole_layers:
        m = settings.m if "m" in job.typed else (-(-sum(splits) // (settings.top_k or settings.model.top_k or 1)),)
    elif "m" in job.typed and settings.m != m:
        raise InputError(f"splits add up to {sum(splits)} rows, which is not m; leave m out")
    if "groups" in job.typed and settings.groups not in (None, (len(splits),)):
        raise InputError(f"splits has {len(splits)} experts, which is not groups; leave groups out")
    if "routing" in job.typed:
        raise InputError("routing and splits both set the rows of each expert; give one of them")
    return m, (None,)

"""What one rank holds of a model: each layer's weight and its local experts, for each parallel size."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gemmexp.config.catalog import Layer
from gemmexp.config.errors import InputError
from gemmexp.config.job import Job
from gemmexp.config.values import MOST_GROUPS


@dataclass(frozen=True, kw_only=True)
class Shard:
    """`model` is None for a shape given by hand, and `ep` when the experts were counted by hand."""

    model: str | None
    layer: str
    layer_count: int
    tp: int
    ep: int | None
    n: int
    k: int
    groups: int
    divided: bool


def count_shards(job: Job) -> int:
    return len(_layers(job)) * len(job.settings.tp) * len(_local_experts(job))


def shards(job: Job) -> Iterator[Shard]:
    settings = job.settings
    for (name, layer), tp, (ep, groups) in itertools.product(_layers(job).items(), settings.tp, _local_experts(job)):
        sizes = {"n": layer.n, "k": layer.k}
        # Expert parallelism shares out whole experts, as serving engines do.
        axis = layer.split if tp > 1 and ep in (None, 1) else None
        if axis:
            if sizes[axis] % tp:
                raise InputError(f"tp={tp} does not divide {axis}={sizes[axis]} of layer {name!r}")
            sizes[axis] //= tp
        yield Shard(
            model=None if settings.shapes else settings.model.name,
            layer=name,
            layer_count=layer.count,
            tp=tp,
            ep=ep,
            n=sizes["n"],
            k=sizes["k"],
            groups=groups,
            divided=axis is not None,
        )


def _layers(job: Job) -> Mapping[str, Layer]:
    settings = job.settings
    layers = settings.model.layers
    if settings.shapes:
        layers = {shape.name: Layer(n=shape.n, k=shape.k) for shape in settings.shapes}
    if settings.layers is None:
        return layers
    return {name: layers[name] for name in (job.choose("layers", "layer", name, layers) for name in settings.layers)}


def _local_experts(job: Job) -> list[tuple[int | None, int]]:
    """Pairs of ep and the experts on this rank."""
    settings, experts = job.settings, job.settings.model.experts
    if settings.splits or settings.groups:
        if "ep" in job.typed and settings.ep != (1,):
            rival = "splits" if settings.splits else "groups"
            raise InputError(f"ep and {rival} both set the number of local experts; give one of them")
        counts = (len(settings.splits),) if settings.splits else settings.groups or ()
        return [(None, groups) for groups in counts]
    for ep in settings.ep:
        if experts is None and ep > 1:
            raise InputError(
                f"ep={ep}, but model {settings.model.name} has no experts; set groups= to the local experts"
            )
        if experts and experts % ep:
            raise InputError(f"ep={ep} does not divide the {experts} experts of {settings.model.name}; or set groups=")
        if experts and experts // ep > MOST_GROUPS:
            raise InputError(f"ep={ep} leaves {experts // ep} local experts, more than the limit of {MOST_GROUPS}")
    return [(ep, (experts or 1) // ep) for ep in settings.ep]

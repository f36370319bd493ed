"""What one rank holds of a model: each layer's weight and its local experts, for each parallel size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gemmexp.config.job import Job
from gemmexp.models.catalog import DerivedLayer, Layer
from gemmexp.models.expert_loads import loads_of
from gemmexp.models.module_patterns import module_patterns
from gemmexp.planning.moe_layers import whole_layers
from gemmexp.planning.ops import OPS
from gemmexp.spec.errors import InputError
from gemmexp.spec.values import MOST_GROUPS


@dataclass(frozen=True, kw_only=True)
class Shard:
    """`model` is None for a shape given by hand, and `ep` when the experts were counted by hand.

    `m` is the layer's own, if it has any. Each of a `batched` layer's `groups` has m rows.
    `source` is the layer of a Hugging Face model, and `modules` its patterns.
    """

    model: str | None
    layer: str
    layer_count: int | None
    tp: int
    ep: int | None
    m: tuple[int, ...] | None
    n: int
    k: int
    groups: int
    divided: bool
    routed: bool
    keeps_16_bits: bool
    top_k: int | None = None
    batched: bool = False
    source: DerivedLayer | None = field(default=None, compare=False)
    modules: tuple[str, ...] = ()


def count_shards(job: Job, op: str) -> int:
    return sum(len(_local_experts(job, op, layer)) * len(_own(job, layer, "tp")) for layer in _layers(job, op).values())


def shards(job: Job, op: str) -> Iterator[Shard]:
    settings, layers = job.settings, _layers(job, op)
    routed, modules = _routed(job, op, layers), {} if settings.shapes else module_patterns(settings.model)
    places = (
        itertools.product([name], _own(job, layer, "tp"), _local_experts(job, op, layer))
        for name, layer in layers.items()
    )
    for name, tp, (ep, groups) in itertools.chain.from_iterable(places):
        layer = layers[name]
        sizes = {"n": layer.n, "k": layer.k}
        # Expert parallelism shares out whole experts, as serving engines do.
        axis = layer.split if tp > 1 and (name not in routed or ep in (None, 1)) else None
        if axis:
            sizes[axis] = _part(name, layer, sizes[axis], tp)
        yield Shard(
            model=None if settings.shapes else settings.model.name,
            layer=name,
            layer_count=layer.count,
            tp=tp,
            ep=ep,
            m=layer.m,
            n=sizes["n"],
            k=sizes["k"],
            groups=groups if name in routed and layer.batch == 1 else layer.batch,
            divided=axis is not None,
            routed=name in routed and layer.batch == 1,
            top_k=settings.top_k or layer.top_k or settings.model.top_k,
            batched=layer.batch > 1 and not OPS[op].quantizer,
            keeps_16_bits=layer.keeps_16_bits and not OPS[op].quantizer,
            source=layer if isinstance(layer, DerivedLayer) else None,
            modules=tuple(modules.get(name, ())),
        )


def _own(job: Job, layer: Layer, key: str) -> tuple[int, ...]:
    return (key not in job.typed and getattr(layer, key)) or getattr(job.settings, key)


def _part(name: str, layer: Layer, size: int, tp: int) -> int:
    """One rank's share of the split axis."""
    derived = layer if isinstance(layer, DerivedLayer) else None
    if layer.heads and layer.heads % tp:
        raise InputError(f"tp={tp} does not divide the {layer.heads} heads (num_attention_heads) of layer {name!r}")
    if layer.heads and layer.kv_heads:
        if max(layer.kv_heads, tp) % min(layer.kv_heads, tp):
            raise InputError(
                f"tp={tp} neither divides the {layer.kv_heads} KV heads (num_key_value_heads) of layer {name!r} "
                "nor is a multiple of them"
            )
        # With fewer KV heads than ranks, each rank holds a copy of one.
        kv_size = (derived and derived.kv_size) or size // (layer.heads + 2 * layer.kv_heads) * 2 * layer.kv_heads
        return (size - kv_size) // tp + kv_size // min(layer.kv_heads, tp)
    if size % tp:
        origin = f", which comes from {derived.field}" if derived and derived.field else ""
        raise InputError(f"tp={tp} does not divide {layer.split}={size} of layer {name!r}{origin}")
    return size // tp


def _layers(job: Job, op: str) -> Mapping[str, Layer]:
    settings = job.settings
    layers: Mapping[str, Layer] = settings.model.layers
    if settings.shapes:
        layers = {shape.name: Layer(n=shape.n, k=shape.k, count=None) for shape in settings.shapes}
    elif OPS[op].whole_layers:
        layers = whole_layers(settings)
    if settings.layers is None:
        return layers
    named: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        named[name].append(name)
        # Where each block has layers of its own, down stands for down.0, down.1 and so on.
        if isinstance(layer, DerivedLayer) and (plain := name.partition(".")[0]) not in layers:
            named[plain].append(name)
    chosen = (named[job.choose("layers", "layer", name, named)] for name in settings.layers)
    return {name: layers[name] for names in chosen for name in names}


def _routed(job: Job, op: str, layers: Mapping[str, Layer]) -> frozenset[str]:
    """The layers that have a weight for each local expert."""
    settings = job.settings
    if OPS[op].whole_layers:
        return frozenset(layers)
    known = frozenset() if settings.shapes else settings.model.routed
    if OPS[op].experts and (settings.splits or not known & layers.keys()):
        return frozenset(layers if settings.splits or settings.groups or not known else ())
    return known


def _local_experts(job: Job, op: str, layer: Layer) -> list[tuple[int | None, int]]:
    """Pairs of ep and the experts on the fullest rank."""
    settings, experts = job.settings, layer.experts or job.settings.model.experts
    if OPS[op].experts and (settings.shapes or not experts):
        experts = next((len(loads) for loads in map(loads_of, settings.routing) if loads), experts)
    if settings.splits or settings.groups:
        key = "splits" if settings.splits else "groups"
        if OPS[op].experts:
            if "ep" in job.typed and settings.ep != (1,):
                raise InputError(f"ep and {key} both set the number of local experts; give one of them")
            counts = (len(settings.splits),) if settings.splits else settings.groups or ()
            return [(None, groups) for groups in counts]
        # An op typed on the command line displaces the experts that an experiment has for its own op.
        if (key in job.typed or "op" not in job.typed) and (settings.splits or settings.groups != (1,)):
            others = " or ".join(f"op={name}" for name in OPS if OPS[name].experts)
            raise job.refusal(key, f"{key} is for op=grouped, and the op is {op}; set {others}")
    for ep in _own(job, layer, "ep"):
        if experts is None and ep > 1:
            cure = "set groups= to the local experts" if OPS[op].experts else "leave ep out"
            raise InputError(f"ep={ep}, but model {settings.model.name} has no experts; {cure}")
        if experts and ep > experts:
            owner = f"a layer of {settings.model.name}" if layer.experts else settings.model.name
            raise InputError(f"ep={ep} is more than the {experts} experts of {owner}")
        if experts and (local := math.ceil(experts / ep)) > MOST_GROUPS:
            raise InputError(f"ep={ep} leaves {local} local experts, more than the limit of {MOST_GROUPS}")
    return [(ep, math.ceil((experts or 1) / ep)) for ep in _own(job, layer, "ep")]

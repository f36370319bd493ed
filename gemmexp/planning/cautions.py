"""Warnings that a layer, as planned, may not be what the user has in mind."""

from collections.abc import Iterator

from gemmexp.config.job import Settings
from gemmexp.models.catalog import DerivedCatalog
from gemmexp.planning.axes import Axes
from gemmexp.planning.real_data import RealData
from gemmexp.planning.sharding import Shard
from gemmexp.spec.values import CHECKPOINT


def cautions_of(settings: Settings, axes: Axes, real: RealData | None) -> list[tuple[str, ...]]:
    """For each of the shards."""
    effective_tps = {1, *(shard.tp for shard in axes.shards if shard.divided or axes.routes(shard))}
    of_model = () if settings.shapes else tuple(_of_model(settings))
    return [
        (*_of_ranks(axes, shard, effective_tps), *_of_blocks(shard), *_of_text(axes, shard, real), *of_model)
        for shard in axes.shards
    ]


def _of_ranks(axes: Axes, shard: Shard, effective_tps: set[int]) -> Iterator[str]:
    if shard.tp not in effective_tps:
        yield f"tp={shard.tp} divides nothing: it applies to split layers, and not within ep"
    if axes.routes(shard) and 1 < (shard.ep or 1) < shard.tp:
        yield f"with ep={shard.ep} below tp={shard.tp}, ranks repeat whole experts; try ep=tp"
    if shard.tp > 1 and shard.source and not shard.source.split_is_known:
        yield f"each rank is given all of {shard.source.kind}, which the model's tensor-parallel plan does not divide"


def _of_blocks(shard: Shard) -> Iterator[str]:
    if not (shard.divided and shard.source):
        return
    # Gate and up are stored apart, so each half has blocks of its own.
    halves = 2 if "gate_up" in shard.layer else 1
    axis, size = (0, shard.n // halves) if shard.source.split == "n" else (1, shard.k)
    for width in sorted({each.block[axis] for each in shard.source.stored if each.block}):
        if size % width:
            cut = f"{'NK'[axis]}={size}{' for gate and for up' * (halves > 1)} of {shard.source.kind or shard.layer}"
            cure = "try ep, or a smaller tp" if shard.routed else "try a smaller tp"
            yield f"at tp={shard.tp}, {cut} cuts the checkpoint's {width}-wide scale blocks; {cure}"


def _of_text(axes: Axes, shard: Shard, real: RealData | None) -> Iterator[str]:
    if real and not real.record and CHECKPOINT in axes.routings_of(shard):
        yield "the model has not run on this text yet, so random routing stands in for its own"
    if real and real.record and not real.reached(shard.layer):
        yield f"the text never reaches {shard.layer}, so it has no format error and is timed on normal data"


def _of_model(settings: Settings) -> Iterator[str]:
    if not isinstance(catalog := settings.model, DerivedCatalog):
        return
    yield from catalog.warnings
    stored = {each for layer in catalog.derived_layers.values() if not layer.keeps_16_bits for each in layer.stored}
    names, recipe = sorted({each.name for each in stored}), settings.recipe
    if not (quantized := [each for each in stored if each.name not in ("bf16", "fp16")]):
        return
    if settings.text:
        yield "the checkpoint's weights are quantized already, so the errors leave out what that cost"
    if not recipe.is_checkpoints and names != [recipe.name]:
        hint = "; recipe=checkpoint measures that" if all(each.has_recipe for each in stored) else ""
        yield f"the checkpoint differs from recipe {recipe.name}: it is stored in {' and '.join(names)}{hint}"
    if recipe.is_checkpoints and any(each.static for each in quantized):
        yield "the checkpoint has fixed scales for its activations; here they are computed from each input"
    if recipe.is_checkpoints and (unmatched := catalog.unmatched_exclusions):
        named = ", ".join(repr(entry[:80]) for entry in unmatched)
        yield f"the checkpoint leaves modules in 16 bits that match no layer here, such as {named}"

"""Warnings that a layer, as planned, may not be what the user has in mind."""

from collections.abc import Iterator

from gemmexp.config.job import Settings
from gemmexp.models.catalog import DerivedCatalog
from gemmexp.planning.axes import Axes
from gemmexp.planning.sharding import Shard


def cautions_of(settings: Settings, axes: Axes) -> list[tuple[str, ...]]:
    """For each of the shards."""
    effective_tps = {1, *(shard.tp for shard in axes.shards if shard.divided or axes.routes(shard))}
    return [(*_of_ranks(axes, shard, effective_tps), *_of_model(settings, shard)) for shard in axes.shards]


def _of_ranks(axes: Axes, shard: Shard, effective_tps: set[int]) -> Iterator[str]:
    if shard.tp not in effective_tps:
        yield f"tp={shard.tp} divides nothing: it applies to split layers, and not within ep"
    if axes.routes(shard) and 1 < (shard.ep or 1) < shard.tp:
        yield f"with ep={shard.ep} below tp={shard.tp}, ranks repeat whole experts; try ep=tp"
    if shard.tp > 1 and shard.source and not shard.source.split_is_known:
        yield f"each rank is given all of {shard.source.kind}, which the model's tensor-parallel plan does not divide"


def _of_model(settings: Settings, shard: Shard) -> Iterator[str]:
    if shard.model and isinstance(settings.model, DerivedCatalog):
        yield from settings.model.warnings

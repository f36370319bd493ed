"""data=checkpoint: whose tensors a layer is timed on, its errors, and what must still be computed for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import BaseModel

from gemmexp.config.job import Settings
from gemmexp.models.capture import Capture, Record
from gemmexp.models.catalog import DerivedCatalog, DerivedLayer
from gemmexp.planning.recipes import named_recipe, recipe_of
from gemmexp.planning.sharding import Shard
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import Format


class LayerOrder(BaseModel):
    """Compute this layer's errors in `recipes`, and store its tensors if it is a `sample`."""

    name: str
    weights: list[str]
    stored: str
    recipes: list[RecipeConfig] = []
    sample: bool = False

    def is_stored_in(self, format: Format) -> bool:
        """Scales in either 16-bit type count as the same."""
        own = named_recipe(self.stored).w
        return format == own or (own.scale == "bf16" and format == replace(own, scale="fp16"))


class Order(BaseModel):
    capture: Capture
    device: str
    top_k: int | None
    layers: list[LayerOrder]


@dataclass(frozen=True)
class RealData:
    """`record` is None until the model has been run."""

    catalog: DerivedCatalog
    capture: Capture
    record: Record | None

    @classmethod
    def of(cls, settings: Settings) -> "RealData | None":
        catalog = settings.model
        if isinstance(catalog, DerivedCatalog) and catalog.capture:
            return cls(catalog, catalog.capture, catalog.capture.record())
        return None

    def reached(self, layer: str) -> bool:
        return not self.record or any(name in self.record.calls for name in _weights(self._layers[layer]))

    def data(self, layer: str) -> str:
        """For its case."""
        sample = self._samples.get(layer)
        return self.capture.sample_name(sample) if sample else "normal"

    def loads(self, layer: str, tokens: int) -> list[int] | None:
        """Each expert's rows for that many tokens, taken evenly from the text as a batch takes them from sequences."""
        sample = self._layers.get(self._samples.get(layer, ""))
        if not (self.record and sample and (choices := self.record.choices.get(_weights(sample)[0]))):
            return None
        loads = [0] * (sample.experts or self.catalog.experts or 0)
        count = min(tokens, len(choices))
        for index in range(count):
            for expert in choices[(2 * index + 1) * len(choices) // (2 * count)]:
                loads[expert] += 1
        return loads if any(loads) else None

    def missing(self, wanted: Iterable[tuple[Settings, Sequence[Shard]]]) -> list[LayerOrder]:
        orders: dict[str, LayerOrder] = {}

        def order(name: str) -> LayerOrder:
            layer = self._layers[name]
            return orders.setdefault(name, LayerOrder(name=name, weights=_weights(layer), stored=layer.stored[0].name))

        for settings, shards in wanted:
            for shard in shards:
                recipe, sample = recipe_of(settings, shard), self._samples.get(shard.layer)
                if self.capture.errors(shard.layer, recipe) is None and recipe not in order(shard.layer).recipes:
                    order(shard.layer).recipes.append(recipe)
                if sample and not self.capture.sample(sample).exists():
                    order(sample).sample = True
        return list(orders.values())

    @cached_property
    def _layers(self) -> dict[str, DerivedLayer]:
        return self.catalog.derived_layers

    @cached_property
    def _samples(self) -> dict[str, str]:
        """Layers of one shape are timed on the middle one's tensors: the outer blocks are the least typical."""
        by_shape: dict[object, list[str]] = {}
        for name, layer in self._layers.items():
            if self.reached(name):
                by_shape.setdefault((layer.n, layer.k, layer.routed, layer.experts), []).append(name)
        return {name: names[len(names) // 2] for names in by_shape.values() for name in names}


def _weights(layer: DerivedLayer) -> list[str]:
    return [weight.name for weight in layer.places[0]]

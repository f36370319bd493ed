"""A model as a catalog of weight shapes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gemmexp.models.capture import Capture
from gemmexp.models.stored_formats import Stored
from gemmexp.models.weights import Weight
from gemmexp.spec.values import Activation, Axis, Groups, Name, Size, fold_keys, one_of


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return fold_keys(value)


class Layer(_Entry):
    """A weight [n, k] that the model has `count` times. Tensor parallelism divides the axis `split`.

    A `count` of None marks a mere shape, which is part of no sum.
    That axis may consist of `heads`, which are never cut, and then also of a key and a value for each of `kv_heads`.
    A `routed` layer has one such weight for each of the model's experts, or of its own `experts`, with its `top_k`.
    `m`, `tp` and `ep` replace the job's, unless those are typed.
    With a `batch`, it is that many GEMMs of these sizes in one call.
    """

    n: Size
    k: Size
    count: Size | None = 1
    m: Axis[Size] | None = None
    split: Annotated[Literal["n", "k"], one_of("n", "k")] | None = None
    heads: Size | None = None
    kv_heads: Size | None = None
    routed: bool = False
    experts: Size | None = None
    keeps_16_bits: bool = False
    batch: Groups = 1
    top_k: Groups | None = None
    tp: Axis[Size] | None = None
    ep: Axis[Size] | None = None

    @model_validator(mode="after")
    def _heads_fill_the_axis(self) -> Self:
        if self.batch > 1 and (self.routed or self.experts):
            raise ValueError("a routed layer has one GEMM for each expert, so it takes no batch")
        if self.kv_heads and not self.heads:
            raise ValueError("kv_heads needs heads, the number of query heads")
        if self.heads:
            if self.split is None:
                raise ValueError("heads needs split, the axis that holds them")
            parts, size = self.heads + 2 * (self.kv_heads or 0), getattr(self, self.split)
            if size % parts and not (isinstance(self, DerivedLayer) and self.kv_size):
                raise ValueError(f"{self.split}={size} is not {parts} heads of one width")
        return self


class DerivedLayer(Layer):
    """A layer of a Hugging Face model. A catalog's hash covers none of these fields."""

    field: str | None = None
    """The one in config.json that gave the split axis."""
    kv_size: Size | None = None
    """The part of the split axis that the KV heads fill, where they are not as wide as the others."""
    split_is_known: bool = True
    kind: str | None = None
    """Its name without the number that tells it from others of its kind."""
    places: tuple[tuple[Weight, ...], ...] = Field(default=(), repr=False)
    """The weights that are fused in each occurrence. Empty unless it was read from the model's code."""
    stored: tuple[Stored, ...] = Field(default=(), repr=False)
    """The checkpoint's format of each occurrence."""


class Catalog(_Entry):
    """Each token goes to `top_k` of the `experts`. With experts and no layer marked `routed`, all of them are."""

    name: Name
    experts: Size | None = None
    top_k: Size | None = None
    activation: Activation | None = Field(default=None, exclude=True)
    """That of the routed experts. It is no part of the catalog's hash, which is of its shapes."""
    layers: dict[Name, Layer] = Field(min_length=1)

    @property
    def routed(self) -> frozenset[str]:
        marked = frozenset(name for name, layer in self.layers.items() if layer.routed)
        return marked or frozenset(self.layers if self.experts else ())

    @model_validator(mode="after")
    def _experts_are_counted(self) -> Self:
        if self.experts is None and (self.routed or self.top_k):
            raise ValueError("a model with top_k or a routed layer needs experts, the number of routed experts")
        own = {name: layer.experts for name, layer in self.layers.items() if layer.experts}
        if unrouted := sorted(own.keys() - self.routed):
            raise ValueError(
                f"layer {unrouted[0]!r} has experts, so it must be routed, and the model needs experts too"
            )
        if self.experts and self.top_k and self.top_k > (fewest := min([self.experts, *own.values()])):
            raise ValueError(f"top_k={self.top_k} is more than the {fewest} experts")
        return self


class DerivedCatalog(Catalog):
    """`warnings` say where the layers may not be the model's."""

    warnings: tuple[str, ...] = Field(default=(), exclude=True)
    unmatched_exclusions: tuple[str, ...] = Field(default=(), exclude=True)
    """Modules that the checkpoint says it left in 16 bits, and that no layer was found for."""
    capture: Capture | None = Field(default=None, exclude=True, repr=False)

    @property
    def derived_layers(self) -> dict[str, DerivedLayer]:
        return {name: layer for name, layer in self.layers.items() if isinstance(layer, DerivedLayer)}

    def warning_of(self, *warnings: str) -> Self:
        return self.model_copy(update={"warnings": (*self.warnings, *warnings)})


class Shape(_Entry):
    """A weight given in place of a catalog's layers, written NAME:N:K or N:K."""

    name: Name
    n: Size
    k: Size

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) == 1:  # YAML reads `- up: 2048:7168` as a mapping.
            value = ":".join(map(str, *value.items()))
        if isinstance(value, dict):
            return value
        parts = [part.strip() for part in str(value).rsplit(":", 2)]
        if len(parts) == 2 and parts[0].isdigit():
            parts.insert(0, "x".join(parts))
        if len(parts) != 3:
            raise ValueError(f"{value!r} should be NAME:N:K, as in up:2048:7168")
        return dict(zip(("name", "n", "k"), parts, strict=True))


def numbered(names: Sequence[str], separator: str = "_") -> Iterator[str]:
    """Layers' names, made distinct: a repeat gets the next number that no other name has."""
    taken, uses = set(names), Counter[str]()
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}{separator}{uses[name]}" in taken:
            uses[name] += 1
        yield f"{name}{separator}{uses[name]}" if uses[name] > 1 else name

"""What is known of one model in one setting: each layer's time, error and size under each recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gemmexp.models.stored_formats import NVFP4_1D
from gemmexp.results.schema import Row
from gemmexp_kernels import Format
from gemmexp_kernels.formats import RECIPES

UNCHANGED = "16 bits"
"""In place of a recipe: the layer stays PyTorch's own, which is what the baselines time."""


@dataclass(frozen=True)
class Option:
    """A layer under one recipe at one token count. The time is of one call, and is None unless `status` is ok."""

    status: str
    provider: str | None = None
    time_us: float | None = None
    format_token_median: float | None = None
    format_token_p99: float | None = None
    emulated: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """The sizes are one rank's, as asked for and not as a CPU shrank them. `experts` is 0 in a dense layer."""

    name: str
    kind: str
    count: int
    n: int
    k: int
    experts: int
    keeps_16_bits: bool
    modules: tuple[str, ...]
    """Patterns for its modules. Layers that have the same ones must share a recipe."""
    stored: Mapping[str, int]
    """How many of `count` a quantized checkpoint stores in each recipe."""
    options: Mapping[int, Mapping[str, Option]]
    """By token count and recipe."""

    def option(self, tokens: int, recipe: str) -> Option:
        return self.options.get(tokens, {}).get(recipe, NOT_MEASURED)


NOT_MEASURED = Option("not measured")


@dataclass(frozen=True)
class Candidate:
    """A recipe that was run. `name` is its own, which its key in a study may extend with the options that differ."""

    name: str
    fields: Row
    swept: bool
    """It was asked of every layer, and not only of those that a checkpoint stores in it."""
    command: str | None
    """Of one of its rows."""


@dataclass(frozen=True)
class Study:
    setting: Row
    caption: str
    tokens: Sequence[int]
    layers: Sequence[Layer]
    recipes: Mapping[str, Candidate]
    absent: Sequence[str]
    """The model's layers that have no row. The last may only say how many more there are."""
    remarks: frozenset[str]
    """Keys of the notes in `answer` that apply, and "unnamed" if `absent` ends in a count."""
    provider_commands: Sequence[str]
    """A row's command for each provider."""

    @cached_property
    def units(self) -> list[list[Layer]]:
        """The layers that get one recipe together."""
        units: dict[tuple[str, ...], list[Layer]] = {}
        for layer in self.layers:
            units.setdefault(layer.modules, []).append(layer)
        return list(units.values())

    @cached_property
    def weight_formats(self) -> Mapping[str, Format]:
        """A recipe that this release cannot read has none."""
        formats = {name: recipe.w for name, recipe in RECIPES.items()}
        formats |= {UNCHANGED: Format("bf16"), NVFP4_1D: RECIPES["nvfp4"].x}
        for key, candidate in self.recipes.items():
            try:
                formats[key] = Format(**candidate.fields["w"])
            except (KeyError, TypeError, ValueError):
                formats.pop(key, None)
        return formats

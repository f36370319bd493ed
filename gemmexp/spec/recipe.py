"""A recipe: the number formats of a case, and how far a kernel may stray from the exact product."""

import dataclasses
import functools
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gemmexp.spec.values import CHECKPOINT
from gemmexp_kernels import Format, Recipe

RELEASED_LIMITS = {"max_rel_l2": 1e-2, "max_tile_rel_l2": 5e-2}
"""The gate's limits as first released. Ids depend on these values, so change the defaults below instead."""


class RecipeConfig(BaseModel):
    """The fields of `gemmexp_kernels.Recipe`, a name, and the gate's limits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    x: Format
    w: Format
    dy: Format | None = None
    fast_accumulation: bool = False
    amax_history: int = Field(default=0, le=65536)
    margin: int = 0
    hadamard: bool = False
    stochastic_rounding: bool = False
    max_rel_l2: float = Field(default=1e-2, gt=0, allow_inf_nan=False)
    max_tile_rel_l2: float = Field(default=5e-2, gt=0, allow_inf_nan=False)

    @property
    def formats(self) -> Recipe:
        return _formats(self)

    @property
    def is_checkpoints(self) -> bool:
        """Whether it stands for each layer's stored format. A changed limit puts a mark after a recipe's name."""
        return self.name.partition("+")[0] == CHECKPOINT

    @staticmethod
    def is_limit(field: str) -> bool:
        """The gate's limits, which are named max_*, say how a result is judged and not what work it is of."""
        return field.startswith("max_")

    @model_validator(mode="after")
    def _formats_agree(self) -> Self:
        _ = self.formats
        return self


@functools.cache
def _formats(config: RecipeConfig) -> Recipe:
    """Planning asks for each case. A cached property would go stale in a `model_copy`."""
    return Recipe(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Recipe)})

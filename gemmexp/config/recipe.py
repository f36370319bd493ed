"""A recipe: the number formats of a case, and how far a kernel may stray from the exact product."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gemmexp_kernels import Format, Recipe


class RecipeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    x: Format
    w: Format
    dy: Format
    max_rel_l2: float = Field(default=1e-2, gt=0, allow_inf_nan=False)
    max_tile_rel_l2: float = Field(default=5e-2, gt=0, allow_inf_nan=False)

    @property
    def formats(self) -> Recipe:
        return Recipe(self.x, self.w, self.dy)

    @model_validator(mode="after")
    def _formats_agree(self) -> Self:
        _ = self.formats
        return self

"""The recipe that each layer of a job is measured in."""

import functools
from dataclasses import replace
from typing import Literal

from gemmexp.config.job import Settings
from gemmexp.config.library import SHIPPED
from gemmexp.config.yaml_file import read_yaml
from gemmexp.models.stored_formats import formats_of
from gemmexp.planning.sharding import Shard
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels.formats import RECIPES, Format


def out_dtype_of(settings: Settings) -> Literal["bf16", "fp16"]:
    return settings.out_dtype or ("fp16" if settings.recipe.x.element == "fp16" else "bf16")


def recipe_of(settings: Settings, shard: Shard) -> RecipeConfig:
    if shard.keeps_16_bits:
        return named_recipe(out_dtype_of(settings))
    if not (settings.recipe.is_checkpoints and shard.source):
        return settings.recipe
    name, dtype = shard.source.stored[0].name, out_dtype_of(settings)
    stored = named_recipe(dtype if name in ("bf16", "fp16") else name)
    changes = {field: value for field, value in settings.recipe if RecipeConfig.is_limit(field)}
    if stored.x.bits == 16 > stored.w.bits:
        changes |= {"x": Format(dtype), "w": replace(stored.w, scale=dtype) if stored.w.scale == "bf16" else stored.w}
    return stored.model_copy(update=changes)


@functools.cache
def named_recipe(name: str) -> RecipeConfig:
    """A shipped one, or one that only checkpoints have."""
    if name not in RECIPES and (formats := formats_of(name)):
        return RecipeConfig(name=name, x=formats.x, w=formats.w)
    return RecipeConfig.model_validate(read_yaml(SHIPPED / "recipe" / f"{name}.yaml").content)

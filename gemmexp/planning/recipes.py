"""The recipe that each layer of a job is measured in."""

import functools
from typing import Literal

from gemmexp.config.job import Settings
from gemmexp.config.library import SHIPPED
from gemmexp.config.yaml_file import read_yaml
from gemmexp.models.stored_formats import NVFP4_1D, Stored
from gemmexp.planning.sharding import Shard
from gemmexp.spec.errors import InputError
from gemmexp.spec.recipe import RecipeConfig


def out_dtype_of(settings: Settings) -> Literal["bf16", "fp16"]:
    return settings.out_dtype or ("fp16" if settings.recipe.x.element == "fp16" else "bf16")


def recipe_of(settings: Settings, shard: Shard) -> RecipeConfig:
    if shard.keeps_16_bits:
        return named_recipe(out_dtype_of(settings))
    if not (settings.recipe.is_checkpoints and shard.source):
        return settings.recipe
    stored = named_recipe(shard.source.stored[0].name)
    limits = {field: value for field, value in settings.recipe if RecipeConfig.is_limit(field)}
    return (named_recipe(out_dtype_of(settings)) if stored.w.bits == 16 else stored).model_copy(update=limits)


def check_recipe(stored: Stored, what: str) -> None:
    if not stored.has_recipe:
        raise InputError(f"recipe=checkpoint: {what} in {stored}, which no recipe covers; name a recipe instead")


@functools.cache
def named_recipe(name: str) -> RecipeConfig:
    if name == NVFP4_1D:
        format = named_recipe("nvfp4").x
        return RecipeConfig(name=name, x=format, w=format)
    return RecipeConfig.model_validate(read_yaml(SHIPPED / "recipe" / f"{name}.yaml").content)

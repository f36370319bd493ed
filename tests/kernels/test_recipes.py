from pathlib import Path

import pytest
import yaml

from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels import GroupedLinear, Recipe
from gemmexp_kernels.formats import RECIPES


def test_the_named_recipes_are_the_frameworks():
    files = (yaml.safe_load(file.read_text()) for file in (Path(__file__).parents[2] / "conf/recipe").glob("*.yaml"))
    shipped = {fields["name"]: RecipeConfig(**fields).formats for fields in files if fields["name"] != "checkpoint"}
    assert {name: Recipe.named(name) for name in RECIPES} == shipped


def test_a_name_stands_for_its_recipe():
    assert GroupedLinear(1, 16, 16, recipe="fp8_block").recipe == Recipe.named("fp8_block")
    with pytest.raises(ValueError, match="unknown recipe 'fp8'; choose from bf16, fp16, fp8_block"):
        GroupedLinear(1, 16, 16, recipe="fp8")
    with pytest.raises(TypeError, match="a Recipe or the name of one"):
        GroupedLinear(1, 16, 16, recipe=8)

"""A plan maps patterns of modules' names to recipes. As plain data, a recipe is a name or a mapping of its fields."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from gemmexp_kernels.formats import Format, Recipe, as_recipe, name_of

Plan = Mapping[str, Recipe | str | Mapping[str, Any] | None]


def assign(plan: Plan, names: Sequence[str]) -> dict[str, Recipe]:
    """The first pattern that fits a name, or its end from a dot on, gives its recipe. None leaves it out."""
    recipes = checked(plan)

    def fits(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")

    wanted = [pattern for pattern, recipe in recipes.items() if recipe]
    if idle := [pattern for pattern in wanted if not any(fits(name, pattern) for name in names)]:
        problem = f"no linear layer or experts module matches {', '.join(map(repr, idle))}"
        if idle == wanted:
            raise ValueError(f"{problem}; this model's have names such as {', '.join(names[:8])}")
        warnings.warn(problem, stacklevel=3)
    found = {name: next((recipes[pattern] for pattern in recipes if fits(name, pattern)), None) for name in names}
    return {name: recipe for name, recipe in found.items() if recipe}


def checked(plan: Plan) -> dict[str, Recipe | None]:
    recipes = {}
    for pattern, value in plan.items():
        if not isinstance(pattern, str):
            raise ValueError(f"a plan's keys are patterns of modules' names, not {pattern!r}")
        try:
            recipes[pattern] = None if value is None else from_data(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{pattern}: {error}") from None
    return recipes


def from_data(value: Recipe | str | Mapping[str, Any]) -> Recipe:
    """A recipe file's name and its gate's limits are passed over."""
    if not isinstance(value, Mapping):
        return as_recipe(value)
    fields: dict[str, Any] = {
        key: Format(**field) if isinstance(field, Mapping) else field
        for key, field in value.items()
        if key != "name" and not str(key).startswith("max_")
    }
    return Recipe(**fields)


def as_data(recipe: Recipe) -> str | dict[str, Any]:
    return name_of(recipe) or dataclasses.asdict(recipe)

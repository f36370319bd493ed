"""A case's id: the same for the same work, on every machine and in every release."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RecipeConfig


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def digest(value: Any) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


def case_id(case: Case) -> str:
    """Fields at their defaults are left out, so that adding a field keeps the old ids. The id starts with a letter."""
    values = ((field, getattr(case, field.name)) for field in dataclasses.fields(case))
    work = {field.name: value for field, value in values if value != field.default}
    if "#" in case.data:  # A file counts by its contents, wherever it is kept.
        work["data"] = case.data[case.data.rindex("#") :]
    return "c" + digest(work | {"recipe": _recipe_work(case.recipe)})


@functools.cache
def recipe_options(recipe: RecipeConfig) -> str:
    """Every field but the name, as JSON."""
    return canonical_json(recipe.model_dump(mode="json", exclude={"name"}))


@functools.cache
def _recipe_work(recipe: RecipeConfig) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)

"""A case's id: the same for the same work, on every machine and in every release."""

import dataclasses
import functools
import hashlib
from typing import Any

from gemmexp.spec.canonical import canonical_json
from gemmexp.spec.case import Case
from gemmexp.spec.recipe import RELEASED_LIMITS, RecipeConfig

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Case)}


def digest(value: Any) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


def case_id(case: Case) -> str:
    """Fields at their defaults are left out, so that adding a field keeps the old ids. The id starts with a letter."""
    return _id(case, work_of(case.recipe, with_limits=True))


def work_id(case: Case) -> str:
    """The case's id under the default limits of the gate. Rows are joined on it, so that limits can change."""
    return _id(case, work_of(case.recipe, with_limits=False))


def _id(case: Case, recipe: dict[str, Any]) -> str:
    work = {name: value for name, value in vars(case).items() if value != _DEFAULTS[name]}
    if "#" in case.data:  # A file counts by its contents, wherever it is kept.
        work["data"] = case.data[case.data.rindex("#") :]
    return "c" + digest(work | {"recipe": recipe})


@functools.cache
def work_of(recipe: RecipeConfig, with_limits: bool) -> dict[str, Any]:
    """Released ids hash a limit that the user chose, so they still do."""
    fields = recipe.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
    chosen = {name for name, value in RELEASED_LIMITS.items() if with_limits and fields.get(name) != value}
    return {name: value for name, value in fields.items() if name in chosen or not recipe.is_limit(name)}

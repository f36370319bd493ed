"""The id on which rows are joined. It is their `case_id`, unless that hashes limits of the gate."""

import functools
import json

from gemmexp.results.schema import Row, json_object
from gemmexp.spec.canonical import canonical_json
from gemmexp.spec.case import Case
from gemmexp.spec.identity import work_id
from gemmexp.spec.recipe import RELEASED_LIMITS, RecipeConfig

WORK = (
    *("op", "variant", "m", "n", "k", "splits", "microbatches", "bias", "out_dtype", "grad_dtype", "data", "seed"),
    "recipe_options",
)
"""The columns that the first release's `case_id` hashes."""


def stored_work_id(row: Row) -> str:
    """`extra` has it. The first release did not store it, but its columns hold the whole case."""
    if not has_other_limits(row["recipe_options"]):
        return row["case_id"]
    try:
        if stored := json.loads(row["extra"]).get("work_id"):
            return str(stored)
        recipe = RecipeConfig(name="", **json.loads(row["recipe_options"]))
        sizes: Row = {"m": row["m"] or 0, "splits": tuple(json.loads(row["splits"] or "[]"))}
        return work_id(Case(**{name: row[name] for name in WORK[:-1]} | sizes, recipe=recipe))
    except (ValueError, TypeError, AttributeError):
        return row["case_id"]


@functools.cache
def has_other_limits(recipe_options: str | None) -> bool:
    options = json_object(recipe_options, "recipe_options")
    return any(options.get(name, released) != released for name, released in RELEASED_LIMITS.items())


def without_limits(recipe_options: str | None) -> str:
    options = json_object(recipe_options, "recipe_options")
    return canonical_json({name: value for name, value in options.items() if not RecipeConfig.is_limit(name)})

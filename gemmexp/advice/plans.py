"""A mix as the mapping that `gemmexp_kernels.convert` and `gemmexp evaluate --plan` take."""

from collections.abc import Sequence

import yaml
from pydantic import ValidationError

from gemmexp.advice.mixes import Mix
from gemmexp.advice.study import UNCHANGED, Candidate, Study
from gemmexp.report.text import plain
from gemmexp.results.schema import Row
from gemmexp.spec.recipe import RecipeConfig
from gemmexp_kernels.formats import RECIPES


def plan_of(study: Study, mix: Mix) -> dict[str, str | Row]:
    """Layers that stay as they are have no entry."""
    values = {key: _value(study.recipes[key]) for key in {*mix.values()} - {UNCHANGED}}
    return {pattern: values[key] for layer, key in mix.items() if key in values for pattern in layer.modules}


def plan_text(plan: dict[str, str | Row], comments: Sequence[str]) -> str:
    entries = (yaml.safe_dump({pattern: value}, allow_unicode=True, sort_keys=False) for pattern, value in plan.items())
    return "".join([*(f"# {plain(comment)}\n" for comment in comments), "".join(entries) or "{}\n"])


def _value(candidate: Candidate) -> str | Row:
    """A name only if it means to `convert` what it meant in the run."""
    try:
        recipe = RecipeConfig(name=candidate.name, **candidate.fields)
    except ValidationError:
        return candidate.name
    if RECIPES.get(candidate.name) == recipe.formats:
        return candidate.name
    return recipe.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)

"""A mix gives each layer a recipe. Layers add up independently, so choosing for each by itself gives the best mix."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmexp.advice.study import UNCHANGED, Layer, Study

Mix = Mapping[Layer, str]

_MOST_LIMITS = 40


@dataclass(frozen=True)
class Goal:
    max_error: float
    minimize: str = "time"
    """Or memory."""


@dataclass(frozen=True)
class Total:
    """Of one step. `time_us` lacks the `untimed` layers, and the others are None if any layer's is unknown."""

    time_us: float
    untimed: frozenset[str]
    weight_bytes: int | None
    worst_p99: float | None

    def speedup_over(self, other: "Total") -> float | None:
        return other.time_us / self.time_us if self.time_us and self.untimed == other.untimed else None


def best_mix(study: Study, tokens: Sequence[int], goal: Goal) -> Mix:
    """One mix for all of `tokens`. Each token count weighs the same: its time counts relative to the least possible."""
    weights = {count: 1 / (sum(_least_us(layer, count) for layer in study.layers) or 1) for count in tokens}
    mix: dict[Layer, str] = {}
    for unit in study.units:
        calls = [(layer, count) for layer in unit for count in tokens if layer.options.get(count)]
        costs = {}
        for recipe in [UNCHANGED, *(study.recipes if _may_change(study, unit, calls) else ())]:
            options = [layer.option(count, recipe) for layer, count in calls]
            errors = [math.inf if each.format_token_p99 is None else each.format_token_p99 for each in options]
            if recipe == UNCHANGED or max(errors) <= goal.max_error:
                time = sum(
                    weights[count] * layer.count * (option.time_us or math.inf)
                    for (layer, count), option in zip(calls, options, strict=True)
                )
                size = sum(_weight_bytes(study, layer, recipe) or math.inf for layer in unit)
                costs[recipe] = (size if goal.minimize == "memory" else 0, time, max(errors, default=0))
        mix |= dict.fromkeys(unit, min(costs, key=costs.__getitem__))
    return {layer: mix[layer] for layer in study.layers}


def total(study: Study, mix: Mix, tokens: int) -> Total:
    return _total(study, ((layer, recipe, layer.count) for layer, recipe in mix.items()), tokens)


def rivals(study: Study, tokens: int) -> dict[str, Total]:
    """What a mix is held against: 16 bits, the checkpoint if that is quantized, and each recipe in every layer."""
    totals = {UNCHANGED: total(study, dict.fromkeys(study.layers, UNCHANGED), tokens)}
    if any(layer.stored for layer in study.layers):
        totals["checkpoint"] = _total(study, stored_parts(study), tokens)
    for recipe in (key for key, candidate in study.recipes.items() if candidate.swept):
        found = total(study, {layer: UNCHANGED if layer.keeps_16_bits else recipe for layer in study.layers}, tokens)
        if found.time_us and found.untimed <= totals[UNCHANGED].untimed:
            totals[f"all {recipe}"] = found
    return totals


def stored_parts(study: Study) -> Iterator[tuple[Layer, str, int]]:
    """Each layer, with a recipe that the checkpoint has it in and how often."""
    for layer in study.layers:
        for recipe, count in (layer.stored or {UNCHANGED: layer.count}).items():
            yield layer, UNCHANGED if recipe in ("bf16", "fp16") else recipe, count


def frontier(study: Study, tokens: int) -> list[tuple[float, Total]]:
    """The fastest mix under limits from 0 to the largest error measured, evenly spread among those errors."""
    options = (option for layer in study.layers for option in layer.options.get(tokens, {}).values())
    errors = sorted({0, *(each.format_token_p99 or 0 for each in options)} - {math.inf})
    limits = dict.fromkeys([*errors[:: -(-len(errors) // _MOST_LIMITS)], errors[-1]])
    return [(limit, total(study, best_mix(study, [tokens], Goal(limit)), tokens)) for limit in limits]


def _may_change(study: Study, unit: Sequence[Layer], calls: Sequence[tuple[Layer, int]]) -> bool:
    """One module holds both of the experts' projections, so measuring only one does not clear it."""
    half_known = unit[0].experts and len(unit) == 1 and study.absent
    measured = {layer for layer, _ in calls}
    return not half_known and all(layer in measured and not layer.keeps_16_bits for layer in unit)


def _least_us(layer: Layer, tokens: int) -> float:
    times = (option.time_us for option in layer.options.get(tokens, {}).values())
    return layer.count * min(filter(None, times), default=0)


def _weight_bytes(study: Study, layer: Layer, recipe: str) -> int | None:
    """Of one of its `count`."""
    form = study.weight_formats.get(recipe)
    return form.nbytes(layer.n, layer.k) * (layer.experts or 1) if form else None


def _total(study: Study, parts: Iterable[tuple[Layer, str, int]], tokens: int) -> Total:
    time_us, untimed, sizes, errors = 0.0, set(), [], []
    for layer, recipe, count in parts:
        option, size = layer.option(tokens, recipe), _weight_bytes(study, layer, recipe)
        time_us += count * (option.time_us or 0)
        untimed |= set() if option.time_us else {layer.name}
        sizes.append(size and size * count)
        errors.append(0 if recipe == UNCHANGED else option.format_token_p99)
    weight_bytes = None if None in sizes else sum(filter(None, sizes))
    return Total(
        time_us, frozenset(untimed), weight_bytes, None if None in errors else max(filter(None, errors), default=0)
    )

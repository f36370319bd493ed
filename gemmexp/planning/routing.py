"""How many rows each expert gets.

The splits are part of a case's id, so they must not change between releases. Of all Python's and numpy's
generators only `random.Random.random` promises that, so every draw here is built on it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from random import Random
from statistics import NormalDist

from gemmexp.spec.values import SYNTHETIC_ROUTINGS

_EXACT_BELOW = 50
"""The expected count from which a binomial is drawn from its normal approximation."""


def _uniform(rows: int, groups: int, _: Random) -> tuple[int, ...]:
    each, left_over = divmod(rows, groups)
    return (each + 1,) * left_over + (each,) * (groups - left_over)


def _random(rows: int, groups: int, generator: Random) -> tuple[int, ...]:
    return _multinomial(rows, [1.0] * groups, generator)


def _zipf(rows: int, groups: int, generator: Random) -> tuple[int, ...]:
    ranks = sorted(range(1, groups + 1), key=lambda _: generator.random())
    return _multinomial(rows, [1 / rank for rank in ranks], generator)


ROUTINGS = dict(zip(SYNTHETIC_ROUTINGS, (_uniform, _random, _zipf), strict=True))


@functools.lru_cache(maxsize=4096)
def route(routing: str, rows: int, groups: int, seed: int) -> tuple[int, ...]:
    return ROUTINGS[routing](rows, groups, Random(seed))


def replayed(loads: Sequence[float], rows: int, groups: int) -> tuple[int, ...]:
    """Recorded loads, scaled to `rows`. If they are of more than `groups` experts, the busiest rank's are taken."""
    own = max((loads[start : start + groups] for start in range(0, len(loads), groups)), key=sum)
    total = sum(map(Fraction, own))
    shares = [Fraction(load) * rows / total for load in own] + [Fraction(0)] * (groups - len(own))
    rounded_up = set(sorted(range(groups), key=lambda group: -(shares[group] % 1))[: rows - sum(map(int, shares))])
    return tuple(int(share) + (group in rounded_up) for group, share in enumerate(shares))


def capped(splits: Sequence[int], tokens: int) -> tuple[int, ...]:
    """A token chooses an expert once, so rows beyond `tokens` go to the other experts, if those have room for all."""
    if sum(splits) > tokens * len(splits):
        return tuple(splits)
    rows = [min(each, tokens) for each in splits]
    while excess := sum(splits) - sum(rows):
        with_room = [group for group, each in enumerate(rows) if each < tokens][:excess]
        for group in with_room:
            rows[group] = min(rows[group] + excess // len(with_room), tokens)
    return tuple(rows)


def imbalance(splits: Sequence[int]) -> float:
    """The fullest expert's rows over the mean."""
    return max(splits) * len(splits) / sum(splits)


def _multinomial(rows: int, weights: Sequence[float], generator: Random) -> tuple[int, ...]:
    """Each expert in turn draws its share of the rows still left, so the cost does not grow with the rows."""
    weight_left = list(itertools.accumulate(reversed(weights)))[::-1]
    splits = []
    for weight, left in zip(weights[:-1], weight_left, strict=False):
        splits.append(_binomial(rows, weight / left, generator.random()))
        rows -= splits[-1]
    return (*splits, rows)


def _binomial(trials: int, chance: float, quantile: float) -> int:
    if chance > 0.5:
        return trials - _binomial(trials, 1 - chance, quantile)
    mean = trials * chance
    if mean >= _EXACT_BELOW:
        draw = NormalDist(mean, math.sqrt(mean * (1 - chance))).inv_cdf(quantile or 0.5)
        return min(max(round(draw), 0), trials)
    count, mass = 0, (1 - chance) ** trials
    while quantile > mass > 0 and count < trials:
        quantile -= mass
        mass *= (trials - count) / (count + 1) * chance / (1 - chance)
        count += 1
    return count

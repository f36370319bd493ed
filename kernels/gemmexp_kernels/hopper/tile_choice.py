"""Chooses a tiling by predicting each candidate's time from the problem's sizes and the card's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gemmexp_kernels.hopper.config import KernelConfig, Tiling


class Card(NamedTuple):
    sms: int
    bytes_per_us: float


class Problem(NamedTuple):
    """m tokens in all, and weights [groups, n, k]."""

    m: int
    n: int
    k: int
    groups: int = 1


@dataclass(frozen=True)
class Costs:
    """In microseconds. Fitted to every tiling's cold time on an H100, so that the fastest is chosen most often.

    The shapes were the experiments' and a dozen others. The terms stand in for each other, so none is a time by itself.
    """

    product: float = 8.55e-08
    """Of one multiplication of 8-bit numbers in one SM."""
    step: float = 0.00462
    shared_byte: float = 4.04e-06
    latency: float = 0.00855
    """Of a step that nothing overlaps."""
    l2_byte: float = 2.83e-08
    sm_byte: float = 9.27e-06
    round_trip: float = 1.1
    """From a stage's release until it is full again."""
    reread: float = 0.131
    """What each further CTA adds to the cost of weights that are still on their way from DRAM, as a share."""
    tile: float = 0.0322
    output: float = 8.6e-05
    ragged_output: float = 0.17
    """Of the columns that TMA cannot store."""
    pooled: float = 0.3
    """What swapping adds to the products of a wide tile, as a share. Ragged groups make up for it."""
    tall_tile: float = 0.55
    tall_step: float = 0.0
    exposed: float = 1.0
    """The share of a tile's finish that is left for each further CTA on its SM."""
    split: float = 0.4
    split_output: float = 0.000116
    multicast: float = 0.255
    widened_byte: float = 0.0
    """Of int4 tokens."""
    sharpness: float = 4.4
    """Limits that are close to each other overlap imperfectly: the time is their norm of this order."""


COSTS = Costs()
NIBBLE_COSTS = Costs(
    product=1.25e-07,
    step=0.0456,
    shared_byte=1.21e-07,
    latency=0.00282,
    l2_byte=5.93e-09,
    sm_byte=4.1e-07,
    round_trip=0.301,
    reread=0.345,
    tile=3.13,
    output=0.000131,
    ragged_output=0.0,
    pooled=0.0,
    tall_tile=0.0,
    tall_step=0.0576,
    exposed=0.738,
    split=0.0747,
    split_output=7.91e-06,
    widened_byte=1.5e-05,
    sharpness=1.77,
)

_SWAPPED = [
    *(Tiling(64, n, True, split=split, ctas_per_sm=2) for n in (16, 32) for split in (1, 2, 4)),
    Tiling(64, 16, True, split=8, ctas_per_sm=2),
]
_NARROW = [
    *(Tiling(64, n, split=split, ctas_per_sm=2) for n in (32, 64) for split in (1, 2, 4)),
    *(Tiling(128, n, split=split) for n, split in ((32, 1), (64, 2), (64, 4), (96, 2), (128, 4), (192, 2))),
]
_WIDE = [
    *(Tiling(128, n, cluster_m=cluster) for n in (64, 96, 112, 128, 144, 176, 192, 256) for cluster in (1, 2)),
    *(Tiling(m, n, cluster_n=2) for m, n in ((128, 128), (128, 192), (256, 112), (256, 128))),
    Tiling(128, 160),
    Tiling(128, 160, True),
]
_NIBBLES = [
    *(Tiling(64, n, True, split=split, ctas_per_sm=2) for n in (16, 32) for split in (1, 4)),
    *(Tiling(64, 16, True, split=split, ctas_per_sm=3) for split in (1, 2)),
    Tiling(64, 32, True, split=2, ctas_per_sm=2),
    *(Tiling(m, n, True, split=split) for m, n in ((64, 64), (64, 128), (128, 128)) for split in (1, 2)),
    Tiling(64, 64, True, split=4),
    *(Tiling(m, n, True, split=2) for m, n in ((128, 64), (192, 128), (256, 64))),
    *(Tiling(m, n, True) for m, n in ((128, 64), (128, 96), (128, 176), (192, 96), (192, 128), (256, 64), (256, 128))),
]


def tilings(nibbles: bool) -> list[Tiling]:
    return _NIBBLES if nibbles else _SWAPPED + _NARROW + _WIDE


def is_possible(config: KernelConfig) -> bool:
    tiling = config.tiling
    if tiling.swapped and (config.out == "fp32" or config.b_transposed):
        return False
    if config.b_transposed and tiling.tile_n // tiling.cluster_m % 64:
        return False
    # The kernel reads two of b's block scales, and promotion needs a second accumulator.
    if config.b_scaling == "block" and tiling.tile_n - math.gcd(tiling.tile_n, 128) > 128:
        return False
    return not (config.promote and tiling.tile_n > 192) and config.shared["stages"] >= 3


def predicted_us(config: KernelConfig, problem: Problem, card: Card) -> float:
    """Leaves out what all tilings pay alike."""
    t, (m, n, k, groups), nibbles = config.tiling, problem, config.a == "int4"
    costs = NIBBLE_COSTS if nibbles else COSTS
    down, across = t.spans
    tiles_down = math.ceil(m / down) if groups == 1 else min(m, groups * _tiles_in_a_group(m / groups / down))
    ctas = tiles_down * math.ceil(n / across) * t.cluster
    # Larger clusters leave some SMs of each GPC unused.
    sms = card.sms if t.cluster <= 2 else card.sms * 10 // 11
    rounds, steps = math.ceil(ctas / sms), math.ceil(math.ceil(k / config.step) / t.split)

    a_bytes, b_bytes, area = 128 * t.tile_m, (256 if nibbles else 128) * t.tile_n, t.tile_m * t.tile_n
    # Rows past the last token are not fetched.
    used = min(1, m / (tiles_down * down))
    fetched = a_bytes / t.cluster_n * (1 if t.swapped else used) + b_bytes / t.cluster_m * (used if t.swapped else 1)
    product = area * (256 if nibbles else 128) * costs.product * (1 + (t.pooled and groups == 1) * costs.pooled)
    tall = t.tile_m == 256
    alone = t.tile_m == 64 and (rounds == 1 or t.ctas_per_sm == 1)
    step = product + costs.step + (a_bytes + b_bytes) * costs.shared_byte
    widening = bool(config.wideners) * b_bytes * used * costs.widened_byte
    step = _slowest(costs, step + alone * costs.latency + tall * costs.tall_step, fetched * costs.sm_byte, widening)
    finish = costs.tile + area * costs.output + tall * costs.tall_tile + bool(t.tile_n % 64) * costs.ragged_output
    if t.split > 1:
        finish += costs.split + area * costs.split_output * (t.split - 1) / t.split

    weights = min(groups, m) * n * k * 128 / config.step
    streamed = weights * (1 + costs.reread * min(3, tiles_down / min(groups, m) - 1)) + m * (k + 2 * n)
    # The CTAs of a split sum take one tile each, so every round fills its pipelines anew.
    refill = (t.split > 1 and t.ctas_per_sm == 1) * 2 * costs.round_trip
    limits = (
        rounds * steps * step + (rounds - 1) * (finish * costs.exposed ** (t.ctas_per_sm - 1) + refill),
        ctas * steps * fetched * costs.l2_byte,
        streamed / card.bytes_per_us,
        math.ceil(rounds / t.ctas_per_sm) * steps * costs.round_trip / config.shared["stages"],
    )
    return _slowest(costs, *limits) + finish + (t.cluster > t.split) * costs.multicast


def _tiles_in_a_group(mean: float) -> float:
    """The splits are on the device, so suppose that they are spread evenly from half their mean to one and a half."""

    def integral_of_ceiling(x: float) -> float:
        return math.ceil(x) * (x - (math.ceil(x) - 1) / 2)

    return (integral_of_ceiling(1.5 * mean) - integral_of_ceiling(0.5 * mean)) / mean


def _slowest(costs: Costs, *times: float) -> float:
    return sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness)

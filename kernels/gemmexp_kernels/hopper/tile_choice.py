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
    """In microseconds. Fitted by least squares to every tiling's cold time on an H100, on the experiments' shapes."""

    product: float = 1.2e-07
    """Of one multiplication of 8-bit numbers in one SM."""
    step: float = 0.0058
    shared_byte: float = 3.9e-06
    latency: float = 0.045
    """Of a step that nothing overlaps."""
    l2_byte: float = 1.1e-07
    sm_byte: float = 6.9e-06
    reread: float = 0.16
    """What each further CTA adds to the cost of weights that are still on their way from DRAM, as a share."""
    tile: float = 0.028
    output: float = 6.5e-05
    split: float = 1.1
    split_output: float = 9.8e-05


COSTS = Costs()
NIBBLE_COSTS = Costs(
    product=1.4e-07,
    step=0.14,
    shared_byte=3.2e-07,
    latency=0.038,
    l2_byte=3.6e-08,
    sm_byte=4e-06,
    reread=0.38,
    tile=0.032,
    output=0.00026,
    split=1.2,
    split_output=7.2e-05,
)

_SWAPPED = [Tiling(64, n, True, split=split, ctas_per_sm=2) for n in (16, 32) for split in (1, 2, 4, 8)]
_NARROW = [
    *(Tiling(64, 64, split=split, ctas_per_sm=2) for split in (1, 2, 4)),
    *(Tiling(128, n, split=split) for n in (64, 128) for split in (2, 4)),
]
_WIDE = [Tiling(128, n, cluster_m=cluster) for n in (64, 96, 112, 128, 144, 176, 192, 256) for cluster in (1, 2)]
_TALL = [Tiling(256, n, cluster_n=cluster) for n in (112, 128) for cluster in (1, 2)]
_NIBBLES = [
    *(Tiling(64, n, True, split=split, ctas_per_sm=2) for n in (16, 32) for split in (1, 2, 4)),
    *(Tiling(64, n, True, split=split) for n in (64, 128) for split in (1, 2)),
    Tiling(64, 64, True, ctas_per_sm=2),
    *(Tiling(128, n, True, split=split) for n in (32, 64, 128) for split in (1, 2)),
    *(Tiling(m, n, True) for m, n in ((128, 176), (256, 64), (256, 96), (256, 128))),
]


def tilings(nibbles: bool) -> list[Tiling]:
    return _NIBBLES if nibbles else _SWAPPED + _NARROW + _WIDE + _TALL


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


def predicted_us(config: KernelConfig, problem: Problem, card: Card, costs: Costs | None = None) -> float:
    """Leaves out what all tilings pay alike."""
    t, (m, n, k, groups), nibbles = config.tiling, problem, config.a == "int4"
    costs = costs or (NIBBLE_COSTS if nibbles else COSTS)
    down, across = t.spans
    # The splits are on the device, so suppose that each group leaves its last tile half empty.
    tiles_down = math.ceil(m / down) if groups == 1 else max(min(groups, m), m / down + groups / 2)
    ctas = tiles_down * math.ceil(n / across) * t.cluster
    # Larger clusters leave some SMs of each GPC unused.
    sms = card.sms if t.cluster <= 2 else card.sms * 10 // 11
    rounds, steps = math.ceil(ctas / sms), math.ceil(math.ceil(k / config.step) / t.split)

    a_bytes, b_bytes, area = 128 * t.tile_m, (256 if nibbles else 128) * t.tile_n, t.tile_m * t.tile_n
    # Rows past the last token are not fetched.
    used = min(1, m / (tiles_down * down))
    fetched = a_bytes / t.cluster_n * (1 if t.swapped else used) + b_bytes / t.cluster_m * (used if t.swapped else 1)
    product = area * (256 if nibbles else 128) * costs.product
    alone = t.tile_m == 64 and (rounds == 1 or t.ctas_per_sm == 1)
    step = product + costs.step + (a_bytes + b_bytes) * costs.shared_byte + alone * costs.latency
    step = _slowest(step, fetched * costs.sm_byte)
    finish = costs.tile + area * costs.output
    if t.split > 1:
        finish += costs.split + area * costs.split_output * (t.split - 1) / t.split

    weights = min(groups, m) * n * k * 128 / config.step
    streamed = weights * (1 + costs.reread * min(3, tiles_down / min(groups, m) - 1)) + m * (k + 2 * n)
    compute = rounds * steps * step + (rounds - 1) * finish
    return _slowest(compute, ctas * steps * fetched * costs.l2_byte, streamed / card.bytes_per_us) + finish


def _slowest(*times: float) -> float:
    """Limits that are close to each other overlap imperfectly."""
    return sum(time**8 for time in times) ** (1 / 8)

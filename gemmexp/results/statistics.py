"""What a provider's samples say, alone and against another provider's from the same rounds."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CONFIDENCE = 0.99
NOISE_FLOOR = 0.01
"""One kernel can differ from itself by this much, through where its buffers lie and its place in the round."""

DRIFT = 0.10
"""On a GPU, one kernel's time can differ by this much between runs, with power and clocks."""

FEWEST_ROUNDS = math.ceil(1 - math.log2(1 - CONFIDENCE))
"""With fewer, even the whole range of the ratios falls short of `CONFIDENCE`."""


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


def summarize(samples_us: Sequence[float]) -> dict[str, float | None]:
    """The time columns."""
    p20, median, p80, p90 = map(float, np.percentile(samples_us, [20, 50, 80, 90]))
    return {
        "median_us": median,
        "mean_us": float(np.mean(samples_us)),
        "std_us": float(np.std(samples_us, ddof=1)) if len(samples_us) > 1 else None,
        "p20_us": p20,
        "p80_us": p80,
        "p90_us": p90,
    }


def speedup(samples_us: Sequence[float], rival_us: Sequence[float]) -> Ratio | None:
    """The rival's median over this one's. None if the samples cannot be paired.

    The interval is the sign test's for the ratios taken round by round, so it assumes no distribution and holds when
    the clock drifts. It is widened, if need be, to hold the value.
    """
    if not samples_us or len(samples_us) != len(rival_us) or min(*samples_us, *rival_us) <= 0:
        return None
    value = float(np.median(rival_us) / np.median(samples_us))
    paired = median_interval(np.divide(rival_us, samples_us))
    return Ratio(value, min(value, paired.low), max(value, paired.high))


def median_interval(values: Sequence[float] | Floats) -> Ratio:
    """The median, and the sign test's interval for it."""
    ordered, outside = np.sort(values), _ratios_outside(len(values))
    return Ratio(float(np.median(ordered)), float(ordered[outside]), float(ordered[-1 - outside]))


def clearly_faster(samples_us: pl.Series, rivals_us: pl.Series) -> NDArray[np.bool_]:
    """For each pair of lists, whether the interval of the paired ratios lies above the noise floor."""
    rounds, rival_rounds = (each.list.len().fill_null(0).cast(pl.Int64).to_numpy() for each in (samples_us, rivals_us))
    clear = (rounds == rival_rounds) & (rounds >= FEWEST_ROUNDS)
    if clear.any():
        own, rival = (each.filter(pl.Series(clear)).explode().to_numpy() for each in (samples_us, rivals_us))
        rounds = rounds[clear]
        ahead = (own > 0) & (rival > own * (1 + NOISE_FLOOR))
        leads = np.add.reduceat(ahead, np.cumsum(rounds) - rounds, dtype=np.intp)
        lengths, which = np.unique(rounds, return_inverse=True)
        clear[clear] = rounds - leads <= np.array([_ratios_outside(int(length)) for length in lengths])[which]
    return clear


@functools.cache
def _ratios_outside(rounds: int) -> int:
    """How many of the sorted ratios the interval leaves out at each end."""
    tail = 0.0
    for count in range(rounds):
        log_ways = math.lgamma(rounds + 1) - math.lgamma(count + 1) - math.lgamma(rounds - count + 1)
        tail += math.exp(log_ways - rounds * math.log(2))
        if 2 * tail > 1 - CONFIDENCE:
            return max(count - 1, 0)
    return 0

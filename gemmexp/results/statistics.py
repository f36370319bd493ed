"""What a provider's samples say, alone and against another provider's from the same rounds."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.99
NOISE_FLOOR = 0.01
"""One kernel can differ from itself by this much, through where its buffers lie and its place in the round."""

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
    ratios = np.sort(np.divide(rival_us, samples_us))
    outside = _ratios_outside(len(ratios))
    return Ratio(value, min(value, float(ratios[outside])), max(value, float(ratios[-1 - outside])))


def clearly_faster(samples_us: Sequence[float], rival_us: Sequence[float]) -> bool:
    ratio = speedup(samples_us, rival_us)
    return ratio is not None and len(samples_us) >= FEWEST_ROUNDS and ratio.low > 1 + NOISE_FLOOR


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

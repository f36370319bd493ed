import numpy as np
import polars as pl
import pytest

from gemmexp.results import statistics
from gemmexp.results.statistics import NOISE_FLOOR, Ratio, speedup, summarize


def clearly_faster(samples, rival):
    return statistics.clearly_faster(pl.Series([samples]), pl.Series([rival]))[0]


def test_the_time_columns():
    assert summarize(range(1, 12)) == pytest.approx(
        {"median_us": 6, "mean_us": 6, "std_us": 11**0.5, "p20_us": 3, "p80_us": 9, "p90_us": 10}
    )
    assert summarize([5.0])["std_us"] is None


def test_the_interval_is_the_sign_tests():
    # For 20 pairs, tables of the sign test give the 4th and 17th values at 99%.
    assert speedup([1.0] * 20, list(range(1, 21))) == Ratio(10.5, 4, 17)


def test_a_small_lead_shows_through_a_large_drift():
    drift = np.linspace(100, 200, 20)
    assert clearly_faster(list(drift), list(drift * 1.03))
    assert not clearly_faster(list(drift * 1.03), list(drift))


def test_one_provider_under_two_names_ties():
    pairs = np.random.default_rng(0).lognormal(5, 0.1, (500, 2, 30)).tolist()
    assert sum(not (found := speedup(*pair)).low <= 1 <= found.high for pair in pairs) <= 10
    assert sum(clearly_faster(*pair) for pair in pairs) <= 3


def test_no_winner_within_the_noise_floor_or_from_too_few_rounds():
    assert not clearly_faster([100.0] * 50, [100.5] * 50)
    assert not clearly_faster([1.0] * 7, [2.0] * 7)
    assert clearly_faster([1.0] * 8, [2.0] * 8)


@pytest.mark.parametrize(("samples", "rival"), [([], []), ([1.0], [1.0, 2.0]), ([0.0], [1.0])])
def test_samples_that_cannot_be_paired_give_no_ratio(samples, rival):
    assert speedup(samples, rival) is None


def test_many_pairs_at_once_are_judged_by_their_intervals():
    random = np.random.default_rng(1)
    pairs = [(random.lognormal(5, 0.03, rounds), random.lognormal(5.04, 0.03, rounds)) for rounds in range(8, 120)]
    expected = [speedup(list(own), list(rival)).low > 1 + NOISE_FLOOR for own, rival in pairs]
    own, rivals = ([*map(list, side), None, [1.0] * 9] for side in zip(*pairs, strict=True))
    found = statistics.clearly_faster(pl.Series(own), pl.Series([*rivals[:-1], [2.0] * 10]))
    assert list(found) == [*expected, False, False]
    assert 0 < sum(expected) < len(expected)

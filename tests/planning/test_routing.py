from statistics import fmean, pvariance

import pytest

from gemmexp.planning.routing import ROUTINGS, imbalance, route


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (3, 64), (1000, 7), (65536, 256), (2**31 - 1, 4096)])
def test_every_row_goes_to_one_expert(routing, rows, groups):
    splits = route(routing, rows, groups, 0)
    assert (sum(splits), len(splits)) == (rows, groups)
    assert min(splits) >= 0


def test_uniform_spreads_the_remainder():
    assert route("uniform", 10, 4, 0) == (3, 3, 2, 2)


@pytest.mark.parametrize("rows", [40, 4000])
def test_random_has_a_multinomials_mean_and_variance(rows):
    draws = [route("random", rows, 4, seed) for seed in range(2000)]
    for counts in zip(*draws, strict=True):
        assert fmean(counts) == pytest.approx(rows / 4, rel=0.03)
        assert pvariance(counts) == pytest.approx(rows * 3 / 16, rel=0.15)


def test_zipf_gives_the_nth_expert_an_nth_of_the_first():
    splits = sorted(route("zipf", 10**7, 4, 0), reverse=True)
    assert [splits[0] / rows for rows in splits] == pytest.approx([1, 2, 3, 4], rel=0.01)


def test_imbalance_is_the_fullest_expert_over_the_mean():
    assert imbalance([6, 0, 2, 0]) == 3

import numpy as np
import pytest

from halfproof.stats.divergence import kl_interval, ratio_bounds

LIMIT, FAILED, RUNS = 0.005, 0.02, 600


def noise(sigma):
    return lambda rng, n: LIMIT * rng.lognormal(-(sigma**2) / 2, sigma, n)


def breaking(size, floor=0.0008):
    return lambda rng, n: floor + size * (rng.random(n) < (LIMIT - floor) / size)


def rates(draw, n):
    rng, passes, fails = np.random.default_rng(0), 0, 0
    for _ in range(RUNS):
        tokens = rng.integers(32, 65, n).astype(float)
        interval = kl_interval(draw(rng, n) * tokens, tokens, FAILED)
        passes, fails = passes + (interval.upper <= LIMIT), fails + (interval.lower > LIMIT)
    return passes / RUNS, fails / RUNS


@pytest.mark.parametrize("n", [8, 24, 64, 400])
@pytest.mark.parametrize("draw", [noise(0.3), noise(1.5), breaking(FAILED)])
def test_at_the_limit_either_verdict_is_rare(draw, n):
    assert max(rates(draw, n)) <= 0.065


@pytest.mark.parametrize(("size", "n"), [(0.1, 72), (1.0, 720)])
def test_rare_and_total_breaks_are_caught_once_three_are_expected(size, n):
    assert max(rates(breaking(size), n)) <= 0.065


def test_one_ruined_sequence_fails_by_itself():
    divergences = np.array([0.05] * 15 + [200.0])
    assert kl_interval(divergences, np.full(16, 64.0), FAILED).lower > LIMIT


def test_lengths_that_differ_by_chance_are_not_out_of_range():
    rng = np.random.default_rng(0)
    bounds = [ratio_bounds(*rng.integers(1, 65, (2, 16)).astype(float), 0.999) for _ in range(RUNS)]
    assert sum(most < 0.9 or least > 1.1 for least, most in bounds) <= 1

"""The paired rule on metrics that are not counts of matches, with the true harm at the limit."""

import numpy as np
import pytest

from halfproof.stats.metric import Metric
from halfproof.stats.paired import paired_interval
from halfproof.stats.residuals import MAE, RMSE

LIMIT, RUNS = 0.01, 1000
AT_MOST = 0.065  # 5%, and two standard errors of so many runs

WER = Metric(
    "wer",
    statistics=lambda errors, words: (errors, words),
    score=lambda errors, words: errors / words,
    failed=lambda errors, words: (words, words),
    higher_is_better=False,
)


def wrongly_settled(metric, draw):
    """How often it passes, and how often it fails."""
    passes = fails = 0
    random = np.random.default_rng(0)
    for _ in range(RUNS):
        *sides, gold = draw(random)
        fp32, low = (np.stack(np.broadcast_arrays(*metric.statistics(x, gold)), 1) for x in sides)
        interval = paired_interval(metric, fp32, low)
        limit = LIMIT * (metric.of(fp32.sum(0)) if metric.relative else 1)
        passes += interval.upper <= limit
        fails += interval.lower > limit
    return passes / RUNS, fails / RUNS


@pytest.mark.parametrize("sentences", [50, 200, 600, 2000])
@pytest.mark.parametrize("whole", [False, True], ids=["words", "sentences"])
def test_word_error_rate(sentences, whole):
    def draw(random):
        words = random.integers(3, 25, sentences)
        fp32 = random.binomial(words, 0.1)
        right, rate = words - fp32, LIMIT / 0.9
        lost = right * (random.random(sentences) < rate) if whole else random.binomial(right, rate)
        return fp32.astype(float), fp32 + lost.astype(float), words

    assert max(wrongly_settled(WER, draw)) <= AT_MOST


@pytest.mark.parametrize("examples", [100, 1000, 3000])
@pytest.mark.parametrize("metric", [MAE, RMSE], ids=["mae", "rmse"])
@pytest.mark.parametrize("fault", ["noise", "whole", "guess"])
def test_errors_in_numbers(metric, examples, fault):
    """FP32's errors are standard normal, and the targets spread three times as widely."""
    power = 1 if metric is MAE else 2
    mean = np.sqrt(2 / np.pi) if metric is MAE else 1.0  # of |error| ** power
    rise = (1 + LIMIT) ** power - 1

    def draw(random):
        gold, (error, noise) = random.normal(0, 3, examples), random.normal(size=(2, examples))
        if fault == "noise":
            low = error + noise * np.sqrt((1 + LIMIT) ** 2 - 1)
        elif fault == "whole":
            failed = (abs(error) ** power + 3**power * mean) ** (1 / power)
            low = np.where(random.random(examples) < rise / 3**power, failed, error)
        else:  # it answers the mean
            low = np.where(random.random(examples) < rise / (3**power - 1), -gold, error)
        return gold + error, gold + low, gold

    # Squared, a guess's errors are mostly in a few that a sample misses. methods.md has the rate.
    at_most = 0.15 if (metric, fault) == (RMSE, "guess") else AT_MOST
    assert max(wrongly_settled(metric, draw)) <= at_most

"""Bounds on a mean KL divergence, with the sequence as the unit. docs/methods.md says why."""

import math

from scipy.stats import t

from halfproof.stats.metric import Floats
from halfproof.stats.paired import Z_FOR_SKEWED, Interval


def kl_interval(divergences: Floats, tokens: Floats, failed: float) -> Interval:
    """Per token, from each sequence's sum. It allows for one more sequence at `failed` a token."""
    count, total = len(tokens), float(tokens.sum())
    mean = float(divergences.sum()) / total
    shares = (divergences - mean * tokens) / total
    spread = float((shares**2).sum()) * count / max(count - 1, 1)
    unseen = max(failed * float(tokens.max()) / total, float(shares.max()))
    upper = mean + unseen + Z_FOR_SKEWED * math.sqrt(spread + unseen**2)
    # No divergence is negative, so by Markov's inequality a twentieth of the mean is a bound too.
    margin = float(t.ppf(0.95, count - 1)) * math.sqrt(spread) if count > 1 else mean
    return Interval(mean, max(mean - margin, mean / 20), upper, count, spread, unseen)


def ratio_bounds(top: Floats, bottom: Floats, confidence: float) -> tuple[float, float]:
    """Two-sided, on the ratio of paired sums."""
    if (count := len(top)) < 2:
        return 0.0, math.inf
    ratio = float(top.sum() / bottom.sum())
    error = (top - ratio * bottom).std(ddof=1) * math.sqrt(count) / bottom.sum()
    margin = float(t.ppf((1 + confidence) / 2, count - 1) * error)
    return ratio - margin, ratio + margin

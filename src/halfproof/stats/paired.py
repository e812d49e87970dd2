"""One-sided 95% bounds on a paired drop. docs/methods.md gives the formulas and their limits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Counts = tuple[int, int, int]  # correct, predicted, gold
Floats = NDArray[np.float64]
Metric = Callable[[Floats], Floats]  # of [..., (correct, predicted, gold)]

Z = 1.645
SKEW = 0.57
# The 99% normal quantile. On ten exponentially spread values, it is what holds 95%.
Z_FOR_SKEWED = 2.326


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.divide(top, bottom, out=np.zeros(np.shape(top)), where=bottom > 0)


METRICS: dict[str, Metric] = {
    "precision": lambda counts: _ratio(counts[..., 0], counts[..., 1]),
    "recall": lambda counts: _ratio(counts[..., 0], counts[..., 2]),
    "f1": lambda counts: _ratio(2 * counts[..., 0], counts[..., 1] + counts[..., 2]),
    "accuracy": lambda counts: _ratio(counts[..., 0], counts[..., 2]),
}


@dataclass(frozen=True)
class Interval:
    drop: float
    lower: float
    upper: float
    examples: int
    spread: float  # the sum of the examples' squared shares of the drop
    unseen: float  # the size of one typical example that might have flipped

    def examples_needed(self, limit: float) -> int | None:
        """An estimate of how many examples would settle it. None when the drop is at the limit."""
        gap = abs(limit - max(self.drop, 0))
        if gap < 1e-9:
            return None
        needed = self.examples * (6.2 * self.spread / gap**2 + 3.3 * self.unseen / gap)
        return max(round(needed), self.examples + 1)


def count_interval(
    accumulator: Mapping[tuple[Counts, Counts], int], metric: Metric, comparisons: int = 1
) -> Interval | None:
    """Bounds on metric(FP32) - metric(low). None when FP32 gets nothing right.

    `accumulator` says how many examples had each pair of FP32 and low-precision counts.
    `comparisons` widens the bounds for that many simultaneous tests.
    """
    if not accumulator:
        return None
    ordered = sorted(accumulator)  # so that the sums round alike however the data was ordered
    pairs = np.array(ordered, dtype=np.float64)
    weights = np.array([accumulator[pair] for pair in ordered], dtype=np.float64)
    fp32, low = pairs[:, 0], pairs[:, 1]
    fp32_total, low_total = weights @ fp32, weights @ low

    shares = metric(low_total - low + fp32) - metric(low_total)
    stakes = metric(fp32_total) - metric(fp32_total - fp32 * (1, 0, 0))
    if not stakes.any():
        return None
    # Few examples differ, so their spread alone would collapse. Allow for one more.
    unseen = float(weights @ stakes**3 / (weights @ stakes**2))
    spread, skew = float(weights @ shares**2), float(weights @ shares**3)
    variance = spread + unseen**2

    z, skew_weight = Z, SKEW
    if comparisons > 1:
        z = NormalDist().inv_cdf(1 - 0.05 / comparisons)
        skew_weight *= (2 * z**2 + 1) / 6.41
    drop = float(metric(fp32_total) - metric(low_total))
    margin = unseen + z * math.sqrt(variance)
    lower = drop - margin + skew_weight * (skew - unseen**3) / variance
    upper = drop + margin + skew_weight * (skew + unseen**3) / variance
    return Interval(drop, lower, upper, int(weights.sum()), spread, unseen)


def mean_interval(rises: Floats, tokens: Floats) -> Interval:
    """Bounds on the rise in loss per token, from each example's summed rise. Needs two or more."""
    count = len(rises)
    rise = float(rises.sum() / tokens.sum())
    shares = (rises - rise * tokens) / tokens.sum()
    spread = float((shares**2).sum()) * count / (count - 1)
    # Rises are skewed, and a small sample tends to miss the large ones. Allow for one more.
    unseen = float(np.abs(shares).max())
    margin = unseen + Z_FOR_SKEWED * math.sqrt(spread + unseen**2)
    return Interval(rise, rise - margin, rise + margin, count, spread, unseen)

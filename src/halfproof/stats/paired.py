"""One-sided 95% bounds on a paired drop. docs/statistics.md gives their known limits.

M is the score of the examples' summed statistics, negated where lower is better.

    D     = M(fp32) - M(low)
    d_i   = M(low, with example i given its FP32 statistics) - M(low)
    e_i   = M(fp32) - M(fp32, with example i wholly failed)
    w     = sum(e^3) / sum(e^2)     one typical example that might have flipped
    v     = sum(d^2) + w^2
    upper = D + w + Z sqrt(v) + SKEW (sum(d^3) + w^3) / v
    lower = D - w - Z sqrt(v) + SKEW (sum(d^3) - w^3) / v

A bootstrap would not do: so few examples differ that it collapses to [0, 0], and passes most
models that sit at the limit.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from halfproof.stats.metric import Floats, Metric

Z = 1.645  # the 95% normal quantile
SKEW = 0.57  # the weight of the correction for skewed shares of the drop
# The 99% normal quantile, which gives a true 95% on ten exponentially distributed values.
Z_FOR_SKEWED = 2.326
# For estimating how many examples are needed:
_SPREAD_FACTOR = 6.2  # (Z + 0.84)^2, the usual factor for a test with 80% power
_UNSEEN_FACTOR = 3.3  # 1 + Z + SKEW rounded up, which is the margin in w when nothing changed


@dataclass(frozen=True)
class Interval:
    """A drop in some score with its bounds, and what is needed to say how they would narrow."""

    drop: float  # how much worse the score got, so a rise where lower is better
    lower: float
    upper: float
    examples: int
    spread: float  # the sum of the examples' squared shares of the drop
    unseen: float  # the size of one typical example that might have flipped
    in_runs: bool = False  # whether neighbouring examples plainly change together
    distinct: "Interval | None" = None  # with each input counted once, if some repeat

    def scaled(self, factor: float) -> "Interval":
        return replace(
            self,
            drop=self.drop * factor,
            lower=self.lower * factor,
            upper=self.upper * factor,
            spread=self.spread * factor**2,
            unseen=self.unseen * factor,
        )

    def examples_needed(self, limit: float) -> int | None:
        """An estimate of how many examples would settle it. None when the drop is at the limit."""
        gap = abs(limit - max(self.drop, 0))
        if gap < 1e-9:
            return None
        for_spread = _SPREAD_FACTOR * self.spread / gap**2
        for_unseen = _UNSEEN_FACTOR * self.unseen / gap
        needed = self.examples * (for_spread + for_unseen)
        return max(round(needed), self.examples + 1)


def fewest_examples(failure_cost: float, limit: float) -> int:
    """How many examples a pass takes if none changes. One that failed would cost `failure_cost`."""
    return math.ceil(bound(0, 0, 0, failure_cost) / limit)


def paired_interval(
    metric: Metric,
    fp32: Floats,
    low: Floats,
    comparisons: int = 1,
    is_bounded: bool = False,
) -> Interval | None:
    """Bounds on how much worse `low` scores. None when FP32 has wholly failed everywhere.

    The sides are `[examples, statistics]`, and the examples are taken to be independent.
    `comparisons` widens the bounds for that many simultaneous tests. Unless the metric
    `is_bounded`, an example can do far worse than what it calls failed.
    """
    fp32_total, low_total = fp32.sum(0), low.sum(0)
    shares = metric.harm(low_total - low + fp32, low_total)  # d, above
    failure_costs = metric.harm(fp32_total, fp32_total - fp32 + metric.if_failed(fp32))  # e
    # FP32 may do worse than "failed" on an example, as a decoder that loops does. The low
    # precision could do that to another.
    overrun = float(-failure_costs.min())
    failure_costs = failure_costs.clip(min=0)
    if not failure_costs.any():
        return None
    spread = float((shares**2).sum())
    skew = float((shares**3).sum())
    drop = float(metric.harm(fp32_total, low_total))
    typical = float((failure_costs**3).sum() / (failure_costs**2).sum())  # w
    worst = typical if is_bounded else max(typical, float(shares.max()), overrun)
    lower = bound(drop, spread, skew, -typical, comparisons)
    upper = bound(drop, spread, skew, worst, comparisons)
    return Interval(drop, lower, upper, len(fp32), spread, worst)


def bound(drop: float, spread: float, skew: float, unseen: float, comparisons: int = 1) -> float:
    """One end of the interval: the upper if `unseen` is positive, and else the lower.

    Few examples differ, so their spread alone would collapse. This allows for one more, whose share
    of the drop is `unseen`. `spread` and `skew` sum the shares' squares and cubes.
    """
    z = Z
    skew_weight = SKEW
    if comparisons > 1:
        z = NormalDist().inv_cdf(1 - 0.05 / comparisons)
        skew_weight *= (2 * z**2 + 1) / 6.41  # which is 2 Z^2 + 1, so SKEW is for z = Z
    variance = spread + unseen**2
    if not variance:
        return drop
    margin = math.copysign(abs(unseen) + z * math.sqrt(variance), unseen)
    return drop + margin + skew_weight * (skew + unseen**3) / variance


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

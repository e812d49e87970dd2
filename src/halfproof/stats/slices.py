"""Bounds on the harm to one slice of the data, such as a language, which the total can hide."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from halfproof.stats.metric import Floats, Metric
from halfproof.stats.paired import Interval
from halfproof.stats.related import Sample

# Fewer can prove nothing, even if every one of them broke.
FEWEST_EXAMPLES = 5


@dataclass(frozen=True)
class SliceMetric:
    """A score that can be taken on any part of the data, with each example's statistics for it.

    sides: takes `[..., statistics]`, summed over some examples. Returns FP32's score and the low
        precision's.
    relative: a slice's limit is always a share of FP32's score on that slice.
    limit: for a score that `max_drop` does not apply to, how much worse a slice may get.
    best_case: where labels are missing, `sample` assumes the worst of them, and this the best.
    """

    name: str
    sample: Sample
    sides: Callable[[Floats], tuple[Floats, Floats]]
    higher_is_better: bool = True
    relative: bool = False
    limit: float | None = None
    best_case: Sample | None = None

    @classmethod
    def of(cls, metric: Metric, sample: Sample) -> Self:
        """Each row of `sample` has FP32's statistics for the metric, and then the other side's."""

        def sides(sums: Floats) -> tuple[Floats, Floats]:
            fp32, low = np.split(sums, 2, axis=-1)
            return metric.of(fp32), metric.of(low)

        return cls(metric.name, sample, sides, metric.higher_is_better, metric.relative)

    def harm(self, sums: Floats) -> Floats:
        fp32, low = self.sides(sums)
        return fp32 - low if self.higher_is_better else low - fp32


def slice_interval(
    sample: Sample, excess: Callable[[Floats], Floats], comparisons: int
) -> Interval | None:
    """Bounds on `excess` of the summed rows, widened for related examples.

    The lower bound holds for that many `comparisons` at once. None if the slice has no score.
    """
    bounds = partial(interval_if_independent, excess=excess, comparisons=comparisons)
    return sample.interval(bounds, excess, comparisons)


def interval_if_independent(
    rows: Floats, excess: Callable[[Floats], Floats], comparisons: int
) -> Interval | None:
    """Student's t on the jackknife's variance.

    Few examples differ, so it allows for one more that matters as much as any, but the other way.
    """
    from scipy.special import stdtrit

    count = len(rows)
    value = float(excess(rows.sum(0)))
    shares = shares_of_examples(rows, excess)
    if count < FEWEST_EXAMPLES or not math.isfinite(value) or not np.isfinite(shares).all():
        return None
    spread = float((shares**2).sum())
    unseen = max(float(np.abs(shares).max()), abs(value) / count)
    t = float(stdtrit(count - 1, 1 - 0.05 / comparisons))
    margin = unseen + t * math.sqrt(spread + unseen**2)
    return Interval(value, value - margin, value + margin, count, spread, unseen)


def shares_of_examples(rows: Floats, harm: Callable[[Floats], Floats]) -> Floats:
    """How much each example adds to the harm, found by leaving it out."""
    total = rows.sum(0)
    return harm(total) - harm(total - rows)

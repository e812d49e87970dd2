"""The usual way to score a task: a few statistics of each example, summed over the data."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halfproof.errors import UsageError
from halfproof.record.limits import Limit
from halfproof.record.rows import Score
from halfproof.record.verdicts import Outcome
from halfproof.stats.metric import Floats, Metric
from halfproof.stats.related import Origin, Sample, metric_interval
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Accumulator, Judgement
from halfproof.tasks.judging import judge_metric, most_serious, nothing_to_lose, one_answer

Samples = Mapping[str, Sample]  # every example's statistics, by the metric's name


@dataclass(frozen=True, slots=True, kw_only=True)
class StatisticsPair:
    """A `Pair` whose `statistics` have, for each metric, FP32's and then the low precision's."""

    statistics: Mapping[str, Sequence[float]]
    changed: bool
    harm: float
    damage: float
    describe: Callable[[], str]
    fp32_answer: str | None = None  # given where FP32's own answer stands in for the target


class StatisticsAccumulator(Accumulator[StatisticsPair]):
    """Keeps every example's statistics, since the interval needs each one's share of the drop.

    `rule` turns them into a verdict. It is `judge_metrics`, unless the task has its own interval.
    """

    def __init__(self, rule: Callable[[Samples, Limit], Judgement]) -> None:
        self._rule = rule
        self.samples: dict[str, Sample] = defaultdict(Sample)
        self._fp32_answers: set[str | None] = set()  # two are enough to show that they vary

    def _add(self, pair: StatisticsPair, origin: Origin) -> None:
        for name, statistics in pair.statistics.items():
            sample = self.samples[name]
            if sample and sample.width != len(statistics):
                raise UsageError(f"{name}: statistics must always return as many numbers.")
            sample.add(statistics, origin)
        if len(self._fp32_answers) < 2:
            self._fp32_answers.add(pair.fp32_answer)

    def _merge(self, other: Self) -> None:
        for name, sample in other.samples.items():
            self.samples[name].merge(sample)
        self._fp32_answers |= other._fp32_answers

    def judge(self, limit: Limit) -> Judgement:
        if not self.examples:
            raise UsageError("No example has a target: they are all -100, None or NaN.")
        judgement = self._rule(self.samples, limit)
        answer, *others = self._fp32_answers
        if others or answer is None:
            return judgement
        outcomes = [one_answer(f"{answer!r:.60}"), judgement.outcome]
        return replace(judgement, outcome=most_serious(outcomes, self.examples))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the rule, whose metrics may be lambdas. A pickled copy is only merged."""
        return {name: value for name, value in vars(self).items() if name != "_rule"}


def judge_metrics(metrics: Sequence[Metric], samples: Samples, limit: Limit) -> Judgement:
    """Holds each metric to the limit, by the paired interval."""
    scores: dict[str, Score] = {}
    outcomes: list[Outcome] = []
    for metric in metrics:
        sample = samples[metric.name]
        fp32_rows, low_rows = np.hsplit(sample.rows(), 2)
        fp32 = float(metric.of(fp32_rows.sum(0)))
        low = float(metric.of(low_rows.sum(0)))
        with np.errstate(all="ignore"):  # non-finite scores have a cause of their own
            interval = metric_interval(metric, sample)
        score, outcome = judge_metric(metric, fp32, low, interval, limit)
        scores[metric.name] = score
        at_chance = _at_chance(metric, score, fp32_rows)
        if at_chance:
            outcomes.append(at_chance)
        outcomes.append(outcome)
    examples = len(samples[metrics[0].name])
    by_slice = [SliceMetric.of(metric, samples[metric.name]) for metric in metrics]
    return Judgement(most_serious(outcomes, examples), scores, slice_metrics=by_slice)


def _at_chance(metric: Metric, score: Score, fp32: Floats) -> Outcome | None:
    """An outcome if a model that ignored its input would be within the limit too."""
    with np.errstate(all="ignore"):
        failed = metric.of(metric.if_failed(fp32).sum(0))
        chance = float(metric.chance(*fp32.sum(0)) if metric.chance else failed)
    if metric.sign * (score.fp32 - chance) <= (score.limit or 0):
        return nothing_to_lose(metric, score.fp32, chance)
    return None


@dataclass(frozen=True)
class HarmScale:
    """What a metric's harm to one example is measured against. It is taken from FP32's scores."""

    metric: Metric
    totals: Floats  # the statistics, summed over the examples
    failure_cost: float  # how much worse an example's own score typically gets if it wholly fails
    cost_to_whole: float  # how much worse that makes the score of all the examples

    @classmethod
    @np.errstate(all="ignore")  # non-finite statistics have a cause of their own
    def of(cls, metric: Metric, fp32: Floats) -> Self:
        totals = fp32.sum(0)
        failed = metric.if_failed(fp32)
        failure_cost = _typical(metric.harm(fp32, failed))
        cost_to_whole = _typical(metric.harm(totals, totals - fp32 + failed))
        return cls(metric, totals, failure_cost, cost_to_whole)

    @np.errstate(all="ignore")
    def harms(self, fp32: Floats, low: Floats) -> Floats:
        """How much worse each example's own score got.

        An example may have none, as with a correlation. It is then measured by what it does to
        the score of all the examples.
        """
        own = self.metric.harm(fp32, low)
        to_whole = self.metric.harm(self.totals, self.totals - fp32 + low)
        harms = np.where(np.isfinite(own), own, to_whole / self.cost_to_whole * self.failure_cost)
        return np.where(np.isfinite(low).all(1), np.nan_to_num(harms, posinf=0, neginf=0), np.inf)


def compare_statistics(
    metrics: Sequence[Metric],
    fp32: Sequence[Floats],
    low: Sequence[Floats],
    describers: Sequence[Callable[[], str]],
    scales: Sequence[HarmScale] | None = None,
) -> list[StatisticsPair]:
    """Pairs the examples of a batch. A side has `[examples, statistics]` for each metric.

    The first metric ranks the examples. `scales` has each metric's scale over all the data, once
    that is known. Until then, this batch's own is used.
    """
    scales = scales or list(map(HarmScale.of, metrics, fp32))
    # Statistics that are not counts always move a little, so a change is a move of over 1%.
    is_close = np.isclose(np.hstack(low), np.hstack(fp32), rtol=0.01, atol=0)
    harms = np.array(list(map(HarmScale.harms, scales, fp32, low)))  # [metrics, examples]
    failure_costs = np.array([scale.failure_cost for scale in scales])
    damages = (harms / failure_costs[:, None]).max(0)
    rows = {
        metric.name: np.hstack([before, after]).tolist()
        for metric, before, after in zip(metrics, fp32, low, strict=True)
    }
    return [
        StatisticsPair(
            statistics={name: table[example] for name, table in rows.items()},
            changed=not is_close[example].all(),
            harm=float(harms[0, example]),
            damage=float(damages[example]),
            describe=describe,
        )
        for example, describe in enumerate(describers)
    ]


def _typical(costs: Floats) -> float:
    costs = costs[np.isfinite(costs) & (costs > 0)]
    return float(costs.mean()) if len(costs) else 1.0

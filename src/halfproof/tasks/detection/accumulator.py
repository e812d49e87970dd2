"""Judges detections by `Matching`'s counts, and adds the scores that only a detector has."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from halfproof.record.limits import Limit, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.classes import ClassRecalls
from halfproof.stats.metric import Metric
from halfproof.stats.related import Origin, Sample, metric_interval
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Judgement
from halfproof.tasks.detection.boxes import Boxes
from halfproof.tasks.detection.mean_ap import mean_average_precision
from halfproof.tasks.judging import judge_metric, most_serious
from halfproof.tasks.matching.accumulator import ConfusionAccumulator, LabelPair

# Agreement excuses a score that only slips across the threshold. Rounding sends as many up as down,
# but a shift in all the scores does not, so the number of detections is held to the limit too.
COUNT_AGREEMENT = Metric(
    "count_agreement",
    statistics=lambda low, fp32: (len(low), len(fp32)),
    score=lambda found, wanted: 1 - abs(found - wanted) / np.maximum(wanted, 1),
    failed=lambda found, wanted: (0, wanted),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class DetectionPair(LabelPair):
    """One image. It has `boxes` if it has a target, and `excused` if not."""

    boxes: tuple[Boxes, Boxes, Boxes] | None = None  # gold, FP32's and the low precision's
    excused: LabelPair | None = None  # as if no score had slipped across the threshold


class DetectionAccumulator(ConfusionAccumulator):
    def __init__(self, shown: Collection[str], max_class_drop: float) -> None:
        super().__init__(shown=shown, max_class_drop=max_class_drop)
        self._boxes: dict[int, tuple[Boxes, Boxes, Boxes]] = {}  # by the image's position
        self._detections = Sample()
        self._class_detections: dict[str, Sample] = defaultdict(Sample)

    def _add(self, pair: LabelPair, origin: Origin) -> None:
        assert isinstance(pair, DetectionPair)
        super()._add(pair.excused or pair, origin)
        if pair.boxes:
            self._boxes[origin.position] = pair.boxes
            return
        sides = (COUNT_AGREEMENT.statistics(side, pair.fp32) for side in (pair.fp32, pair.low))
        self._detections.add([count for side in sides for count in side], origin)
        fp32, low = Counter(pair.fp32.values()), Counter(pair.low.values())
        for label, most in (fp32 | low).items():
            self._class_detections[label].add((fp32[label], low[label], most), origin)

    def _merge(self, other: Self) -> None:
        super()._merge(other)
        self._boxes |= other._boxes
        self._detections.merge(other._detections)
        for label, counts in other._class_detections.items():
            self._class_detections[label].merge(counts)

    def judge(self, limit: Limit) -> Judgement:
        judgement = super().judge(limit)
        if self._boxes:
            return replace(judgement, metrics=judgement.metrics | self._mean_ap())
        score, outcome = self._judge_count(limit)
        classes = self._thinned_classes(max(self.max_class_drop, as_share(limit)))
        by_slice = SliceMetric.of(COUNT_AGREEMENT, self._detections)
        return replace(
            judgement,
            outcome=most_serious([judgement.outcome, outcome, *classes], self.examples),
            metrics=judgement.metrics | {COUNT_AGREEMENT.name: score},
            slice_metrics=[*judgement.slice_metrics, by_slice],
        )

    def _mean_ap(self) -> dict[str, Score]:
        # Equal scores, which 16 bits make common, are ranked in the order of the images.
        gold, *sides = zip(*(self._boxes[at] for at in sorted(self._boxes)), strict=True)
        fp32, low = (mean_average_precision(side, gold) for side in sides)
        return {} if fp32 is None or low is None else {"map": Score(fp32, low, fp32 - low)}

    def _judge_count(self, limit: Limit) -> tuple[Score, Outcome]:
        _, sums = np.hsplit(self._detections.rows().sum(0), 2)
        interval = metric_interval(COUNT_AGREEMENT, self._detections)
        value = float(COUNT_AGREEMENT.of(sums))
        score, outcome = judge_metric(COUNT_AGREEMENT, 1.0, value, interval, limit)
        low, fp32 = sums
        counts = f"FP32 has {fp32:,.0f} detections over the threshold, and this has {low:,.0f}."
        return score, replace(outcome, reason=f"{outcome.reason}\n{counts}")

    def _thinned_classes(self, limit: float) -> Iterator[Outcome]:
        """A failure for each class that is proven to have lost more than `limit` of its number."""
        recalls = ClassRecalls(self._class_detections)
        for name, sample in sorted(self._class_detections.items()):
            interval = recalls.recall_drop(name)
            if interval and interval.lower > limit:
                fp32, low, _ = sample.rows().sum(0)
                yield Outcome(
                    Cause.ACCURACY,
                    f"the detections of class {name} fell from {fp32:,.0f} to {low:,.0f}.\nThe "
                    f"drop is at least {interval.lower:.4f}; the limit for one class is {limit:g}.",
                )

"""Predicted labels against gold ones: their counts, and the verdict on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halfproof.record.limits import Limit, as_share
from halfproof.record.rows import ClassScore, Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.classes import ClassRecalls
from halfproof.stats.counts import (
    ACCURACY,
    AGREEMENT,
    F1,
    PRECISION,
    RECALL,
    Counts,
    Labelling,
    count_matches,
)
from halfproof.stats.metric import Metric
from halfproof.stats.paired import Interval
from halfproof.stats.related import Origin, Sample, metric_interval
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Accumulator, Judgement
from halfproof.tasks.judging import (
    at_chance,
    harm_in_words,
    judge_metric,
    most_serious,
    move_in_words,
    one_answer,
    with_bounds,
)
from halfproof.tasks.matching.confusion import Confusion, Scores, overall_scores, scores_by_class

CHUNK_METRICS = (F1, PRECISION, RECALL)
_MOST_PLACES_SEEN = 1000


@dataclass(frozen=True, slots=True)
class LabelPair:
    """One example's gold labels, and those that each side predicted."""

    gold: Labelling
    fp32: Labelling
    low: Labelling
    places: int | None = 1  # how many places a label could have gone, if the task knows
    is_labelled: bool = True  # if not, `gold` is FP32's own answer

    @property
    def changed(self) -> bool:
        return self.fp32 != self.low

    @property
    def harm(self) -> float:
        """How many more labels the low precision misses or invents than FP32 does."""
        gold = self.gold.items()
        return len(gold ^ self.low.items()) - len(gold ^ self.fp32.items())

    @property
    def damage(self) -> float:
        return self.harm

    def lost_any(self, labels: Collection[str]) -> bool:
        """Whether the low precision misses one of those labels where FP32 had it right."""
        lost = (self.gold.items() & self.fp32.items()) - self.low.items()
        return any(label in labels for _, label in lost)

    def describe(self) -> str:
        places = [p for p in {**self.fp32, **self.low} if self.fp32.get(p) != self.low.get(p)]
        changes = [self._change_at(place) for place in places[:2]]
        if len(places) > 2:
            changes.append(f"{len(places) - 2} more")
        return "; ".join(changes)

    def _change_at(self, place: Any) -> str:
        change = f"{self.fp32.get(place, 'nothing')} became {self.low.get(place, 'nothing')}"
        if place is not None:
            change = f"at {place}, {change}"
        if self.is_labelled:
            change += f" (gold: {self.gold.get(place, 'nothing')})"
        return change


class ConfusionAccumulator(Accumulator[LabelPair]):
    """Keeps a confusion matrix for each side, and each example's counts, in all and by class."""

    def __init__(
        self,
        metrics: Sequence[Metric] = CHUNK_METRICS,
        shown: Collection[str] = (),
        max_class_drop: float = 0.05,
    ) -> None:
        self.metrics = metrics
        self.shown = shown
        self.max_class_drop = max_class_drop
        self.counts = Sample()  # the statistics of the metrics, or else of agreement
        self.class_counts: dict[str, Sample] = defaultdict(Sample)
        self._confusions: tuple[Confusion, Confusion] = Counter(), Counter()
        self._places = 0
        self._places_seen: dict[str, set[Any]] = defaultdict(set)  # where the task does not say
        # Only for data with no targets. Two of FP32's answers are enough to show that they vary.
        self._answers: list[Labelling] = []

    @property
    def _has_targets(self) -> bool:
        return not self._answers

    def _add(self, pair: LabelPair, origin: Origin) -> None:
        gold = pair.gold
        hits = []
        for predicted, confusion in zip((pair.fp32, pair.low), self._confusions, strict=True):
            confusion.update((gold.get(at), predicted.get(at)) for at in {**gold, **predicted})
            hits.append([label for _, label in gold.items() & predicted.items()])
        fp32, low = hits
        if pair.is_labelled:
            counts = [*count_matches(pair.fp32, gold), *count_matches(pair.low, gold)]
        else:
            counts = [*AGREEMENT.statistics(pair.fp32, gold), *AGREEMENT.statistics(pair.low, gold)]
        self.counts.add(counts, origin)
        for label, total in Counter(gold.values()).items():
            self.class_counts[label].add((fp32.count(label), low.count(label), total), origin)
        self._places += pair.places or 0
        if not pair.is_labelled:
            self._note_answer(pair.fp32)
        if pair.places is None:
            for place, label in (*gold.items(), *pair.fp32.items()):
                if len(self._places_seen[label]) < _MOST_PLACES_SEEN:
                    self._places_seen[label].add(place)

    def _merge(self, other: Self) -> None:
        self.counts.merge(other.counts)
        for label, counts in other.class_counts.items():
            self.class_counts[label].merge(counts)
        for ours, theirs in zip(self._confusions, other._confusions, strict=True):
            ours.update(theirs)
        self._places += other._places
        for label, places in other._places_seen.items():
            self._places_seen[label] |= places
        for answer in other._answers:
            self._note_answer(answer)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the metrics, which hold lambdas. A pickled copy is only merged."""
        return {name: value for name, value in vars(self).items() if name != "metrics"}

    def _note_answer(self, answer: Labelling) -> None:
        if len(self._answers) < 2 and answer not in self._answers:
            self._answers.append(dict(answer))

    def totals(self) -> tuple[Counts, Counts]:
        """Summed counts for FP32 and for the low precision."""
        fp32, low = map(_totals_of, self._confusions)
        return fp32, low

    def scores(self) -> tuple[Scores, Scores]:
        """Scores for FP32 and for the low precision, from scikit-learn."""
        fp32, low = (overall_scores(each, ACCURACY in self.metrics) for each in self._confusions)
        return fp32, low

    def class_scores(self) -> dict[str, tuple[int, Scores, Scores]]:
        return scores_by_class(*self._confusions)

    def interval(self, metric: Metric) -> Interval | None:
        """Bounds on the drop in one of its metrics, for examples that have gold labels."""
        return metric_interval(metric, self.counts, is_bounded=True)

    def judge(self, limit: Limit) -> Judgement:
        if self._has_targets:
            scores, outcomes = self._judge_against_gold(limit)
        else:
            scores, outcomes = self._judge_agreement(limit)
        classes, broken = self.judge_classes(max(self.max_class_drop, as_share(limit)))
        metrics = self.metrics if self._has_targets else [AGREEMENT]
        by_slice = [SliceMetric.of(metric, self.counts) for metric in metrics]
        return Judgement(most_serious(outcomes + broken, self.examples), scores, classes, by_slice)

    def _judge_agreement(self, limit: Limit) -> tuple[dict[str, Score], list[Outcome]]:
        interval = metric_interval(AGREEMENT, self.counts)  # unbounded, as labels can be invented
        _, low_sums = np.hsplit(self.counts.rows().sum(0), 2)
        agreement = float(AGREEMENT.of(low_sums))
        score, outcome = judge_metric(AGREEMENT, 1.0, agreement, interval, limit)
        answer = self._only_class()
        if len(self._answers) == 1:
            answer = ", ".join(sorted(self.class_counts)) or "nothing"
        outcomes = [outcome] if answer is None else [one_answer(answer), outcome]
        return {AGREEMENT.name: score}, outcomes

    def _judge_against_gold(self, limit: Limit) -> tuple[dict[str, Score], list[Outcome]]:
        fp32, low = self.scores()
        scores = {name: Score(fp32[name], low[name], fp32[name] - low[name]) for name in fp32}
        outcomes = []
        for metric in self.metrics:
            name = metric.name
            interval = self.interval(metric)
            if interval and not math.isclose(interval.drop, fp32[name] - low[name], abs_tol=1e-9):
                raise RuntimeError(f"The counts and scikit-learn disagree on {name}.")
            scores[name], outcome = judge_metric(metric, fp32[name], low[name], interval, limit)
            outcomes.append(outcome)
        return scores, outcomes + self.at_chance()

    def at_chance(self) -> list[Outcome]:
        """An outcome if a model that ignores its input would score as well as FP32."""
        only = self._only_class()
        if only is not None:
            reason = (
                f"every gold label is {only}, so a model that ignores its input would score as "
                "well.\nAdd examples of the other classes."
            )
            return [Outcome(Cause.AT_CHANCE, reason)]
        if self._no_better_than_chance():
            metric = self.metrics[0]
            score = float(metric.of(np.array(self.totals()[0], dtype=np.float64)))
            return [at_chance(f"FP32's {metric.name} of {score:.4f} is no better than chance")]
        return []

    def judge_classes(self, limit: float) -> tuple[dict[str, ClassScore], list[Outcome]]:
        """Each class's scores, and an outcome for each class whose recall is over the limit."""
        recalls = ClassRecalls(self.class_counts)
        classes = {}
        outcomes = []
        for name, (gold, fp32, low) in self.class_scores().items():
            scores = {key: Score(fp32[key], low[key], fp32[key] - low[key]) for key in fp32}
            interval = recalls.recall_drop(name)
            scores["recall"] = replace(with_bounds(scores["recall"], interval), limit=limit)
            outcome = None
            if interval and interval.drop > limit:
                outcome = self._class_over_limit(name, scores["recall"], interval, recalls, limit)
            if outcome:
                outcomes.append(outcome)
            classes[name] = ClassScore(gold, scores, bool(outcome) or name in self.shown)
        return classes, outcomes

    def _class_over_limit(
        self, name: str, recall: Score, interval: Interval, recalls: ClassRecalls, limit: float
    ) -> Outcome | None:
        """Thin evidence on a class decides nothing, unless the class is all but gone."""
        subject = "the recall of" if self._has_targets else "agreement on"
        move = move_in_words(f"{subject} class {name}", recall.fp32, recall.value)
        harm = harm_in_words("drop", interval, largest=recall.fp32)
        reason = f"{move}\n{harm}; the limit for one class is {limit:g}."
        if interval.lower > limit:
            return Outcome(Cause.ACCURACY, reason)
        if recalls.is_over_if_independent(name, limit):
            return Outcome(
                Cause.TOO_FEW_EXAMPLES,
                f"{reason} The examples that broke are neighbours or repeats, so they may be one "
                "case. Add unrelated examples of this class.",
            )
        if recalls.is_wiped_out(name):
            return Outcome(
                Cause.TOO_FEW_EXAMPLES,
                f"{reason} The other classes flip too rarely to explain it. Add examples of this "
                f"class, which has {interval.examples:,}.",
            )
        return None

    def _only_class(self) -> str | None:
        """The gold label, if every place has the same one."""
        if len(self.class_counts) != 1:
            return None
        (label,) = self.class_counts
        (_, _, gold_labels), _ = self.totals()
        return label if gold_labels >= self._places_for(label) else None

    def _no_better_than_chance(self) -> bool:
        """Whether FP32's own predictions, put in random places, would do about as well."""
        gold: Counter[str | None] = Counter()
        predicted: Counter[str | None] = Counter()
        for (gold_label, predicted_label), places in self._confusions[0].items():
            gold[gold_label] += places
            predicted[predicted_label] += places
        lucky = 0.0
        variance = 0.0
        for label in sorted(self.class_counts):
            places = self._places_for(label)
            wanted, found = gold[label] / places, predicted[label] / places
            lucky += places * wanted * found
            # Twice the sum of the labels' own variances bounds that of their total.
            variance += 2 * places * wanted * (1 - wanted) * found * (1 - found)
        correct, found, wanted = self.totals()[0]
        # Cohen's kappa is the ratio of these two.
        skill = correct - lucky
        most = (found + wanted) / 2 - lucky
        # A kappa up to 0.02 is always chance, and one over 0.5 never is. Between those, it is
        # chance if it is within three standard errors of zero.
        noise = 3 * math.sqrt(max(variance, 0))
        return skill <= max(0.02 * most, min(noise, 0.5 * most)) + 1e-9

    def _places_for(self, label: str) -> int:
        """How many places in all the data could have held the label."""
        return self._places or self.examples * len(self._places_seen[label])


def _totals_of(confusion: Confusion) -> Counts:
    cells = confusion.items()
    return (
        sum(places for (gold, predicted), places in cells if gold == predicted),
        sum(places for (_, predicted), places in cells if predicted is not None),
        sum(places for (gold, _), places in cells if gold is not None),
    )

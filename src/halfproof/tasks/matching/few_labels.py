"""A classifier's verdict when all, some or none of its examples have labels.

Where both sides give the same answer, its label cannot change the drop in accuracy. So only the
examples whose answers differ need one. For each of those that has none, the upper bound assumes
that FP32 was right, and the lower bound that the low precision was. That is valid however the
labelled examples were chosen.

FP32's own accuracy, which a relative limit and a reference need, is only known within bounds.
Those take the labelled examples on which both sides agree to be typical of all that do.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from halfproof.record.formatting import counted
from halfproof.record.limits import Limit, Relative, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.stats.counts import ACCURACY, Labelling
from halfproof.stats.proportion import proportion_bounds
from halfproof.stats.related import Origin
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Accumulator, Judgement, PartlyKnown
from halfproof.tasks.judging import (
    ENOUGH_TYPICAL_LABELS,
    harm_in_words,
    judge_interval,
    most_serious,
    one_answer,
    proven_in_words,
)
from halfproof.tasks.matching.accumulator import ConfusionAccumulator, LabelPair


class _Answers(NamedTuple):
    """One example's classes. A side whose scores are NaN has None, and so has a missing label."""

    gold: str | None
    fp32: str | None
    low: str | None

    @property
    def needs_label(self) -> bool:
        return self.gold is None and self.fp32 != self.low


class ClassificationAccumulator(Accumulator[LabelPair]):
    """Keeps the examples by their answers, to be counted once it is known which have labels."""

    def __init__(self, shown: Collection[str], max_class_drop: float) -> None:
        self._shown = shown
        self._max_class_drop = max_class_drop
        self._origins: dict[_Answers, array[int]] = defaultdict(partial(array, "q"))

    def _add(self, pair: LabelPair, origin: Origin) -> None:
        gold = pair.gold.get(None) if pair.is_labelled else None
        self._origins[_Answers(gold, pair.fp32.get(None), pair.low.get(None))].extend(origin)

    def _merge(self, other: Self) -> None:
        for answers, origins in other._origins.items():
            self._origins[answers] += origins

    def judge(self, limit: Limit) -> Judgement:
        labelled = self._counted(lambda answers: answers.gold)
        if labelled.examples == self.examples:
            return labelled.judge(limit)

        to_label: list[int] = []
        for answers, origins in self._origins.items():
            if answers.needs_label:
                to_label += origins[::2]
        if labelled.examples:
            judgement = self._judge_partly_labelled(labelled, len(to_label), limit)
        else:
            judgement = self._counted(lambda answers: answers.fp32, False).judge(limit)
        return replace(judgement, to_label=tuple(sorted(to_label)))

    def _counted(
        self, gold_of: Callable[[_Answers], str | None], is_labelled: bool = True
    ) -> ConfusionAccumulator:
        """The examples to which `gold_of` gives a label, counted as if it were theirs."""
        counts = ConfusionAccumulator((ACCURACY,), self._shown, self._max_class_drop)
        for answers, origins in self._origins.items():
            gold = gold_of(answers)
            if gold is None and is_labelled:
                continue
            fp32, low = _labelling(answers.fp32), _labelling(answers.low)
            pair = LabelPair(_labelling(gold), fp32, low, is_labelled=is_labelled)
            for position, first in zip(origins[::2], origins[1::2], strict=True):
                counts.add(pair, Origin(position, first))
        return counts

    def _judge_partly_labelled(
        self, labelled: ConfusionAccumulator, missing: int, limit: Limit
    ) -> Judgement:
        worst = self._counted(lambda answers: _first(answers.gold, answers.fp32, answers.low))
        best = self._counted(lambda answers: _first(answers.gold, answers.low, answers.fp32))
        at_worst, at_best = worst.interval(ACCURACY), best.interval(ACCURACY)
        if at_worst is None or at_best is None:  # FP32 gets nothing right
            return replace(labelled.judge(limit), classes={})

        # The labelled examples are not typical, so their drop is spread over all the examples.
        (right_in_fp32, _, _), (right_in_low, _, _) = labelled.totals()
        drop = (right_in_fp32 - right_in_low) / self.examples
        interval = replace(at_worst, drop=drop, lower=at_best.lower)

        fp32 = self._fp32_accuracy()
        strictest = loosest = as_share(limit)
        if isinstance(limit, Relative):
            # A failure must hold under any labels, even if FP32 is right wherever there is none.
            (right_at_most, _, _), _ = worst.totals()
            strictest *= fp32.least
            loosest *= right_at_most / self.examples
        allowed = loosest if interval.lower > loosest else strictest
        score = Score(
            fp32.estimate, fp32.estimate - drop, drop, interval.lower, interval.upper, allowed
        )

        labels = (
            f"{labelled.examples:,} of {self.examples:,} examples have labels, and "
            f"{_which_differ(missing)}."
        )
        harm = harm_in_words("drop in accuracy", interval)
        evidence = f"{labels}\n{harm}; the limit is {allowed:.3g}."
        proven = proven_in_words(ACCURACY.name, interval, ".4f")
        overall = judge_interval(interval, allowed, evidence, doubt=f"{proven}. {labels}")
        labels_could_settle = at_best.upper <= loosest or at_worst.lower > strictest
        if overall.cause == Cause.TOO_FEW_EXAMPLES and missing and labels_could_settle:
            overall = Outcome(
                Cause.TOO_FEW_LABELS, f"{proven}; the limit is {allowed:.3g}. {labels}"
            )
        elif strictest < interval.upper <= loosest or strictest < interval.lower <= loosest:
            overall = Outcome(
                Cause.TOO_FEW_LABELS,
                f"{proven}. The limit is a share of FP32's accuracy, which the labels show only "
                f"to be at least {fp32.least:.4f}.\nLabel more typical examples, or give an "
                "absolute limit.",
            )
        classes = _judge_classes(worst, best, max(self._max_class_drop, as_share(limit)))
        outcomes = [overall, *classes, *self._at_chance()]

        by_slice = SliceMetric.of(ACCURACY, worst.counts)
        return Judgement(
            most_serious(outcomes, self.examples),
            {ACCURACY.name: score},
            slice_metrics=[replace(by_slice, best_case=best.counts)],
            labelled=labelled.examples,
            fp32_accuracy=fp32,
        )

    def _fp32_accuracy(self) -> PartlyKnown:
        """Over all the examples. Those whose answers differ are harder, and are counted apart."""
        right: Counter[bool] = Counter()  # each is keyed by whether the two sides agree
        labelled: Counter[bool] = Counter()
        unlabelled: Counter[bool] = Counter()
        for answers, origins in self._origins.items():
            agree, count = answers.fp32 == answers.low, len(origins) // 2
            if answers.gold is None:
                unlabelled[agree] += count
            else:
                labelled[agree] += count
                right[agree] += count if answers.fp32 == answers.gold else 0

        known = right.total()
        expected = 0.0
        for agree, count in unlabelled.items():
            rate = right[agree] / labelled[agree] if labelled[agree] else known / labelled.total()
            expected += rate * count
        lowest_rate, highest_rate = proportion_bounds(right[True], labelled[True])
        return PartlyKnown(
            estimate=(known + expected) / self.examples,
            least=(known + lowest_rate * unlabelled[True]) / self.examples,
            most=(known + highest_rate * unlabelled[True] + unlabelled[False]) / self.examples,
            typical_labels=labelled[True],
        )

    def _at_chance(self) -> list[Outcome]:
        """An outcome if a model that ignores its input would do as well as FP32."""
        agreeing = self._counted(lambda each: each.gold if each.fp32 == each.low else None)
        if agreeing.examples < ENOUGH_TYPICAL_LABELS:
            answer, *others = {answers.fp32 for answers in self._origins}
            return [] if others else [one_answer(str(answer))]
        advice = (
            f"That is among the {agreeing.examples:,} labelled examples that both sides answer "
            "alike. If those are unusually hard, label 100 typical ones too. A target of -1 is "
            "read as no label."
        )
        return [Outcome(each.cause, f"{each.reason}\n{advice}") for each in agreeing.at_chance()]


def _judge_classes(
    worst: ConfusionAccumulator, best: ConfusionAccumulator, limit: float
) -> list[Outcome]:
    """A class fails if it does under any labels, and is in doubt if it does under some."""
    _, at_best = best.judge_classes(limit)
    _, at_worst = worst.judge_classes(limit)
    if any(outcome.verdict == Verdict.FAIL for outcome in at_best) or at_best == at_worst:
        return at_best
    advice = "That assumes the worst of the examples that have no label, so label them."
    return [Outcome(Cause.TOO_FEW_LABELS, f"{each.reason} {advice}") for each in at_worst]


def _which_differ(missing: int) -> str:
    if not missing:
        return "that includes every one whose answers differ"
    return f"the answers differ on {counted(missing, 'other')}"


def _first(*labels: str | None) -> str | None:
    return next((label for label in labels if label is not None), None)


def _labelling(label: str | None) -> Labelling:
    return {} if label is None else {None: label}

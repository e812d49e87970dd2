"""A classifier's verdict when all, some or none of its examples have labels.

Where both sides give the same answer, its label cannot change the drop in accuracy. So only the
examples whose answers differ need one. For each of those that has none, the upper bound assumes
that FP32 was right, and the lower bound that the low precision was. That is valid however the
labelled examples were chosen.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from halfproof.record.formatting import counted
from halfproof.record.limits import Limit, Relative, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.stats.counts import ACCURACY, Labelling
from halfproof.stats.related import Origin
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Accumulator, Judgement
from halfproof.tasks.judging import (
    harm_in_words,
    judge_interval,
    most_serious,
    one_answer,
    proven_in_words,
)
from halfproof.tasks.matching.accumulator import ConfusionAccumulator, LabelPair

# An example whose answers differ is nearly a tie, on which even a good model looks like a guess.
# So only those that agree can show that FP32 is no better than chance, and it takes this many.
_ENOUGH_TO_SHOW_CHANCE = 50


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
        fp32_scores, low_scores = labelled.scores()
        scores = {
            name: Score(fp32, low_scores[name], fp32 - low_scores[name])
            for name, fp32 in fp32_scores.items()
        }

        # The labelled examples are not typical, so their drop is spread over all the examples.
        on_labelled = scores[ACCURACY.name]
        fp32 = on_labelled.fp32
        drop = (fp32 - on_labelled.value) * labelled.examples / self.examples
        allowed = as_share(limit) * (fp32 if isinstance(limit, Relative) else 1)
        at_worst, at_best = worst.interval(ACCURACY), best.interval(ACCURACY)
        if at_worst is None or at_best is None:  # FP32 gets nothing right
            return replace(labelled.judge(limit), classes={})
        interval = replace(at_worst, drop=drop, lower=at_best.lower)
        scores[ACCURACY.name] = Score(
            fp32, fp32 - drop, drop, interval.lower, interval.upper, allowed
        )

        labels = (
            f"{labelled.examples:,} of {self.examples:,} examples have labels, and "
            f"{_which_differ(missing)}."
        )
        harm = harm_in_words("drop in accuracy", interval)
        evidence = f"{labels}\n{harm}; the limit is {allowed:.3g}."
        proven = proven_in_words(ACCURACY.name, interval, ".4f")
        overall = judge_interval(interval, allowed, evidence, doubt=f"{proven}. {labels}")
        labels_could_settle = at_best.upper <= allowed or at_worst.lower > allowed
        if overall.cause == Cause.TOO_FEW_EXAMPLES and missing and labels_could_settle:
            overall = Outcome(
                Cause.TOO_FEW_LABELS, f"{proven}; the limit is {allowed:.3g}. {labels}"
            )
        classes = _judge_classes(worst, best, max(self._max_class_drop, as_share(limit)))
        outcomes = [overall, *classes, *self._at_chance()]

        by_slice = SliceMetric.of(ACCURACY, worst.counts)
        return Judgement(
            most_serious(outcomes, self.examples),
            scores,
            slice_metrics=[replace(by_slice, best_case=best.counts)],
            labelled=labelled.examples,
        )

    def _at_chance(self) -> list[Outcome]:
        """An outcome if a model that ignores its input would do as well as FP32."""
        agreeing = self._counted(lambda each: each.gold if each.fp32 == each.low else None)
        if agreeing.examples < _ENOUGH_TO_SHOW_CHANCE:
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

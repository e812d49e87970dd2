"""Holds each slice of the data to a limit of its own, as each class of a classifier is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfproof.record.limits import Limit, Relative, as_share
from halfproof.record.rows import Score, SliceScore
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.stats.metric import Floats
from halfproof.stats.related import Sample
from halfproof.stats.slices import (
    FEWEST_EXAMPLES,
    SliceMetric,
    interval_if_independent,
    shares_of_examples,
    slice_interval,
)
from halfproof.tasks.judging import move_in_words

LISTED_SLICES = 10


@dataclass(frozen=True)
class JudgedSlice:
    """One slice, by one metric. Its `outcome` is None unless it is over the limit."""

    name: str
    metric: SliceMetric
    sample: Sample
    score: Score
    outcome: Outcome | None

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """A sort key: failures, then doubts, and then the harm as a multiple of the limit."""
        has_failed = self.outcome is not None and self.outcome.verdict == Verdict.FAIL
        harm = float(self.metric.harm(self.sample.rows().sum(0)))
        multiple = harm / self.score.limit if self.score.limit else math.copysign(math.inf, harm)
        return has_failed, self.outcome is not None, multiple if harm else 0.0

    def as_stored(self) -> SliceScore:
        cause = self.outcome.cause if self.outcome else None
        return SliceScore(self.name, len(self.sample), self.metric.name, self.score, cause)

    @np.errstate(all="ignore")
    def worst_examples(self, most: int) -> list[tuple[float, int, str]]:
        """The harm, position and description of the examples that add most to the slice's harm."""
        rows = self.sample.rows()
        positions = self.sample.positions()
        shares = shares_of_examples(rows, self.metric.harm)
        worst = []
        for row in np.argsort(-shares, kind="stable")[:most]:
            fp32, low = map(float, self.metric.sides(rows[row]))
            if self.metric.harm(rows[row]) > 0:
                change = f"{self.metric.name} went from {fp32:.4g} to {low:.4g}"
                worst.append((float(shares[row]), int(positions[row]), change))
        return worst


@np.errstate(all="ignore")  # a slice may have nothing to score
def judge_slices(
    metrics: Sequence[SliceMetric],
    members: Mapping[str, Sequence[int]],
    limit: Limit,
    max_slice_drop: float,
) -> list[JudgedSlice]:
    """The worst slices, in order, each by its worst metric. `members` has each one's positions."""
    tests = []
    for metric in metrics:
        for name, sample in sorted(metric.sample.parts(members).items()):
            if FEWEST_EXAMPLES <= len(sample) < len(metric.sample):  # not simply all the data
                tests.append((name, metric, sample))

    share = max(max_slice_drop, as_share(limit))
    judged = []
    for name, metric, sample in tests:
        is_relative = metric.relative or isinstance(limit, Relative)
        rule = _Rule(metric, share, is_relative, comparisons=len(tests))
        judged.append(rule.judge(name, sample, members[name]))

    worst: dict[str, JudgedSlice] = {}
    for each in sorted(filter(None, judged), key=lambda each: each.severity, reverse=True):
        worst.setdefault(each.name, each)
    return list(worst.values())[:LISTED_SLICES]


@dataclass(frozen=True)
class _Rule:
    """A slice fails only if it is proven to be over its limit, allowing for all the `comparisons`.

    Most slices are too small to be proven within it, so thin evidence decides nothing.
    """

    metric: SliceMetric
    share: float
    is_relative: bool
    comparisons: int

    def judge(self, name: str, sample: Sample, positions: Sequence[int]) -> JudgedSlice | None:
        sums = sample.rows().sum(0)
        fp32, low = map(float, self.metric.sides(sums))
        if not math.isfinite(fp32 - low):
            return None
        allowed = float(self._allowed(sums))
        score = Score(fp32, low, fp32 - low, None, None, allowed, self.metric.higher_is_better)
        judged = JudgedSlice(name, self.metric, sample, score, None)

        if self._excess(sums) <= 0:
            return judged
        if_independent = interval_if_independent(sample.rows(), self._excess, self.comparisons)
        if if_independent is None or if_independent.lower <= 0:
            return judged
        evidence = self._evidence(name, len(sample), score, if_independent.lower)

        if self.metric.best_case is not None:
            sample = self.metric.best_case.parts({name: positions})[name]
            if self._proven_excess(sample) <= 0 and sample.rows().sum(0).tolist() != sums.tolist():
                reason = (
                    f"{evidence} That assumes the worst of the examples that have no label, so "
                    "label them."
                )
                return replace(judged, outcome=Outcome(Cause.TOO_FEW_LABELS, reason))
        proven = self._proven_excess(sample)
        if proven > 0:
            evidence = self._evidence(name, len(sample), score, proven)
            return replace(judged, outcome=Outcome(Cause.ACCURACY, evidence))
        reason = (
            f"{evidence} But the examples that broke are neighbours or repeats, so they may be one "
            "case. Add unrelated examples of this slice."
        )
        return replace(judged, outcome=Outcome(Cause.TOO_FEW_EXAMPLES, reason))

    def _allowed(self, sums: Floats) -> Floats:
        if self.metric.limit is not None:
            return np.asarray(self.metric.limit)
        fp32, _ = self.metric.sides(sums)
        return self.share * abs(fp32) if self.is_relative else np.asarray(self.share)

    def _excess(self, sums: Floats) -> Floats:
        """The harm beyond the limit. A relative limit is itself uncertain, which this takes in."""
        return self.metric.harm(sums) - self._allowed(sums)

    def _proven_excess(self, sample: Sample) -> float:
        interval = slice_interval(sample, self._excess, self.comparisons)
        return interval.lower if interval else -math.inf

    def _evidence(self, name: str, examples: int, score: Score, excess: float) -> str:
        form = ".6g" if self.metric.relative else ".4f"
        move = move_in_words(self.metric.name, score.fp32, score.value, form)
        noun = "drop" if score.higher_is_better else "rise"
        allowed = score.limit or 0.0
        harm = abs(score.fp32 - score.value)
        figures = [harm, allowed + excess, allowed]
        if self.metric.relative and score.fp32:
            harm_text, least, limit = (f"{each / abs(score.fp32):.1%}" for each in figures)
        else:
            harm_text, least, limit = (f"{each:.3g}" for each in figures)
        return (
            f"on the {examples:,} examples of the slice {name!r:.80}, {move}\n"
            f"The {noun} is {harm_text} (at least {least}); the limit for one slice is {limit}."
        )

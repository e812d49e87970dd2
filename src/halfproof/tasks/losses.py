"""Each example's loss, and the verdict on perplexity. No torch."""

import math
from array import array
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from halfproof.record.limits import Limit, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.paired import mean_interval
from halfproof.tasks.accumulator import Accumulator, Judgement
from halfproof.tasks.judging import against, at_chance, most_serious

_FEWEST_EXAMPLES = 10


@dataclass(frozen=True, slots=True)
class LossPair:
    """Negative log-likelihoods, summed over the example's tokens."""

    fp32: float
    low: float
    guessing: float
    tokens: int
    kl: float
    same_top: float  # the tokens for which the two rank the same one first

    @property
    def changed(self) -> bool:
        """Every loss moves a little. This is a move of over 1% in the example's perplexity."""
        return not abs(self.harm) <= 0.01

    @property
    def harm(self) -> float:
        return (self.low - self.fp32) / self.tokens

    @property
    def damage(self) -> float:
        return self.harm

    def describe(self) -> str:
        return f"loss per token {self.fp32 / self.tokens:.4f} became {self.low / self.tokens:.4f}"


class LossAccumulator(Accumulator[LossPair]):
    def __init__(self) -> None:
        self.fp32, self.low, self.tokens = array("d"), array("d"), array("d")
        self._guessing, self._kl, self._same_top = 0.0, array("d"), 0.0

    def add(self, pair: LossPair) -> None:
        self.fp32.append(pair.fp32)
        self.low.append(pair.low)
        self.tokens.append(pair.tokens)
        self._guessing += pair.guessing
        self._kl.append(pair.kl)
        self._same_top += pair.same_top

    def merge(self, other: Self) -> None:
        self.fp32 += other.fp32
        self.low += other.low
        self.tokens += other.tokens
        self._guessing += other._guessing
        self._kl += other._kl
        self._same_top += other._same_top

    def judge(self, limit: Limit) -> Judgement:
        share, columns = as_share(limit), np.array([self.fp32, self.low, self.tokens])
        fp32, low, tokens = columns[:, np.lexsort(columns)]  # the sums round alike in any order
        before, after = _exp(fp32.sum() / tokens.sum()), _exp(low.sum() / tokens.sum())
        score = Score(before, after, before - after, limit=share * before, higher_is_better=False)
        kl, same_top = (float(x / tokens.sum()) for x in (np.sort(self._kl).sum(), self._same_top))
        reported = {
            "kl": Score(0.0, kl, -kl, higher_is_better=False),
            "same_top_token": Score(1.0, same_top, 1 - same_top),
        }
        evidence = f"perplexity went from {before:.4f} to {after:.4f}."
        if len(tokens) < _FEWEST_EXAMPLES:
            reason = f"{evidence} An interval needs {_FEWEST_EXAMPLES} examples, not {len(tokens)}."
            outcome = Outcome(Cause.TOO_FEW_EXAMPLES, reason)
            return Judgement(outcome, {"perplexity": score, **reported})

        with np.errstate(invalid="ignore"):  # non-finite losses have a cause of their own
            interval = mean_interval(low - fp32, tokens)
        rise, least, most = (_exp(x) - 1 for x in (interval.drop, interval.lower, interval.upper))
        score = replace(score, lower=-most * before, upper=-least * before)
        span = f"{rise:z.2%} ({least:z.2%} to {most:z.2%})"
        evidence += f"\nThe rise is {span}; the limit is {share:.2%}."
        outcomes = [against(interval, math.log1p(share), evidence)]
        if fp32.sum() >= 0.98 * self._guessing:
            outcomes.append(
                at_chance(f"FP32's perplexity of {before:.4f} is no better than chance")
            )
        return Judgement(most_serious(outcomes, len(tokens)), {"perplexity": score, **reported})


def _exp(exponent: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(exponent))

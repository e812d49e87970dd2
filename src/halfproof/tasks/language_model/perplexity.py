"""Perplexity, and the verdict on it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfproof.record.limits import Limit, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.metric import Floats
from halfproof.stats.paired import Interval, mean_interval
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Judgement
from halfproof.tasks.judging import (
    at_chance,
    harm_in_words,
    judge_interval,
    most_serious,
    move_in_words,
    proven_in_words,
)
from halfproof.tasks.statistics import Samples, StatisticsPair

_NAME = "perplexity"
_FEWEST_EXAMPLES = 10


class LossSums(NamedTuple):
    """Sums over the tokens of one example, or of many. A loss is a negative log-likelihood."""

    fp32_loss: float
    low_loss: float
    tokens: float
    uniform_loss: float  # of giving every token the same probability
    kl: float
    same_top: float  # the positions at which both sides rank the same token first


def compare_losses(sums: LossSums) -> StatisticsPair:
    """Pairs one example, which must have a token."""
    rise = (sums.low_loss - sums.fp32_loss) / sums.tokens

    def describe() -> str:
        fp32, low = sums.fp32_loss / sums.tokens, sums.low_loss / sums.tokens
        return f"loss per token {fp32:.4f} became {low:.4f}"

    return StatisticsPair(
        statistics={_NAME: sums},
        # Every loss moves a little. This is a move of over 1% in the example's perplexity.
        changed=not abs(rise) <= 0.01,
        harm=rise,
        damage=rise,
        describe=describe,
    )


def judge_perplexity(samples: Samples, limit: Limit) -> Judgement:
    """Holds the rise in perplexity to the limit.

    A loss has no upper bound, so this uses `mean_interval` and not a `Metric`'s interval.
    """
    sample = samples[_NAME]
    share = as_share(limit)
    total = LossSums(*sample.rows().sum(0).tolist())
    fp32 = _exp(total.fp32_loss / total.tokens)
    low = _exp(total.low_loss / total.tokens)
    kl = total.kl / total.tokens
    same_top = total.same_top / total.tokens
    scores = {
        _NAME: Score(fp32, low, fp32 - low, limit=share * fp32, higher_is_better=False),
        "kl": Score(0.0, kl, -kl, higher_is_better=False),
        "same_top_token": Score(1.0, same_top, 1 - same_top),
    }
    evidence = move_in_words(_NAME, fp32, low, ".4f")
    distinct = sample.count_distinct()
    if distinct < _FEWEST_EXAMPLES:
        noun = "examples" if distinct == len(sample) else "distinct inputs"
        reason = f"{evidence} An interval needs {_FEWEST_EXAMPLES} {noun}, not {distinct}."
        return Judgement(Outcome(Cause.TOO_FEW_EXAMPLES, reason), scores)

    with np.errstate(invalid="ignore"):  # non-finite losses have a cause of their own
        in_loss = sample.interval(_interval_if_independent, _rise_in_loss)
    assert in_loss
    # As a share of FP32's perplexity.
    rise, lower, upper = (_exp(x) - 1 for x in (in_loss.drop, in_loss.lower, in_loss.upper))
    scores[_NAME] = replace(scores[_NAME], lower=-upper * fp32, upper=-lower * fp32)
    shown = replace(in_loss, drop=rise, lower=lower, upper=upper)
    evidence += f"\n{harm_in_words('rise', shown, '.2%')}; the limit is {share:.2%}."
    doubt = f"{proven_in_words(_NAME, shown, '.2%')}. {move_in_words('It', fp32, low)}"
    outcomes = [judge_interval(in_loss, math.log1p(share), evidence, doubt, f"{share:.2%}")]
    if total.fp32_loss >= 0.98 * total.uniform_loss:
        outcomes.append(at_chance(f"FP32's perplexity of {fp32:.4f} is no better than chance"))
    by_slice = SliceMetric(_NAME, sample, _perplexities, higher_is_better=False, relative=True)
    return Judgement(most_serious(outcomes, len(sample)), scores, slice_metrics=[by_slice])


def _perplexities(sums: Floats) -> tuple[Floats, Floats]:
    fp32_loss, low_loss, tokens, *_ = sums.T
    return np.exp(fp32_loss / tokens), np.exp(low_loss / tokens)


def _interval_if_independent(rows: Floats) -> Interval:
    fp32_loss, low_loss, tokens, *_ = rows.T
    return mean_interval(low_loss - fp32_loss, tokens)


def _rise_in_loss(sums: Floats) -> Floats:
    fp32_loss, low_loss, tokens, *_ = sums.T
    return (low_loss - fp32_loss) / tokens


def _exp(exponent: float) -> float:
    """Gives infinity where `math.exp` would raise."""
    with np.errstate(over="ignore"):
        return float(np.exp(exponent))

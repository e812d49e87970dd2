"""What each side generated, and the verdict on its divergence from FP32."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from halfproof.record.limits import Limit
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.divergence import kl_interval, ratio_bounds
from halfproof.stats.metric import Floats
from halfproof.stats.paired import Interval
from halfproof.stats.related import Sample
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Judgement
from halfproof.tasks.judging import judge_interval, most_serious, with_bounds
from halfproof.tasks.statistics import Samples, StatisticsPair

# The upper bound allows for one more sequence whose KL is this many times the limit. No sample
# bounds a KL: a break of k times the limit takes about 3.6 k prompts to hold false passes near 5%.
_FAILURE = 4
_SLICE_LIMIT = 5  # a slice's KL may be this many times the limit, as its score's drop may
# MLPerf's range for the length of the output. Healthy texts part ways too, so it takes proof.
_SHORTEST_RATIO = 0.9
_LONGEST_RATIO = 1.1
_LENGTH_CONFIDENCE = 0.999
# A changed example is shown from a few tokens before the texts part.
_SHARED_TOKENS = 4
_SHOWN_TOKENS = 16

Decode = Callable[[list[int]], str]


class TokenSums(NamedTuple):
    """Sums over the tokens that one side generated, against FP32's replay of them."""

    tokens: float
    kl: float
    same_top: float
    ties: float


@dataclass(frozen=True, slots=True)
class GeneratedText:
    """What one side generated from one prompt."""

    ids: list[int]
    sums: TokenSums


def compare_texts(
    fp32: GeneratedText, low: GeneratedText, max_kl: float, decode: Decode
) -> StatisticsPair:
    kl = low.sums.kl / low.sums.tokens
    return StatisticsPair(
        statistics={"kl": (*fp32.sums, *low.sums)},
        changed=fp32.ids != low.ids or not kl <= max_kl,
        harm=kl,
        damage=kl / (_FAILURE * max_kl),
        describe=lambda: f"KL {kl:.2g}; {_where_they_part(fp32.ids, low.ids, decode)}",
    )


def _where_they_part(fp32: list[int], low: list[int], decode: Decode) -> str:
    """The two texts, from just before their first difference."""
    differing = (at for at, (a, b) in enumerate(zip(fp32, low, strict=False)) if a != b)
    start = max(next(differing, 0) - _SHARED_TOKENS, 0)
    end = start + _SHOWN_TOKENS

    def excerpt(ids: list[int]) -> str:
        before = "..." if start else ""
        after = "..." if len(ids) > end else ""
        return before + decode(ids[start:end]) + after

    if fp32 == low:
        return f"both wrote {excerpt(low)!r}"
    return f"{excerpt(fp32)!r} became {excerpt(low)!r}"


def judge_generation(max_kl: float, samples: Samples, limit: Limit) -> Judgement:
    """Holds the mean KL to `max_kl`. The check's `limit` is for scores, and does not apply."""
    sample = samples["kl"]
    fp32_columns, low_columns = _sides(sample.rows())
    fp32, low = _per_token(fp32_columns), _per_token(low_columns)
    tokens = low_columns[0].sum()
    length_ratio = float(tokens / fp32_columns[0].sum())
    scores = {
        "kl": Score(0.0, low.kl, -low.kl, limit=max_kl, higher_is_better=False),
        "same_top_token": Score(1.0, low.same_top, 1 - low.same_top),
        "ties": Score(fp32.ties, low.ties, fp32.ties - low.ties, higher_is_better=False),
        "length_ratio": Score(1.0, length_ratio, 1 - length_ratio),
    }
    if not math.isfinite(low.kl):
        return Judgement(Outcome(Cause.NONFINITE, "the KL from FP32 is not finite."), scores)

    interval = sample.interval(partial(_interval_if_independent, max_kl), _mean_kl)
    assert interval
    scores["kl"] = with_bounds(scores["kl"], interval)
    evidence = (
        f"the top token is FP32's for {low.same_top:.1%} of {tokens:,.0f} generated, and "
        f"{low.ties:.1%} are ties.\nThe mean KL from FP32 is {interval.drop:z.2g} "
        f"({interval.lower:z.2g} to {interval.upper:z.2g}); the limit is {max_kl:g}."
    )
    on_kl = judge_interval(interval, max_kl, evidence)
    if fp32.kl > max_kl / 2 and on_kl.cause:
        on_kl = Outcome(on_kl.cause, _unlike_itself(fp32.kl, on_kl.reason))
    outcomes = [on_kl]
    if _lengths_differ(sample):
        reason = f"its texts are {length_ratio:.0%} as long as FP32's. Check what ends them."
        outcomes.append(Outcome(Cause.ACCURACY, reason))
    by_slice = SliceMetric(
        "kl", sample, _kl_of_each_side, higher_is_better=False, limit=_SLICE_LIMIT * max_kl
    )
    return Judgement(most_serious(outcomes, len(sample)), scores, slice_metrics=[by_slice])


def _per_token(columns: Floats) -> TokenSums:
    return TokenSums(*(columns.sum(1) / columns[0].sum()).tolist())


def _lengths_differ(sample: Sample) -> bool:
    """Whether the ratio of the two sides' lengths is proven to be out of range."""
    fp32, low = _sides(sample.distinct_rows())
    lower, upper = ratio_bounds(low[0], fp32[0], _LENGTH_CONFIDENCE)
    return upper < _SHORTEST_RATIO or lower > _LONGEST_RATIO


def _interval_if_independent(max_kl: float, rows: Floats) -> Interval:
    _, (tokens, kl, *_) = _sides(rows)
    return kl_interval(kl, tokens, _FAILURE * max_kl)


def _sides(rows: Floats) -> list[Floats]:
    """FP32's columns, and the low precision's, each in the order of `TokenSums`."""
    return np.split(rows.T, 2)


def _mean_kl(sums: Floats) -> Floats:
    _, (tokens, kl, *_) = _sides(sums)
    return kl / tokens


def _kl_of_each_side(sums: Floats) -> tuple[Floats, Floats]:
    kl = _mean_kl(sums)
    return np.zeros_like(kl), kl


def _unlike_itself(kl: float, evidence: str) -> str:
    return (
        f"{evidence}\nIn FP32 too, generating has a KL of {kl:.2g} from one pass over the same "
        "tokens. Look at the cache, the padding and the positions before the precision."
    )

"""The sequential rule for interleaved timings."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from halfproof.judge.verdicts import Cause, Ruling

# After this many pairs, the k-th smallest and k-th largest ratios bound the median.
LOOKS = {10: 1, 20: 5, 40: 13, 80: 30, 160: 65}
_LAST_LOOK_FOR_WIDTH = 40

Pair = tuple[float, float]  # seconds for the baseline, and for the candidate


@dataclass(frozen=True)
class Speedup:
    value: float
    lower: float | None = None
    upper: float | None = None
    limit: float | None = None


def median_ratio(pairs: Iterable[Pair]) -> float:
    return math.exp(median(math.log(baseline / candidate) for baseline, candidate in pairs))


def bounds_of_median(values: Sequence[float]) -> tuple[float, float] | None:
    """As of the last look that they reach."""
    looks = [look for look in LOOKS if look <= len(values)]
    if not looks:
        return None
    ordered, rank = sorted(values[: looks[-1]]), LOOKS[looks[-1]]
    return ordered[rank - 1], ordered[-rank]


def until_steady(samples: Iterable[float], widest: float) -> list[float]:
    """Draws samples until their interval's ends are at most `widest` times apart, or a while."""
    drawn: list[float] = []
    for sample in samples:
        drawn.append(sample)
        if (bounds := bounds_of_median(drawn)) and _narrow_enough(bounds, len(drawn), widest):
            break
    return drawn


def _narrow_enough(bounds: tuple[float, float], samples: int, widest: float) -> bool:
    lower, upper = bounds
    return upper <= lower * widest or samples >= _LAST_LOOK_FOR_WIDTH


def judge_speed(
    pairs: Iterable[Pair], min_speedup: float, widest: float = math.inf
) -> tuple[Ruling, Speedup, list[Pair]]:
    """Draws pairs until they settle the question, or run out. Returns those that it drew.

    It goes on a while longer if the interval's ends are more than `widest` times apart.
    """
    drawn: list[Pair] = []
    ratios: list[float] = []
    lower = upper = None
    for pair in pairs:
        drawn.append(pair)
        ratios.append(pair[0] / pair[1])
        if len(drawn) in LOOKS and (bounds := bounds_of_median(ratios)):
            lower, upper = bounds
            settled = lower > min_speedup or upper < min_speedup
            if (settled and _narrow_enough(bounds, len(drawn), widest)) or len(drawn) == max(LOOKS):
                break
    speedup = Speedup(median_ratio(drawn), lower, upper, min_speedup)
    return _rule(speedup, min_speedup, len(drawn)), speedup, drawn


def _rule(speedup: Speedup, min_speedup: float, pairs: int) -> Ruling:
    if speedup.lower is None or speedup.upper is None:
        return Ruling(
            Cause.NOISY,
            f"the time budget ended after {pairs} of the {min(LOOKS)} pairs that a verdict needs. "
            "Give it a larger budget, or a smaller batch.",
        )
    evidence = (
        f"the speed-up is {speedup.value:.2f}x ({speedup.lower:.2f} to {speedup.upper:.2f}) "
        f"over {pairs} pairs; the limit is {min_speedup:g}."
    )
    if speedup.lower > min_speedup:
        return Ruling(None, evidence)
    if speedup.upper < min_speedup:
        return Ruling(Cause.SLOW, evidence)
    remedy = "a quieter machine" if pairs == max(LOOKS) else "a larger budget, a quieter machine"
    return Ruling(
        Cause.NOISY, f"{evidence} To settle it, use {remedy} or a limit further from the ratio."
    )

"""Times plain calls with the stopwatches that time models."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from halfproof.batch import Batch
from halfproof.judge.speed import Pair, Speedup, judge_speed
from halfproof.measure.runner import Runner
from halfproof.measure.timing import Stopwatch, interleave, warm_up

Call = Callable[[], object]

_HEATS = 7


class _Calling(nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.forward = call


def stopwatch(call: Call, device: torch.device) -> Stopwatch:
    return Stopwatch(Runner(_Calling(call), device), [Batch((), None)])


def race(baseline: Call, candidate: Call, device: torch.device, seconds: float) -> Iterator[Pair]:
    stopwatches = stopwatch(baseline, device), stopwatch(candidate, device)
    for watch in stopwatches:
        warm_up(watch)  # each apart: one pass of a small size, after a large one, would run cold
    return interleave(*stopwatches, seconds)


def best_times(calls: Sequence[Call], device: torch.device, seconds: float) -> list[float]:
    """They take turns, for at most about `seconds`. Noise only adds time, so the best counts."""
    stopwatches = [stopwatch(call, device) for call in calls]
    best = [watch.sample() for watch in stopwatches]
    heats = min(_HEATS, int(seconds / sum(best)) - 1)
    if heats == _HEATS:
        warm_up(*stopwatches)
    for _ in range(heats):
        best = [min(old, watch.sample()) for old, watch in zip(best, stopwatches, strict=True)]
    return best


def unjudged(pairs: Iterator[Pair], widest: float = math.inf) -> tuple[Speedup, list[Pair]]:
    """The ratio from a few pairs, with its interval if there was time for enough of them."""
    _, speedup, drawn = judge_speed(pairs, 0.0, widest)  # a limit that any interval settles
    return replace(speedup, limit=None), drawn

"""Times plain calls with the stopwatches that time models."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import nn

from halfproof.batch import Batch
from halfproof.judge.speed import LOOKS, Pair, Speedup, judge_speed
from halfproof.measure.runner import Runner
from halfproof.measure.timing import Stopwatch, interleave, warm_up

Call = Callable[[], object]

ROUNDS = min(LOOKS)  # the fewest pairs that give an interval


class _Calling(nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.forward = call


def stopwatch(call: Call, device: torch.device) -> Stopwatch:
    return Stopwatch(Runner(_Calling(call), device), [Batch((), None)])


def race(baseline: Call, candidate: Call, device: torch.device, seconds: float) -> Iterator[Pair]:
    stopwatches = stopwatch(baseline, device), stopwatch(candidate, device)
    warm_up(*stopwatches)
    return interleave(*stopwatches, seconds)


def unjudged(pairs: Iterator[Pair]) -> tuple[Speedup, list[Pair]]:
    """The ratio from a few pairs, with its interval if there was time for enough of them."""
    _, speedup, drawn = judge_speed(islice(pairs, ROUNDS), 1.0)
    return replace(speedup, limit=None), drawn

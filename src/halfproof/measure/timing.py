"""Times two models on the same batches, interleaved, so that drift falls on both alike."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from time import perf_counter as clock

import torch

from halfproof.batch import Batch
from halfproof.measure.runner import Runner

# Shorter samples would mostly measure the scheduler.
_SHORTEST_SAMPLE = 0.01
_MOST_PASSES = 200
_ENOUGH_WARMING = 1.0


class Stopwatch:
    """Samples the seconds that one pass over the batches takes."""

    def __init__(self, runner: Runner, batches: Sequence[Batch]) -> None:
        self._runner, self._batches = runner, batches
        self.passes = 1
        self.legs = 1  # the parts into which a race splits a pass

    def warm_up(self) -> float:
        """The first passes pack weights and generate code. Returns the last one's time."""
        seconds = self.sample()
        return seconds if seconds > _ENOUGH_WARMING else self.sample()

    def pace_for(self, seconds: float) -> None:
        """Repeats a pass of that length if it is too short to time, and splits it if it is long."""
        self.passes = min(math.ceil(_SHORTEST_SAMPLE / seconds), _MOST_PASSES)
        self.legs = max(1, min(int(seconds / _SHORTEST_SAMPLE), len(self._batches)))

    def sample(self, leg: int | None = None) -> float:
        runner = self._runner
        batches = self._batches if leg is None else self._batches[leg :: self.legs]
        calls = [b.arguments(runner.device) for _ in range(self.passes) for b in batches]
        collecting = gc.isenabled()
        gc.disable()
        try:
            with runner.running():
                stop = _start_timing(runner.device)
                for args, kwargs in calls:
                    runner.model(*args, **kwargs)
                return stop() / self.passes
        finally:
            if collecting:
                gc.enable()


def _start_timing(device: torch.device) -> Callable[[], float]:
    """Returns a function that gives the seconds since now, once the device has done its work."""
    if device.type != "cuda":
        start = clock()
        return lambda: clock() - start
    torch.cuda.synchronize(device)
    stream = torch.cuda.current_stream(device)
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record(stream)

    def stop() -> float:
        last.record(stream)
        last.synchronize()
        return first.elapsed_time(last) / 1e3

    return stop


def warm_up(*stopwatches: Stopwatch) -> None:
    """Also gives them all the same passes and legs, to suit the slowest."""
    slowest = max(stopwatch.warm_up() for stopwatch in stopwatches)
    for stopwatch in stopwatches:
        stopwatch.pace_for(slowest)


def interleave(
    baseline: Stopwatch, candidate: Stopwatch, budget: float
) -> Iterator[tuple[float, float]]:
    """Pairs of samples: at least one, then more until `budget` seconds are spent.

    The two take turns leg by leg, in ABBA order, so that even a short slow spell falls on both.
    """
    deadline = clock() + budget
    for number in count():
        seconds = {baseline: 0.0, candidate: 0.0}
        for leg in range(baseline.legs):
            for side in (candidate, baseline) if (number + leg) % 2 else (baseline, candidate):
                seconds[side] += side.sample(leg)
        yield seconds[baseline], seconds[candidate]
        if clock() >= deadline:
            return


def sample_alone(stopwatch: Stopwatch, budget: float) -> Iterator[float]:
    """At least one sample after a warm-up, then more until `budget` seconds are spent."""
    warm_up(stopwatch)
    deadline = clock() + budget
    yield stopwatch.sample()
    while clock() < deadline:
        yield stopwatch.sample()


def time_alone(stopwatch: Stopwatch, rounds: int, budget: float) -> list[float]:
    return list(islice(sample_alone(stopwatch, budget), rounds))

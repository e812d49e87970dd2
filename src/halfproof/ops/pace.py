"""How fast the machine is while an operator is timed. A shared one has spells at half speed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from halfproof.judge.speed import median_ratio
from halfproof.measure.timing import warm_up
from halfproof.ops.peak import Peak
from halfproof.ops.racing import stopwatch

Sample = TypeVar("Sample")


class Pace:
    def __init__(self, top: Peak, device: torch.device) -> None:
        self._flops, self._watch = top.flops, stopwatch(top.call, device)
        self._seconds: list[float] = []
        warm_up(self._watch)

    def kept_beside(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Times the peak's product after each sample."""
        for sample in samples:
            self._seconds.append(self._watch.sample())
            yield sample

    def efficiency(self, flops: int, samples: Sequence[float]) -> float:
        """The operator's rate as a share of that product's, sample by sample."""
        return flops / self._flops * median_ratio(zip(self._seconds, samples, strict=True))

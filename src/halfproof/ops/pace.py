"""How fast the machine is while an operator is timed. A shared one has spells at half speed."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import TypeVar

import torch

from halfproof.judge.speed import median_ratio
from halfproof.measure.timing import warm_up
from halfproof.ops.peak import COPY_BYTES, Peak, plain_copy
from halfproof.ops.racing import Call, stopwatch

Sample = TypeVar("Sample")


class _Pace:
    def __init__(self, control: Call, device: torch.device) -> None:
        self._watch = stopwatch(control, device)
        self._seconds: list[float] = []
        warm_up(self._watch)

    def kept_beside(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Times the control after each sample."""
        for sample in samples:
            self._seconds.append(self._watch.sample())
            yield sample


class ArithmeticPace(_Pace):
    """The control is the peak's product."""

    def __init__(self, top: Peak, device: torch.device) -> None:
        super().__init__(top.call, device)
        self._flops = top.flops

    def efficiency(self, flops: int, samples: Sequence[float]) -> float:
        """The operator's rate as a share of that product's, sample by sample."""
        return flops / self._flops * median_ratio(zip(self._seconds, samples, strict=True))


class MemoryPace(_Pace):
    """The control is a copy that touches as many bytes as the operator, and so the same cache."""

    def __init__(self, elements: int, dtype: torch.dtype, device: torch.device) -> None:
        self._touched = min(elements * dtype.itemsize, COPY_BYTES)
        super().__init__(plain_copy(self._touched // 2, device), device)

    def gbps(self) -> float:
        return self._touched / median(self._seconds) / 1e9

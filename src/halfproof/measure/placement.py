"""Where the threads' cores are during a race.

At any moment a host may move a virtual machine's cores onto separate caches, or onto one physical
core. Nothing else shows that change of hardware, and it moves a speed-up as far as a regression.
"""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import TypeVar

import torch

from halfproof.kernels.build import library_problem
from halfproof.results import Placement

Sample = TypeVar("Sample")


class PlacementProbe:
    """Making one may build the kernels, so do that outside any budget."""

    def __init__(self, device: torch.device) -> None:
        on_several_cores = device.type == "cpu" and torch.get_num_threads() > 1
        self._works = on_several_cores and not library_problem()
        self._readings: list[tuple[float, float]] = []

    def kept_beside(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Takes a reading after each sample."""
        for sample in samples:
            if self._works and (latency := torch.ops.halfproof.core_latency_ns()):
                self._readings.append((latency, torch.ops.halfproof.core_gflops()))
            yield sample

    def typical(self) -> Placement | None:
        columns = zip(*self._readings, strict=True)
        return Placement(*map(median, columns)) if self._readings else None

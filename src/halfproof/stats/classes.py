"""Whether one class broke, which the overall score can hide. docs/methods.md has the rules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from halfproof.stats.counts import RECALL, PairedCounts, count_interval
from halfproof.stats.paired import Interval

# How often ordinary flips may wipe out some class, over all of a check's classes.
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Flips:
    """In examples, which are what breaks independently. One that loses half its labels is 0.5."""

    examples: int = 0
    right: float = 0.0  # in FP32
    lost: float = 0.0
    gained: float = 0.0

    @classmethod
    def of(cls, counts: PairedCounts) -> Self:
        examples, right, lost, gained = 0, 0.0, 0.0, 0.0
        for ((before, _, gold), (after, _, _)), number in sorted(counts.items()):
            examples += number
            right += number * before / gold
            lost += number * max(before - after, 0) / gold
            gained += number * max(after - before, 0) / gold
        return cls(examples, right, lost, gained)

    @property
    def net_loss(self) -> int:
        return math.floor(self.lost - self.gained + 1e-9)


class Classes:
    def __init__(self, counts: Mapping[str, PairedCounts]) -> None:
        self._counts = counts
        self._flips = {name: Flips.of(each) for name, each in counts.items()}
        self._right = math.fsum(flips.right for flips in self._flips.values())
        self._lost = math.fsum(flips.lost for flips in self._flips.values())

    def recall_drop(self, name: str) -> Interval | None:
        """Bounds that hold for all the classes at once."""
        from scipy.special import betaincinv

        interval = count_interval(self._counts.get(name, {}), RECALL, len(self._counts))
        if interval is None or (lost := self._flips[name].net_loss) < 1:
            return interval
        # On a few examples that interval proves nothing, and Clopper and Pearson's exact one can.
        exact = betaincinv(lost, interval.examples - lost + 1, 0.05 / len(self._counts))
        lower = min(float(exact) - self._rate_elsewhere(name), interval.drop)
        return replace(interval, lower=max(interval.lower, lower))

    def is_wiped_out(self, name: str) -> bool:
        """Whether it lost half or more of what FP32 got right, and ordinary flips would not."""
        from scipy.special import bdtrc

        flips = self._flips.get(name, Flips())
        if flips.net_loss < max(flips.right / 2, 1):
            return False
        chance = bdtrc(flips.net_loss - 1, math.ceil(flips.right), self._rate_elsewhere(name))
        return bool(chance * len(self._counts) < _FALSE_ALARMS)

    def _rate_elsewhere(self, name: str) -> float:
        """The share of FP32's right answers that the other classes lose, allowing for one more."""
        own = self._flips[name]
        return min((self._lost - own.lost + 1) / (self._right - own.right + 1), 1.0)

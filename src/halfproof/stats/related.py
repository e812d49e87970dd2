"""Examples that are related are less evidence than their number suggests.

Neighbours share errors, as sliding windows and one speaker's clips do, and a repeated input only
repeats its answer. Every task's interval is widened for both here.
"""

import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from halfproof.stats.metric import Floats, Metric
from halfproof.stats.paired import Interval, paired_interval

# Few long blocks see errors that are shared widely, and many short ones measure more exactly.
_BLOCKS = (10, 30)
# The blocks' variance, as a multiple of what independent examples would give.
_PROBABLY_RELATED = 1.5  # which chance exceeds about one time in seven
_PLAINLY_RELATED = 3  # which chance exceeds about one time in a thousand
_MOST_STRETCHES = 128

Harm = Callable[[Floats], Floats]  # the drop, given `[..., statistics]` summed over some examples


class Origin(NamedTuple):
    """Where an example lies in the data, in the user's order."""

    position: int
    first: int  # the position of the first example that was met with the same input

    @property
    def is_repeat(self) -> bool:
        return self.first != self.position


class Origins:
    """Gives each example its `Origin`, in the order that they run.

    For data that was sorted, `order` has each example's position before that.
    """

    def __init__(self, order: Sequence[int] = ()) -> None:
        self._order = order
        self.count = 0
        self._firsts: dict[Hashable, int] = {}

    def next(self, key: Hashable | None) -> Origin:
        """The next example's origin. Equal inputs have equal keys, and None never repeats."""
        position = int(self._order[self.count]) if self.count < len(self._order) else self.count
        self.count += 1
        if key is None:
            return Origin(position, position)
        return Origin(position, self._firsts.setdefault(key, position))


class Sample:
    """A few statistics of each example. The order in which they are added makes no difference."""

    def __init__(self) -> None:
        # Flat arrays, since a Python object for each example would take far more memory.
        self._origins = array("q")  # each example's `position`, and then its `first`
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._origins) // 2

    @property
    def width(self) -> int:
        return len(self._values) // max(len(self), 1)

    def add(self, statistics: Sequence[float], origin: Origin) -> None:
        self._origins.extend(origin)
        self._values.extend(statistics)

    def merge(self, other: Self) -> None:
        self._origins += other._origins
        self._values += other._values

    def count_distinct(self) -> int:
        """How many different inputs the examples have."""
        return len(np.unique(self._origins[1::2]))

    def positions(self) -> list[int]:
        """Where each row of `rows` lies in the data."""
        return sorted(self._origins[::2])

    def parts(self, members: Mapping[str, Sequence[int]]) -> dict[str, "Sample"]:
        """For each name, the examples that are at its positions."""
        origins = np.array(self._origins).reshape(-1, 2)
        table = np.array(self._values).reshape(len(self), self.width)
        row_at = dict(zip(self._origins[::2], range(len(self)), strict=True))
        parts = {}
        for name, positions in members.items():
            rows = [row_at[position] for position in positions if position in row_at]
            parts[name] = Sample()
            parts[name]._origins.frombytes(origins[rows].tobytes())
            parts[name]._values.frombytes(table[rows].tobytes())
        return parts

    def rows(self) -> Floats:
        """`[examples, statistics]`, in the user's order."""
        table = np.array(self._values).reshape(len(self), self.width)
        return table[np.argsort(self._origins[::2], kind="stable")]

    def distinct_rows(self) -> Floats:
        """A row for each distinct input: the mean of its examples, whose targets may differ."""
        firsts = np.array(self._origins[1::2])[np.argsort(self._origins[::2], kind="stable")]
        _, starts, inputs, counts = np.unique(
            firsts, return_index=True, return_inverse=True, return_counts=True
        )
        sums = np.zeros((len(counts), self.width))
        np.add.at(sums, inputs, self.rows())
        return (sums / counts[:, None])[np.argsort(starts)]

    def interval(
        self, bounds: Callable[[Floats], Interval | None], harm: Harm, comparisons: int = 1
    ) -> Interval | None:
        """The interval on these examples, widened for neighbours and for repeats.

        `bounds` gives the interval that some rows would have if they were independent.
        """

        def over(rows: Floats) -> Interval | None:
            interval = bounds(rows)
            return interval and widened_by_blocks(interval, rows, harm, comparisons)

        interval = over(self.rows())
        if interval is None or self.count_distinct() == len(self):
            return interval
        once = over(self.distinct_rows())
        return once and widened_by_repeats(interval, once)


@dataclass(frozen=True)
class Stretches:
    """Sums over equal stretches of the data, for statistics too many to keep for each example.

    A stretch doubles in length as the data goes on, so only the last position sets their bounds.
    """

    length: int = 1
    sums: Mapping[int, Floats] = field(default_factory=dict)  # by the stretch's first position

    @classmethod
    def of(cls, positions: Sequence[int], statistics: Iterable[Floats]) -> Self:
        return cls._gathered(1, dict(zip(positions, statistics, strict=True)))

    def __add__(self, other: Self) -> Self:
        return self._gathered(max(self.length, other.length), self.sums, other.sums)

    @classmethod
    def _gathered(cls, length: int, *parts: Mapping[int, Floats]) -> Self:
        last = max(chain(*parts), default=0)
        while last >= length * _MOST_STRETCHES:
            length *= 2
        sums: dict[int, Floats] = {}
        for part in parts:
            for position, more in part.items():
                start = position - position % length
                sums[start] = sums[start] + more if start in sums else more
        return cls(length, sums)

    @cached_property
    def rows(self) -> Floats:
        """`[stretches, ...]`, in the user's order."""
        return np.array([self.sums[start] for start in sorted(self.sums)])


def widened_by_blocks(
    interval: Interval, rows: Floats, harm: Harm, comparisons: int = 1
) -> Interval:
    """The widest of `interval`, and Student's t with whole blocks of consecutive rows as the unit.

    `comparisons` widens the lower bound for that many simultaneous tests.
    """
    from scipy.special import stdtrit

    drop = interval.drop
    independent = interval.spread + interval.unseen**2  # the variance, were nothing related
    lower, upper = interval.lower, interval.upper
    spread = interval.spread
    in_runs = False
    for blocks in _BLOCKS:
        if len(rows) < 2 * blocks:
            continue
        shares = _shares_of_blocks(rows, blocks, harm)
        variance = float(shares @ shares) * blocks / (blocks - 1)
        t = float(stdtrit(blocks - 1, 0.95))
        margin = t * math.sqrt(variance)
        between_groups = variance - _PROBABLY_RELATED * independent
        if between_groups > 0:
            # Where a few groups take most of the harm, a sample that lacks them shows both a small
            # drop and a small variance. So they may hide as much again as was seen.
            margin += min(3 * math.sqrt(between_groups), max(drop, 0))
            below = float(stdtrit(blocks - 1, 1 - 0.05 / comparisons)) * math.sqrt(variance)
            # A block that broke is no sign that another would gain as much. So a grave fault still
            # fails when it lies all in one part of the data, as it may if that is sorted.
            gains = -float((shares + drop / blocks).clip(max=0).sum())
            lower = min(lower, max(drop - below, interval.lower / 2 - gains))
        upper = max(upper, drop + margin)
        spread = max(spread, (margin / t) ** 2)
        in_runs = in_runs or variance > _PLAINLY_RELATED * independent
    return replace(interval, lower=lower, upper=upper, spread=spread, in_runs=in_runs)


def _shares_of_blocks(rows: Floats, blocks: int, harm: Harm) -> Floats:
    """Each block's share of the drop, less their mean, found by leaving out one at a time."""
    sums = np.add.reduceat(rows, np.arange(blocks) * len(rows) // blocks)
    with np.errstate(all="ignore"):
        drops = harm(sums.sum(0) - sums)
    drops = drops[np.isfinite(drops)]  # the others may hold nothing to score
    return (drops.mean() - drops) * (blocks - 1) / blocks if len(drops) else drops


def widened_by_repeats(interval: Interval, once: Interval) -> Interval:
    """The widest of `interval`, and of the one in which each distinct input counts `once`.

    Repeats may be real traffic, for which the first is right, or copies, for which the second is.
    """
    lower, upper = min(interval.lower, once.lower), max(interval.upper, once.upper)
    in_runs = interval.in_runs or once.in_runs
    return replace(interval, lower=lower, upper=upper, in_runs=in_runs, distinct=once)


def metric_interval(metric: Metric, sample: Sample, is_bounded: bool = False) -> Interval | None:
    """`paired_interval`, widened. Each row has FP32's statistics, and then the low precision's."""
    whole = metric.of(np.hsplit(sample.rows().sum(0), 2)[0])

    def scale(fp32: Floats) -> Floats:
        """A relative limit is a share of all the data's score, so a part's drop is put in that."""
        return abs(whole / metric.of(fp32)) if metric.relative and whole else np.ones(())

    def bounds(rows: Floats) -> Interval | None:
        fp32, low = np.hsplit(rows, 2)
        interval = paired_interval(metric, fp32, low, is_bounded=is_bounded)
        return interval and interval.scaled(float(scale(fp32.sum(0))))

    def harm(sums: Floats) -> Floats:
        fp32, low = np.hsplit(sums, 2)
        return metric.harm(fp32, low) * scale(fp32)

    return sample.interval(bounds, harm)

"""What is kept of each example once both precisions have run it, and what judges them all.

`StatisticsAccumulator` serves most tasks. Three have their own: `Matching` keeps a confusion
matrix, `Regression` sums for each column, and `Outputs` each example's error.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

from halfproof.record.limits import Limit
from halfproof.record.rows import ClassScore, Score
from halfproof.record.verdicts import Outcome
from halfproof.stats.related import Origin
from halfproof.stats.slices import SliceMetric


class Pair(Protocol):
    """One example at both precisions."""

    @property
    def changed(self) -> bool:
        """Whether the two sides differ by enough to list the example."""

    @property
    def harm(self) -> float:
        """Positive when low precision did worse. It ranks the worst examples."""

    @property
    def damage(self) -> float:
        """The harm on a scale where 1 is a wholly failed example. Diagnosis adds it up."""

    def describe(self) -> str:
        """How the example changed, for a failure's message."""


class Unscored:
    """The pair of an example that is run only to see that its outputs are finite."""

    changed = False
    harm = 0.0
    damage = 0.0

    def describe(self) -> str:
        return "not scored"


@dataclass(frozen=True)
class PartlyKnown:
    """A score on all the data, of which only some has labels."""

    estimate: float
    least: float
    most: float
    typical_labels: int  # how many of the labelled examples both sides answer alike


@dataclass(frozen=True)
class Judgement:
    """A task's outcome on all the data, with the scores behind it.

    It knows nothing of the model, so `halfproof score` gets one from files of predictions too.

    slice_metrics: what each slice of the data is judged by.
    labelled: how many examples have labels, if only some do.
    fp32_accuracy: what those labels show of FP32's accuracy.
    to_label: the positions of the examples whose labels would settle the verdict.
    """

    outcome: Outcome
    metrics: dict[str, Score]
    classes: dict[str, ClassScore] = field(default_factory=dict)
    slice_metrics: Sequence[SliceMetric] = field(default=(), compare=False)
    labelled: int | None = None
    fp32_accuracy: PartlyKnown | None = None
    to_label: tuple[int, ...] = ()


P = TypeVar("P", bound=Pair)


class Accumulator(ABC, Generic[P]):
    """Takes a task's pairs one at a time, and judges them all."""

    examples = 0

    def add(self, pair: P, origin: Origin | None = None) -> None:
        """Without an `origin`, the example is taken to be the next one, with a new input."""
        self._add(pair, origin or Origin(self.examples, self.examples))
        self.examples += 1

    def merge(self, other: Self) -> None:
        """Takes in another part of the same data."""
        self._merge(other)
        self.examples += other.examples

    @abstractmethod
    def _add(self, pair: P, origin: Origin) -> None: ...

    @abstractmethod
    def _merge(self, other: Self) -> None: ...

    @abstractmethod
    def judge(self, limit: Limit) -> Judgement: ...

    def ranked(self, most: int) -> tuple[int, list[tuple[float, int, str]]] | None:
        """How many examples changed, and the harm, position and description of the worst.

        Override it if examples can be ranked only once all have run, as against the final MAE.
        By default it is None, and each pair's own `harm` ranks it.
        """
        return None

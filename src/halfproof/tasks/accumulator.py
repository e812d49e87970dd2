"""What is kept of each example once both precisions have run it. No torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from halfproof.record.limits import Limit
from halfproof.record.rows import ClassScore, Score
from halfproof.record.verdicts import Outcome


class Pair(Protocol):
    """One example at both precisions."""

    @property
    def changed(self) -> bool: ...

    @property
    def harm(self) -> float:
        """Positive when low precision did worse. It ranks the worst examples."""

    @property
    def damage(self) -> float:
        """The harm on a scale where 1 is a wholly failed example. Diagnosis adds it up."""

    def describe(self) -> str: ...


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    metrics: dict[str, Score]
    classes: dict[str, ClassScore] = field(default_factory=dict)


P = TypeVar("P", bound=Pair)


class Accumulator(ABC, Generic[P]):
    """Takes a task's pairs one at a time, and judges them all."""

    @abstractmethod
    def add(self, pair: P) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None: ...

    @abstractmethod
    def judge(self, limit: Limit) -> Judgement: ...

    def ranked(self, most: int) -> tuple[int, list[tuple[float, int, str]]] | None:
        """How many changed, and the worst, where that is known only once all have run."""
        return None

    def skip(self) -> None:
        """Is told of an example that is left out, which `ranked` counts in its positions."""

    def place(self, positions: Iterable[int]) -> None:
        """Says where a rank's examples lie in all the data, for `ranked`."""

    def __getstate__(self) -> dict[str, Any]:
        """It travels between processes only to be merged. Metrics may be lambdas, and stay."""
        return {name: value for name, value in vars(self).items() if name != "metrics"}

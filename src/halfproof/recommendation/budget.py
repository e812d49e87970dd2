"""Stops a check between two batches when its time is up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import monotonic as clock
from typing import Any, Self

from halfproof.errors import UsageError
from halfproof.tasks.case import Case


class OutOfTime(UsageError):
    """Of that type, since a case would report any other as a fault in its data."""


@dataclass(frozen=True)
class Deadline:
    at: float

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(clock() + seconds)

    @property
    def left(self) -> float:
        return self.at - clock()

    def enforce(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def on(self, case: Case) -> Case:
        def data() -> Iterator[tuple[Any, Any]]:
            for batch in case.batches():
                self.enforce()
                yield batch.inputs, batch.targets

        return replace(case, data=data)

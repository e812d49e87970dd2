"""A few of the examples that broke, on which an experiment costs little."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from halfproof.check.evidence import Compared, compare
from halfproof.errors import UsageError
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.tasks.base import Task
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions

_MOST_BATCHES = 3
_MOST_EXAMPLES = 32
_FEWEST_EXAMPLES = 4
_SHARE_OF_DATA = 1 / 20

Focus = Callable[[Compared], bool]  # whether an example is among those to look at


def damage(example: Compared | None) -> float:
    """How badly an example broke: 0 if it is no worse than in FP32, and 1 if it wholly failed."""
    if example is None:
        return 0.0
    return 1.0 if example.nonfinite else min(max(example.pair.damage, 0.0), 1.0)


@dataclass(frozen=True)
class FailingBatch:
    """A small batch on which the fault shows, with FP32's predictions for it."""

    batch: Batch
    fp32: Predictions
    damage: float  # its examples' total, before the search keeps any module


@dataclass(frozen=True)
class Probe:
    """The test that an experiment runs: whether some failing batches are now fixed.

    They are fixed when nothing raises, nothing is non-finite, and at most `tolerance` of their
    damage is left. Some is allowed, because a few examples flip on any rounding at all.
    """

    task: Task
    failing: Sequence[FailingBatch]
    tolerance: float

    def is_fixed(self, candidate: Runner) -> bool:
        allowed = self.tolerance * sum(each.damage for each in self.failing)
        for each in self.failing:
            try:
                examples = compare(self.task, each.batch, each.fp32, candidate)
            except CandidateError:
                return False
            allowed -= sum(map(damage, examples))
            if allowed < 0 or any(example and example.nonfinite for example in examples):
                return False
        return True


@dataclass(frozen=True, order=True)
class _HeldBatch:
    """One of the worst batches. `examples` is None if the candidate raised on it."""

    severity: tuple[int, float]  # non-finite examples, then damage
    batch: Batch = field(compare=False)
    rows: Sequence[int] = field(compare=False)  # the worst first
    examples: Sequence[Compared | None] | None = field(compare=False)


class WorstBatches:
    """Watches a pass over the data, and holds on to the few batches that broke the most.

    Given a `focus`, it looks only at those examples.
    """

    def __init__(self, focus: Focus | None = None) -> None:
        self._focus = focus
        self._worst: list[_HeldBatch] = []
        self._examples = 0

    def __call__(self, batch: Batch, examples: Sequence[Compared | None] | None) -> None:
        self._examples += batch.size
        if examples is None:
            self._worst = [_HeldBatch((batch.size, batch.size), batch, range(batch.size), None)]
            return
        if self._focus:
            examples = [each if each and self._focus(each) else None for each in examples]
        harms = {row: each.harm for row, each in enumerate(examples) if each and damage(each)}
        if harms:
            severity = sum(each.nonfinite for each in examples if each), sum(map(damage, examples))
            held = _HeldBatch(severity, batch, sorted(harms, key=lambda row: -harms[row]), examples)
            self._worst = heapq.nlargest(_MOST_BATCHES, [*self._worst, held])

    def among(self, focus: Focus) -> "WorstBatches | None":
        """The held examples that are in the focus. None if too few to search with."""
        narrowed = WorstBatches(focus)
        for held in self._worst:
            narrowed(held.batch, held.examples)
        narrowed._examples = self._examples
        is_enough = sum(len(held.rows) for held in narrowed._worst) >= _FEWEST_EXAMPLES
        return narrowed if is_enough else None

    def cut_down(self, task: Task, fp32: Runner, candidate: Runner) -> list[FailingBatch]:
        """Cuts each batch down to the rows that broke, unless the fault needs the whole batch."""
        wanted = min(max(int(self._examples * _SHARE_OF_DATA), _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        failing = []
        for held in self._worst:
            rows = held.rows[:wanted]
            found = _reproduced(task, held.batch.take(rows), fp32, candidate)
            if found is None:
                found = _reproduced(task, held.batch, fp32, candidate)
            if found is not None:
                failing.append(found)
                wanted -= found.batch.size
            if wanted <= 0:
                break
        return failing


def _reproduced(task: Task, batch: Batch, fp32: Runner, candidate: Runner) -> FailingBatch | None:
    """Runs both sides on the batch. None if the fault does not show on it."""
    try:
        before = fp32.predict(task, batch)
        total = sum(map(damage, compare(task, batch, before, candidate)))
    except UsageError:  # the first dimension was not the batch
        return None
    except CandidateError:
        total = batch.size
    return FailingBatch(batch, before, total) if total else None

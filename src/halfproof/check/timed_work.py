"""The work that one timing covers, and how to do less of it when a model is too slow to repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from halfproof.errors import UsageError
from halfproof.isolation.runner import Runner
from halfproof.record.formatting import counted
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.timing.benchmark import Pass

# Emulation can be 30 times slower than FP32, so it is timed on this few.
EMULATED_EXAMPLES = 2


@dataclass(frozen=True)
class TimedWork:
    """The task's timed call on each of the batches."""

    case: Case
    batches: Sequence[Batch]

    @property
    def examples(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def units(self) -> int:
        """What the task counts its speed in, such as examples or tokens."""
        return sum(map(self.case.task.units_in, self.batches))

    def pass_of(self, runner: Runner) -> Pass:
        call = self.case.task.timed_call(self.case.call)
        return Pass([partial(runner.ready, batch, call) for batch in self.batches], runner.running)

    def halved(self, stock: Runner, may_split: bool) -> "TimedWork | None":
        """About half of this work, or None if it cannot be divided.

        A speed-up depends on the size of the batch, so that is the last thing to be cut.
        """
        if len(self.batches) > 1:
            return replace(self, batches=self.batches[1::2])
        shorter = self.case.task.with_half_the_work()
        if shorter:
            return replace(self, case=replace(self.case, task=shorter))
        (batch,) = self.batches
        half = first_examples(batch, batch.size // 2, stock) if may_split else batch
        return replace(self, batches=[half]) if half.size < batch.size else None

    def __str__(self) -> str:
        batches = "one batch" if len(self.batches) == 1 else f"{len(self.batches):,} batches"
        work = f"{counted(self.examples, 'example')} in {batches}"
        if self.units != self.examples:
            work += f", for {self.units:,} {self.case.task.unit}"
        return work


def first_examples(batch: Batch, count: int, stock: Runner) -> Batch:
    """The batch's first examples, or all of it if the model cannot take a part."""
    if not 0 < count < batch.size:
        return batch
    part = batch.take(range(count))
    try:
        stock.outputs(part)
    except UsageError:
        return batch
    return part

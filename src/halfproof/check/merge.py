"""Joins the ranks' evidence into what one process would have gathered."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, zip_longest

from halfproof.check.predictions import Evidence, worst_of
from halfproof.errors import UsageError
from halfproof.tasks.base import Task


def merged(task: Task, parts: Sequence[Evidence]) -> Evidence:
    """`parts` is by rank. The first one is changed."""
    if stopped := [part for part in parts if part.error or part.unrepeatable_batch is not None]:
        return min(stopped, key=lambda part: len(part.batch_sizes))
    whole, *others = parts
    if any(part.fingerprint.order != whole.fingerprint.order for part in others):
        raise UsageError(
            "The ranks read different data, or read it in a different order. Give every rank the "
            "whole data set, with no DistributedSampler, and seed any shuffle: halfproof shards it."
        )

    # With each round of batches in a row, a rank's own are a column.
    rounds = zip_longest(*(part.batch_sizes for part in parts), fillvalue=0)
    starts = list(accumulate(chain.from_iterable(rounds), initial=0))
    whole.worst_changes = worst_of(
        replace(change, index=_position(change.index, part.batch_sizes, starts[rank :: len(parts)]))
        for rank, part in enumerate(parts)
        for change in part.worst_changes
    )
    accumulator = task.new_accumulator()
    for rank, part in enumerate(parts):
        batches = zip(starts[rank :: len(parts)], part.batch_sizes, strict=False)
        part.accumulator.place(at + i for at, size in batches for i in range(size))
        accumulator.merge(part.accumulator)
    whole.accumulator = accumulator
    for part in others:
        whole.audit.merge(part.audit)
        whole.fp16_overflow = whole.fp16_overflow or part.fp16_overflow
        whole.examples += part.examples
        whole.changed += part.changed
        whole.nonfinite += part.nonfinite
        whole.nonfinite_in_fp32 += part.nonfinite_in_fp32
    return whole


def _position(index: int, sizes: Sequence[int], starts: Sequence[int]) -> int:
    """Where a rank's `index`-th example lies in all the data."""
    batch = 0
    while index >= sizes[batch]:
        index -= sizes[batch]
        batch += 1
    return starts[batch] + index

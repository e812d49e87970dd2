"""The part of a comparison that needs no clock: the outputs, the work and the memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from halfproof.baselines.counts import growth
from halfproof.baselines.outputs import Movement, movement
from halfproof.record.document import Flag
from halfproof.record.formatting import counted, name_of
from halfproof.record.measurements import Slot, Snapshot
from halfproof.record.rows import Row

_NAMED_EXAMPLES = 5
_NAMED_MODELS = 3


class SnapshotComparison:
    """A run's rows, each beside the snapshot that the baseline has of it."""

    def __init__(self, before: Mapping[Slot, Snapshot], rows: Mapping[Slot, Row]) -> None:
        self._before = before
        self._rows = rows
        self._pairs = {
            slot: (before[slot], Snapshot.of(row, slot.repeat))
            for slot, row in rows.items()
            if slot in before
        }
        # For each row that has a sketch in both. It is None if they share no example.
        self.movements = {
            slot: movement(old.sketch, new.sketch)
            for slot, (old, new) in self._pairs.items()
            if old.sketch and new.sketch
        }

    def old_counts(self, slot: Slot) -> Mapping[str, float]:
        return self._before[slot].counts if slot in self._before else {}

    def flags_on(self, slot: Slot) -> Iterator[Flag]:
        row = self._rows[slot]
        moved = self.movements.get(slot)
        if moved and moved.is_beyond_rounding:
            yield Flag("outputs", _what_moved(row, moved))
        if slot in self._pairs:
            for kind, evidence in growth(*self._pairs[slot]):
                # Only the peak depends on the threads, so the others are flagged once for all.
                named = row if kind == "memory" else replace(row, threads=None)
                yield Flag(kind, f"{name_of(named)}: {evidence}.")

    def improved(self) -> list[Slot]:
        return [slot for slot, (old, new) in self._pairs.items() if any(growth(new, old))]

    def outdated(self) -> list[Slot]:
        """The rows whose snapshots are of other batches or other examples than this run's."""
        return self._with_other_batches() + self._with_other_examples()

    def unjudged(self) -> Iterator[str]:
        slots = self._with_other_examples()
        if slots:
            yield f"The outputs of {_models(slots)} were not compared: the data changed."

    def notes(self, judged_before: Iterable[Slot]) -> Iterator[str]:
        """`judged_before` is the rows on which the baseline has a verdict."""
        lacking = [
            slot
            for slot in judged_before
            if self._rows[slot].workload
            and not (slot in self._before and self._before[slot].workload)
        ]
        if lacking:
            yield (
                f"The outputs, work and memory of {_models(lacking)} cannot be flagged, since the "
                "baseline lacks them. The next good run adds them."
            )
        rebatched = self._with_other_batches()
        if rebatched:
            yield (
                f"The work and the peak memory of {_models(rebatched)} cannot be flagged, since "
                "they were counted on other batches. Accept a run to go by the new ones."
            )
        for slot, moved in self.movements.items():
            if moved and moved.examples and not moved.is_beyond_rounding:
                yield (
                    f"In FP32, {slot.configuration.case} has another answer for example "
                    f"{moved.examples[0]}. It is the only one, so a near tie could explain it."
                )

    def _with_other_batches(self) -> list[Slot]:
        return [
            slot
            for slot, (old, new) in self._pairs.items()
            if old.workload and new.workload and old.workload != new.workload
        ]

    def _with_other_examples(self) -> list[Slot]:
        return [slot for slot, moved in self.movements.items() if moved is None]


def _what_moved(row: Row, moved: Movement) -> str:
    """All of a model's rows have the same FP32, so a change there is worded alike in each."""
    whose = f"{row.case}: FP32's" if moved.is_in_fp32 else f"{name_of(row)}: its own"
    how_many = f"{len(moved.examples)} of {counted(moved.compared, 'sampled example')}"
    listed = ", ".join(map(str, moved.examples[:_NAMED_EXAMPLES]))
    return f"{whose} outputs changed beyond rounding on {how_many}. These moved the most: {listed}."


def _models(slots: Iterable[Slot]) -> str:
    names = list(dict.fromkeys(slot.configuration.case for slot in slots))
    more = len(names) - _NAMED_MODELS
    return ", ".join(names[:_NAMED_MODELS]) + (f" and {more} more" if more > 0 else "")

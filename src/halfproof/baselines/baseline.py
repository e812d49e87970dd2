"""What a night is compared with: for each row, the median of its first five accepted nights.

Later nights do not move it, or a slowdown that creeps would take the baseline down with it.
What needs no clock, such as the outputs and the memory, is kept from the first night alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from halfproof.baselines.runs import runs_under
from halfproof.record.document import FILE_NAME, Document
from halfproof.record.environment import Hardware
from halfproof.record.files import load
from halfproof.record.measurements import Measurement, Night, Slot, Snapshot, by_slot, median_figure
from halfproof.record.rows import judged, open_verdicts
from halfproof.record.verdicts import Verdict

NIGHTS = 5


@dataclass(frozen=True)
class Baseline:
    name: str
    latest: Document  # the last run that it was read from
    nights: tuple[Night, ...] = ()

    @property
    def vouches(self) -> bool:
        """Whether some run got to its end, and judged something."""
        has_verdicts = any(night.measurements for night in self.nights)
        return has_verdicts and bool(self.latest.complete or self.latest.baseline)

    def medians(self) -> dict[Slot, Measurement]:
        return {slot: _median(history) for slot, history in self._histories().items()}

    def snapshots(self) -> dict[Slot, Snapshot]:
        """A row has a second one only if that holds what the first lacked."""
        return {slot: each for night in self.nights for slot, each in night.slotted_snapshots()}

    def night_counts(self) -> dict[Slot, int]:
        return {slot: min(len(history), NIGHTS) for slot, history in self._histories().items()}

    def slots_on(self, hardware: Hardware) -> set[Slot]:
        nights = [night for night in self.nights if night.machine == hardware]
        return {slot for night in nights for slot, _ in night.slotted()}

    def including(self, run: Document) -> "Baseline":
        """This baseline, plus those of the run's rows that still lack their five nights."""
        histories = self._histories()
        hardware = Hardware.of(run.machine)
        rows = by_slot(run.results, hardware)
        measured = (
            (slot, Measurement.of(row, slot.repeat))
            for slot, row in rows.items()
            if row.verdict != Verdict.SKIPPED
        )
        wanted = tuple(new for slot, new in measured if _has_room(histories.get(slot, []), new))
        kept = self.snapshots()
        taken = ((slot, Snapshot.of(row, slot.repeat)) for slot, row in rows.items())
        snapshots = tuple(new for slot, new in taken if _parts(new) - _parts(kept.get(slot)))
        tonight = [Night(run.run, hardware, wanted, snapshots)] if wanted or snapshots else []
        return replace(self, latest=run, nights=(*self.nights, *tonight))

    def without(self, slots: Collection[Slot], outdated: Collection[Slot] = ()) -> "Baseline":
        """Drops all that it has on `slots`, and the snapshots of the `outdated` ones."""
        dropped = {*slots, *outdated}

        def rest(night: Night) -> Night:
            kept = tuple(each for slot, each in night.slotted() if slot not in slots)
            snapshots = tuple(
                each for slot, each in night.slotted_snapshots() if slot not in dropped
            )
            return replace(night, measurements=kept, snapshots=snapshots)

        nights = (each for each in map(rest, self.nights) if each.measurements or each.snapshots)
        return replace(self, nights=tuple(nights))

    def _histories(self) -> dict[Slot, list[Measurement]]:
        """Each row's measurements. Once a row has passed, only those that passed count."""
        histories = defaultdict(list)
        for night in self.nights:
            for slot, each in night.slotted():
                histories[slot].append(each)
        return {slot: list(filter(_passed, every)) or every for slot, every in histories.items()}


def is_accepted(run: Document) -> bool:
    rows = run.results
    return bool(judged(rows)) and not run.objections and Verdict.FAIL not in open_verdicts(rows)


def read_baseline(path: Path, name: str, tonight: Document | None = None) -> Baseline | None:
    """Reads a run, or a folder of runs. None if a folder has no accepted run but `tonight`."""
    if path.is_dir():
        runs = runs_under(path)
        is_one_report = [file.name for file in runs if file.parent == path] == [FILE_NAME]
        if not is_one_report:
            return baseline_of([run for run in runs.values() if run != tonight], name)
    run = load(path)
    # Whoever names a run that carries no baseline means that run, however it ended.
    return baseline_of([run], name) or Baseline(name, run).including(run)


def baseline_of(runs: Sequence[Document], name: str) -> Baseline | None:
    """The baseline that these runs make, or None if none is accepted or carries one.

    A run carries the baseline that it was held to, so that those nights' files may be deleted.
    """
    baseline = None
    for run in _in_order(runs):
        if run.baseline is not None and (is_accepted(run) or not baseline):
            baseline = Baseline(name, run, run.baseline)
        if is_accepted(run):
            baseline = (baseline or Baseline(name, run)).including(run)
    return baseline


def _in_order(runs: Sequence[Document]) -> list[Document]:
    """The runs by date, without duplicates: a copy of a run is not a second night."""
    distinct = [run for n, run in enumerate(runs) if not (run.run.began and run in runs[:n])]
    return sorted(distinct, key=lambda run: run.run.began or datetime.min.replace(tzinfo=UTC))


def _passed(each: Measurement) -> bool:
    return each.verdict == Verdict.PASS


def _has_room(history: Sequence[Measurement], new: Measurement) -> bool:
    if not history:
        return True
    if _passed(history[0]) != _passed(new):
        return _passed(new)
    return any(sum(name in old.figures for old in history) < NIGHTS for name in new.figures)


def _parts(snapshot: Snapshot | None) -> set[str]:
    """What it holds. One from an earlier release, or from a row that broke off, lacks some."""
    if snapshot is None:
        return set()
    others = {"workload": snapshot.workload, "sketch": snapshot.sketch}
    return {*snapshot.counts, *(name for name, part in others.items() if part)}


def _median(history: Sequence[Measurement]) -> Measurement:
    """The median of each figure over its own first five nights, since a row may gain a figure."""
    series = defaultdict(list)
    for each in history:
        for name, figure in each.figures.items():
            series[name].append(figure)
    figures = {name: median_figure(values[:NIGHTS]) for name, values in series.items()}
    return replace(history[0], figures=figures)

"""What got worse since the baseline. docs/reference/results.md gives the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from halfproof.baselines.baseline import NIGHTS, Baseline, is_accepted
from halfproof.baselines.before_after import ComparedRow, before_and_after
from halfproof.baselines.slowdowns import Bands, slowdowns
from halfproof.baselines.snapshots import SnapshotComparison
from halfproof.baselines.versions import changed_versions, differences
from halfproof.record.document import BeforeAndAfter, Comparison, Document, Flag
from halfproof.record.environment import Hardware
from halfproof.record.formatting import capped, counted, explained, name_of, score_form
from halfproof.record.measurements import (
    Figure,
    Measurement,
    Slot,
    by_slot,
    figures_of,
    is_threaded_operator,
)
from halfproof.record.rows import AccuracyResult, ModelRow, Row, Score, TrainingResult, judged
from halfproof.record.verdicts import RED, Cause, Verdict

_DEFAULT_LIMIT = 0.01
# The table of figures cannot show these, so they lead the flags, of which a summary lists a few.
_OF_A_WHOLE_ROW = ("new failure", "no longer judged", "vanished")


def compared(new: Document, baseline: Baseline, bands: Bands, *, accept: bool = False) -> Document:
    """The run with its comparison, and with the baseline that it hands on to the next night.

    With `accept`, a run that has nothing else against it starts each changed row's baseline anew.
    """
    new = replace(new, comparison=None)
    against = _RunAgainstBaseline(baseline, new, bands)
    flags = against.flags()
    notes = list(dict.fromkeys(against.notes()))
    improved = against.improved()
    # A row that vanishes is missed on each machine that has timed it.
    once = dict.fromkeys(flag for found in flags.values() for flag in found)
    distinct = tuple(sorted(once, key=lambda flag: flag.kind not in _OF_A_WHOLE_ROW))
    accepted = accept and is_accepted(new)
    if accepted:
        changed = {*flags, *improved, *against.new_data()}
        baseline = baseline.without(changed, outdated=against.snapshots.outdated())
    elif accept:
        notes.insert(0, "Nothing is accepted from a run that fails, or that judged nothing.")
    elif improved:
        better = f"{counted(len(improved), 'row')} beat the baseline by more than noise"
        notes.append(f"{better}. Accept a run, and a loss of that gain will be flagged.")
    comparison = Comparison(
        baseline.name,
        flags=() if accepted else distinct,
        accepted=distinct if accepted else (),
        figures=against.figures(flags),
        changes=against.changes(),
        notes=tuple(notes),
    )
    unjudged = tuple(dict.fromkeys([*new.unjudged, *against.unjudged()]))
    return replace(new, comparison=comparison, baseline=baseline.nights, unjudged=unjudged)


def shares_a_verdict(new: Document, baseline: Baseline) -> bool:
    """Whether any row was judged in both. If none was, there is nothing to compare."""
    return bool(_RunAgainstBaseline(baseline, new, Bands()).pairs)


def every_flag(run: Document) -> Comparison:
    """A compared run's comparison, in which a problem or an early stop is a flag too."""
    assert run.comparison is not None
    broken = [Flag("problem", problem) for problem in run.problems]
    if not run.complete:
        broken.append(Flag("incomplete", "The new run stopped before its last test."))
    return replace(run.comparison, flags=(*broken, *run.comparison.flags))


def in_words(comparison: Comparison, most: int | None = None) -> list[str]:
    """The comparison as lines of text, with no more than `most` of each kind."""
    flags = [f"Flag, {flag.kind}: {flag.message}" for flag in comparison.flags]
    accepted = [f"Accepted, {flag.kind}: {flag.message}" for flag in comparison.accepted]
    changes = [f"Changed: {change}." for change in comparison.changes]
    if accepted:
        found = f"{counted(len(accepted), 'flag')} accepted"
    elif flags:
        found = counted(len(flags), "flag")
    else:
        found = "nothing is flagged"
    lines = [f"Against {comparison.baseline}: {found}."]
    for part in (flags, accepted, changes, comparison.notes):
        lines += capped(part, most or len(part))
    return lines


def in_brief(comparison: Comparison, most: int) -> list[str]:
    """Only what was flagged or accepted, for the top of a page that has the rest below."""
    return in_words(replace(comparison, changes=(), notes=()), most)


class _RunAgainstBaseline:
    """A run's rows, each beside the baseline's median for it."""

    def __init__(self, baseline: Baseline, new: Document, bands: Bands) -> None:
        self._baseline = baseline
        self._new = new
        self._bands = bands
        self._hardware = Hardware.of(new.machine)
        self._before = baseline.medians()
        self._after = by_slot(new.results, self._hardware)
        self._seen_here = baseline.slots_on(self._hardware)
        self._on_other_hardware = bool(self._before) and not self._seen_here
        self.pairs = {
            slot: (self._before[slot], row)
            for slot, row in self._after.items()
            if slot in self._before and row.verdict != Verdict.SKIPPED
        }
        self.snapshots = SnapshotComparison(baseline.snapshots(), self._after)

    def flags(self) -> dict[Slot, list[Flag]]:
        flags = {slot: list(self._flags_on(slot, row)) for slot, row in self._after.items()}
        configurations = {slot.configuration for slot in self._after}
        for slot, old in self._before.items():
            # Other hardware may have had more cores, and so more thread counts.
            if slot not in self._after and (
                slot in self._seen_here or slot.configuration not in configurations
            ):
                flags[slot] = [Flag("vanished", f"{old.name} has no {old.kind} row any more.")]
        return {slot: found for slot, found in flags.items() if found}

    def improved(self) -> set[Slot]:
        better = (
            slot
            for slot, (old, row) in self.pairs.items()
            if any(self._falls(figures_of(row), old.figures, row))
        )
        return {*better, *self.snapshots.improved()}

    def figures(self, flags: Mapping[Slot, list[Flag]]) -> tuple[BeforeAndAfter, ...]:
        rows = [
            ComparedRow(
                slot,
                row,
                figures=self._before[slot].figures if slot in self._before else {},
                counts=self.snapshots.old_counts(slot),
                movement=self.snapshots.movements.get(slot),
                flags=flags.get(slot, ()),
            )
            for slot, row in self._after.items()
            if isinstance(row, ModelRow)
        ]
        return tuple(before_and_after(rows))

    def new_data(self) -> dict[Slot, str]:
        """The rows whose data changed, each with a sentence that says how."""
        changes = {}
        for slot, (old, row) in self.pairs.items():
            new = Measurement.of(row, slot.repeat)
            then: int | str | None
            now: int | str | None
            if row.is_timed:
                what = "number of examples in a timed pass"
                then, now = old.examples, new.examples
            else:
                what = "data fingerprint"
                then, now = old.data_fingerprint, new.data_fingerprint
            if then and now and then != now:
                changes[slot] = f"the {what} of {row.case} went from {then} to {now}"
        return changes

    def changes(self) -> tuple[str, ...]:
        versions = changed_versions(self._baseline.latest, self._new)
        return (*versions, *dict.fromkeys(self.new_data().values()))

    def unjudged(self) -> Iterator[str]:
        has_timings = any(row.is_timed and figures_of(row) for row in self._after.values())
        if has_timings and self._on_other_hardware:
            yield "Speed was not compared: the baseline is from other hardware."
        yield from self.snapshots.unjudged()

    def notes(self) -> Iterator[str]:
        # What was not compared comes first, since a summary shows only the first few.
        nights = self._baseline.nights
        rows = judged(self._after.values())
        if self._on_other_hardware:
            other = differences(asdict(nights[-1].machine), asdict(self._hardware))
            yield f"Speed is not judged across different hardware: {'; '.join(other)}."
        yield from self.snapshots.notes(judged_before=self.pairs)
        threaded = sum(map(is_threaded_operator, rows))
        if threaded:
            yield (
                f"The speed of {counted(threaded, 'operator')} was not compared, since that is "
                "done on one thread only. Give hp.parametrize threads=[1]."
            )
        unmatched = len(rows) - len(self.pairs)
        if unmatched:
            share = f"{counted(unmatched, 'row')} of the {len(rows)}"
            yield f"The baseline has no verdict on {share} that the new run judged."
        if nights and not self._baseline.vouches:
            yield "The baseline is incomplete, so it vouches for less."
        then, now = self._baseline.latest.run.began, self._new.run.began
        if then and now and now < then:
            yield "The new run is older than its baseline."
        night_counts = self._baseline.night_counts()
        counts = [night_counts[slot] for slot, (old, _) in self.pairs.items() if old.figures]
        if counts:
            span = " to ".join(map(str, sorted({min(counts), max(counts)})))
            first = nights[0].run.began
            since = f", starting on {first:%Y-%m-%d}" if first else ""
            yield (
                f"The baseline is the median of the first {NIGHTS} good nights, and has {span} of "
                f"them{since}."
            )
        if any(row.is_timed and figures_of(row) for _, row in self.pairs.values()):
            yield (
                f"A model's speed may fall by {self._bands.models:.0%} before it is flagged, and "
                f"an operator's by {self._bands.operators:.0%}."
            )

    def _flags_on(self, slot: Slot, row: Row) -> Iterator[Flag]:
        old = self._before.get(slot)
        if self._is_new_failure(old, row):
            yield Flag("new failure", explained(row))
        yield from self.snapshots.flags_on(slot)
        if old is None:
            return
        # A budget is met or missed by an estimate from tonight's timings.
        if row.verdict == Verdict.SKIPPED and row.cause != Cause.OVER_BUDGET:
            yield Flag("no longer judged", explained(row))
        for kind, evidence in self._falls(old.figures, figures_of(row), row):
            yield Flag(kind, f"{name_of(row)}: {evidence}.")

    def _is_new_failure(self, old: Measurement | None, row: Row) -> bool:
        if row.verdict not in RED or row.waiver or row.cause == Cause.NOISY:
            return False
        if old is None:
            return not (row.cause == Cause.SLOW and self._on_other_hardware)
        return (old.verdict, old.cause) != (row.verdict, row.cause)

    def _falls(
        self, old: Mapping[str, Figure], new: Mapping[str, Figure], row: Row
    ) -> Iterator[tuple[str, str]]:
        if isinstance(row, AccuracyResult):
            # A score that is only reported may be moved by one rare class.
            return _score_falls(old, new, row.deciding_metrics)
        if isinstance(row, TrainingResult):
            return _score_falls(old, new, row.metrics)
        return slowdowns(old, new, row.kind, self._bands)


def _score_falls(
    old: Mapping[str, Figure], new: Mapping[str, Figure], scores: Mapping[str, Score]
) -> Iterator[tuple[str, str]]:
    """The kind and the evidence of a flag for each score that got worse by more than noise."""
    for name, score in scores.items():
        if name not in old or name not in new:
            continue
        then, now = old[name], new[name]
        band = _noise_band(then, now, score.limit or _DEFAULT_LIMIT)
        worse_by = then.value - now.value if score.higher_is_better else now.value - then.value
        if worse_by > band:
            form = score_form(score, 4)
            moved = f"{name} went from {then.value:{form}} to {now.value:{form}}"
            yield "score", f"{moved}; noise could explain a change of only {band:.2g}"


def _noise_band(then: Figure, now: Figure, limit: float) -> float:
    """How far a score may move between nights.

    Scores repeat exactly on one machine. Another machine rounds differently, much as another
    precision does, so the band is the half-width of the score's interval, kept within its limit.
    """
    half_widths = [
        (side.upper - side.lower) / 2
        for side in (then, now)
        if side.lower is not None and side.upper is not None
    ]
    if not half_widths:
        return limit / 4
    return min(max(*half_widths, limit / 10), limit)

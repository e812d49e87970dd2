"""A run's outcome in a sentence or two. It claims no more than was judged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfproof.record.document import Document
from halfproof.record.environment import Machine
from halfproof.record.formatting import counted
from halfproof.record.rows import (
    USER_SUPPLIED,
    OpResult,
    Row,
    SpeedResult,
    device_kind,
    judged,
    open_verdicts,
)
from halfproof.record.verdicts import Cause, Verdict
from halfproof.report.advice import headline

_OF_TIMING = (Cause.SLOW, Cause.NOISY, Cause.UNMEASURED)
_WHY: dict[Cause | None, str] = {
    Cause.NOT_TIMED: "timing is off",
    Cause.UNAVAILABLE: "a backend or an operator cannot run here",
    Cause.OVER_BUDGET: "an operator is over its budget",
}


def status(document: Document) -> tuple[Verdict, str]:
    """The run's verdict, and its headline.

    Only a complete run that judged all it was asked, and has nothing against it, passes.
    """
    rows = document.results
    verdicts = open_verdicts(rows)
    if not document.complete:
        return Verdict.FAIL, "The run is incomplete: it stopped before its last test."
    advice = document.recommendation
    if advice is not None:  # configurations that lost do not fail it
        return advice.verdict, headline(advice)
    if Verdict.FAIL in verdicts or document.objections:
        return Verdict.FAIL, f"The gate fails.{_why_flagged(document)}"
    if Verdict.INCONCLUSIVE in verdicts:
        return Verdict.INCONCLUSIVE, "The gate is not settled."
    if rows and len(judged(rows)) == len(rows) and not document.unjudged:
        return Verdict.PASS, f"The gate passes{_but_for_known(rows)}."

    if judged_nothing(rows):
        return Verdict.SKIPPED, "Nothing was judged."
    sentences = [
        *_in_words("Accuracy", _accuracy_checks(rows), document.machine),
        *_in_words("Speed", _speed_checks(rows), document.machine),
        *document.unjudged,
    ]
    return Verdict.SKIPPED, " ".join(sentences)


def judged_nothing(rows: Sequence[Row]) -> bool:
    """Whether every row was skipped. An operator counts as judged once its values were checked."""
    return not judged([*_accuracy_checks(rows), *rows])


def has_device(machine: Machine, device: str) -> bool:
    index = device.partition(":")[2] or "0"
    return device_kind(device) == "cpu" or index in map(str, range(len(machine["gpus"])))


def why_skipped(rows: Sequence[Row], machine: Machine) -> str:
    emulated: dict[str, set[str]] = {}
    others = []
    for row in rows:
        if row.cause == Cause.UNAVAILABLE and row.mode == USER_SUPPLIED:
            others.append(f"{row.backend} cannot run here")
        elif row.cause != Cause.NO_HARDWARE:
            others.append(_WHY.get(row.cause, "it was skipped"))
        elif has_device(machine, row.device):
            unit = "CPU" if device_kind(row.device) == "cpu" else "GPU"
            emulated.setdefault(unit, set()).add(row.precision.upper())
        else:
            others.append(f"this machine has no {row.device} device")
    lacks = [
        f"this {unit} emulates {' and '.join(sorted(each))}" for unit, each in emulated.items()
    ]
    return "; ".join(dict.fromkeys(lacks + others))


def _accuracy_checks(rows: Sequence[Row]) -> list[Row]:
    """The rows that judge accuracy. An operator that reached its timing has passed that."""
    return [
        replace(row, verdict=Verdict.PASS, waiver=None) if _reached_timing(row) else row
        for row in rows
        if not isinstance(row, SpeedResult)
    ]


def _speed_checks(rows: Sequence[Row]) -> list[Row]:
    """The rows that judge speed. A time that is held to no limit is only reported."""

    def judges_speed(row: SpeedResult | OpResult) -> bool:
        if row.verdict == Verdict.PASS:
            return row.speedup is not None and (row.kind == "speed" or bool(row.speedup.limit))
        return row.kind == "speed" or row.verdict == Verdict.SKIPPED or _reached_timing(row)

    return [
        r for r in rows if isinstance(r, SpeedResult | OpResult) and r.is_timed and judges_speed(r)
    ]


def _reached_timing(row: Row) -> bool:
    stopped_there = row.verdict == Verdict.SKIPPED or row.cause in _OF_TIMING
    return isinstance(row, OpResult) and bool(row.errors) and stopped_there


def _in_words(subject: str, rows: Sequence[Row], machine: Machine) -> Iterator[str]:
    skipped = [row for row in rows if row.verdict == Verdict.SKIPPED]
    why = why_skipped(skipped, machine)
    if judged(rows) and skipped:
        yield f"{subject} passes where it was judged{_but_for_known(rows)}."
        yield f"It was not judged in {len(skipped)} of {len(rows)} checks: {why}."
    elif skipped:
        yield f"{subject} was not judged: {why}."
    elif rows:
        yield f"{subject} passes{_but_for_known(rows)}."


def _why_flagged(document: Document) -> str:
    """A flag can fail a run in which every verdict is a pass, which needs saying."""
    flags = document.comparison.flags if document.comparison else ()
    return f" The comparison with the baseline has {counted(len(flags), 'flag')}." if flags else ""


def _but_for_known(rows: Sequence[Row]) -> str:
    known = sum(bool(row.waiver) for row in rows)
    return f", but for {counted(known, 'known failure')}" if known else ""

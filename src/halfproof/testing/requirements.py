"""--halfproof-require: a run that proved too little must not be green."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pytest

from halfproof.choices import DEVICES, PRECISIONS
from halfproof.judge.verdicts import Cause, Verdict
from halfproof.report.document import Row, device_kind, judged

BASELINE = "baseline"
REQUIRABLE = (*PRECISIONS, *DEVICES, BASELINE)


class Requirements:
    def __init__(self, names: Collection[str]) -> None:
        self._names = [name for name in dict.fromkeys(names) if name != BASELINE]
        self._gaps: list[tuple[Collection[str], str]] = []  # (a test's markers, what happened)

    def observe(
        self, report: pytest.TestReport, marks: Collection[str], rows: Sequence[Row]
    ) -> None:
        gaps = [row["cause"] for row in rows if _leaves_a_gap(row)]
        ended_on_a_row = any(row["verdict"] != Verdict.PASS for row in rows)
        if gaps or (report.skipped and not ended_on_a_row):
            what = f"{report.nodeid} was skipped" + "".join(f" ({gap})" for gap in gaps)
            self._gaps.append((marks, what))

    def miss(self, what: str, marks: Collection[str] = REQUIRABLE) -> None:
        """Tests that were never collected may have had any precision and device."""
        self._gaps.append((marks, what))

    def unmet(self, rows: Sequence[Row]) -> Iterator[str]:
        proven = {name for row in judged(rows) for name in (row["precision"], device_kind(row))}
        for name in self._names:
            if gaps := [what for marks, what in self._gaps if name in marks]:
                yield f"{name} is required, but {gaps[0]}{and_more(gaps)}."
            elif name not in proven:
                yield f"{name} is required, but no test judged it."


def and_more(listed: Sequence[str]) -> str:
    return f", and {len(listed) - 1} more" if len(listed) > 1 else ""


def _leaves_a_gap(row: Row) -> bool:
    """A list of operators may rightly have some that are too large, or for another device."""
    excused = (Cause.OVER_BUDGET, Cause.UNAVAILABLE) if row["kind"] == "op" else ()
    return row["verdict"] == Verdict.SKIPPED and row["cause"] not in excused


def holds_trials(path: Path) -> bool:
    """Whether a test file or folder that was not imported seems to use the `trial` fixture."""
    files = filter(Path.is_file, [path, *path.rglob("*.py")])
    sources = (file.read_bytes() for file in files)
    return any(b"halfproof" in source and re.search(rb"\btrial\b", source) for source in sources)

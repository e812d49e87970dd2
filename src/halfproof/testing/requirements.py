"""--halfproof-require: a run that proved too little must not be green."""

from collections.abc import Collection, Iterator, Sequence

import pytest

from halfproof.choices import DEVICES, PRECISIONS
from halfproof.judge.verdicts import Cause, Verdict
from halfproof.report.document import Row

BASELINE = "baseline"
REQUIRABLE = (*PRECISIONS, *DEVICES, BASELINE)


class Requirements:
    def __init__(self, names: Collection[str]) -> None:
        self._names = [name for name in dict.fromkeys(names) if name != BASELINE]
        self._gaps: list[tuple[Collection[str], str]] = []  # (a test's markers, what happened)

    def observe(
        self, report: pytest.TestReport, marks: Collection[str], rows: Sequence[Row]
    ) -> None:
        gaps = [
            row["cause"] for row in rows if row["cause"] in (Cause.NO_HARDWARE, Cause.NOT_TIMED)
        ]
        if gaps or (report.skipped and not rows):
            what = f"{report.nodeid} was skipped" + "".join(f" ({gap})" for gap in gaps)
            self._gaps.append((marks, what))

    def unmet(self, rows: Sequence[Row]) -> Iterator[str]:
        judged = {
            name
            for row in rows
            if row["verdict"] != Verdict.SKIPPED
            for name in (row["precision"], row["device"].partition(":")[0])
        }
        for name in self._names:
            if gaps := [what for marks, what in self._gaps if name in marks]:
                more = f", and {len(gaps) - 1} more" if len(gaps) > 1 else ""
                yield f"{name} is required, but {gaps[0]}{more}."
            elif name not in judged:
                yield f"{name} is required, but no test judged it."

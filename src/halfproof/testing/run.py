"""Collects a pytest run's rows, and writes and prints its report."""

import json
from pathlib import Path
from time import monotonic
from typing import Any

import pytest

from halfproof.judge.verdicts import Cause, Verdict
from halfproof.report.document import Document, Row, new_document, to_json, write_whole

# Names in a test's user_properties.
ROW_PROPERTY = "halfproof_row"
TRIAL_PROPERTY = "halfproof_trial"  # its precision and device, as "bf16 cpu"

_SECONDS_BETWEEN_SAVES = 5


class Run:
    """Says and writes nothing until a halfproof test starts."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._folder = config.invocation_params.dir / config.getoption("halfproof_report")
        self._machine: dict[str, Any] | None = None
        self._rows: list[Row] = []
        self._problems: list[str] = []
        self._collection_errors: list[str] = []
        self._unjudged: list[tuple[list[str], str]] = []  # (precision and device, what happened)
        self._document: Document | None = None
        self._saved_at = 0.0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(f"{report.nodeid} could not be collected.")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        trial = dict(report.user_properties).get(TRIAL_PROPERTY)
        if trial is None:
            return
        if self._machine is None:
            self._begin()
        rows = [json.loads(str(row)) for key, row in report.user_properties if key == ROW_PROPERTY]
        rows = rows if report.when == "call" else []
        self._rows += rows

        red = (Verdict.FAIL, Verdict.INCONCLUSIVE)
        if report.failed and not any(row["verdict"] in red for row in rows):
            self._problems.append(f"{report.nodeid} failed without a verdict.")
        gaps = [r["cause"] for r in rows if r["cause"] in (Cause.NO_HARDWARE, Cause.NOT_TIMED)]
        if gaps or (report.skipped and not rows):
            what = f"{report.nodeid} was skipped" + "".join(f" ({gap})" for gap in gaps)
            self._unjudged.append((str(trial).split(), what))
        # Writing everything again after each of hundreds of quick operator tests would dominate.
        if any(row["kind"] != "op" or row["verdict"] in red for row in rows) or (
            rows and monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        ):
            self._save(complete=False)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.option.collectonly:
            return
        unmet = self._unmet_requirements()
        if unmet and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._problems += unmet
        if self._machine is not None:
            finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            self._save(complete=finished and not (session.shouldfail or session.shouldstop))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._document is not None:
            from halfproof.report.render import terminal

            terminalreporter.section("halfproof")
            terminalreporter.line(terminal(self._document))
            terminalreporter.line(f"Report: {self._folder / 'report.md'}")
        elif self._problems:
            terminalreporter.section("halfproof", red=True)
            terminalreporter.line("\n".join(self._problems))

    def _begin(self) -> None:
        """Clears away an earlier run's files, and finds out now if the new ones cannot be made."""
        from halfproof.measure.machine import describe_machine

        self._machine = describe_machine()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._save(complete=False)
            # With no timed rows, pytest-benchmark would leave the old file in place.
            if path := self._config.getoption("benchmark_json", None):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text('{"benchmarks": []}\n')
        except OSError as error:
            self._machine = self._document = None
            pytest.exit(f"halfproof cannot write its results: {error}", returncode=2)

    def _save(self, *, complete: bool) -> None:
        from halfproof.report.render import markdown

        problems = self._collection_errors + self._problems
        document = new_document(
            self._machine or {}, self._rows, complete=complete, problems=problems
        )
        write_whole(self._folder / "results.json", to_json(document))
        write_whole(self._folder / "report.md", markdown(document))
        self._document, self._saved_at = document, monotonic()

    def _unmet_requirements(self) -> list[str]:
        judged = {
            name
            for row in self._rows
            if row["verdict"] != Verdict.SKIPPED
            for name in (row["precision"], row["device"].partition(":")[0])
        }
        unmet = []
        for name in self._config.getoption("halfproof_require"):
            gaps = [what for trial, what in self._unjudged if name in trial]
            if gaps:
                more = f", and {len(gaps) - 1} more" if len(gaps) > 1 else ""
                unmet.append(f"{name} is required, but {gaps[0]}{more}.")
            elif name not in judged:
                unmet.append(f"{name} is required, but no test judged it.")
        return unmet

"""Collects a pytest run's rows, and writes and prints its report."""

import os
from typing import Any

import pytest

from halfproof.errors import UsageError
from halfproof.judge.verdicts import Verdict
from halfproof.report.compare import compare
from halfproof.report.document import (
    RED,
    Document,
    Row,
    describe_run,
    judged,
    load,
    new_document,
)
from halfproof.testing.outputs import Outputs
from halfproof.testing.requirements import BASELINE, Requirements, holds_trials
from halfproof.testing.rows import attached, settings_of

_GREEN = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
_IF_KILLED = "If the run was killed, `halfproof report results.json` shows the rows it finished."
_WORKER_CRASH = "???"  # xdist's name for the phase


class Run:
    """Says and writes nothing in a run that has nothing to do with halfproof."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outputs = Outputs(config.option, config.invocation_params.dir)
        self._requirements = Requirements(config.option.halfproof_require)
        self._started: dict[str, str | None] | None = None
        self._machine: dict[str, Any] = {}
        self._baseline: Document | None = None
        self._rows: list[Row] = []
        self._early_rows: list[Row] = []  # of the test that is running
        self._running: list[str] = []
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._final: Document | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._outputs.expected:
            self._begin()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._problems.append(f"{report.nodeid} could not be collected.")
            if self._outputs.has_old_results:  # the file may well have held their tests
                self._begin()
        elif report.skipped and holds_trials(self._config.rootpath / report.fspath):
            skipped = f"all of {report.nodeid} was skipped"
            self._requirements.miss(skipped)
            self._notes.append(f"Some trials were never collected: {skipped}.")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(item.get_closest_marker("halfproof") for item in session.items):
            self._begin()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.when) == _WORKER_CRASH:
            self._problems.append(f"{report.nodeid} crashed its worker.")
            self._running = [test for test in self._running if test != report.nodeid]
            return
        if (found := attached(report)) is None:
            self._problems += [f"{report.nodeid} failed."] * report.failed
            return
        self._begin()
        if not self._machine:
            from halfproof.measure.machine import describe_machine

            self._machine = describe_machine()

        marks, rows = found
        self._rows += rows
        self._early_rows.clear()
        self._requirements.observe(report, marks, rows)
        self._reconcile(report, rows)
        self._running = [test for test in self._running if test != report.nodeid]
        if report.when == "setup" and report.passed:
            self._running.append(report.nodeid)
        if report.when != "teardown" or not report.passed or rows:
            self._outputs.save_rows(self._document(complete=False))

    def save_early(self, row: Row) -> None:
        """The rest of the row's test may yet crash the process."""
        if self._started:
            self._early_rows.append(row)
            self._outputs.save_rows(self._document(complete=False))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._started is None:
            return
        settings = settings_of(self._config)
        ran_to_the_end = exitstatus in (*_GREEN, pytest.ExitCode.TESTS_FAILED)
        complete = ran_to_the_end and not (
            session.shouldfail or session.shouldstop or self._running
        )
        self._problems += self._requirements.unmet(self._rows)
        if complete:
            self._notes += settings.unused(self._rows)
        self._final = final = self._document(complete=complete)
        if self._baseline and complete:
            name = str(self._config.option.halfproof_baseline)
            rows_alone: Document = final | {"problems": []}  # the report lists those already
            final["comparison"] = compare(self._baseline, rows_alone, name, settings.bands)
        flagged = final["comparison"] and final["comparison"]["flags"]
        if exitstatus in _GREEN and (self._problems or flagged or not complete):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._outputs.close(final)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._final is not None:
            from halfproof.report.render import terminal

            terminalreporter.section("halfproof")
            terminalreporter.line(terminal(self._final))
            terminalreporter.line(f"Report: {self._outputs.folder / 'report.html'}")

    def _reconcile(self, report: pytest.TestReport, rows: list[Row]) -> None:
        """pytest's outcome and the report must never disagree."""
        verdicts = {row["verdict"] for row in rows if not row["waiver"]}
        if report.failed and verdicts.isdisjoint(RED):
            self._problems.append(f"{report.nodeid} failed without a verdict.")
        elif Verdict.FAIL in verdicts and not report.failed:
            self._problems.append(
                f"{report.nodeid} hides a failure. To accept it, list it under known-failures."
            )
        elif report.when == "call" and report.passed and not rows:
            self._notes.append(f"{report.nodeid} asserted nothing through its trial.")

    def _begin(self) -> None:
        """Refuses bad settings, a bad baseline and unwritable paths before any work is done."""
        if self._started or self._config.option.collectonly:
            return
        started, refusals = describe_run(), []
        try:
            settings_of(self._config)
            self._read_baseline()
        except UsageError as error:
            refusals.append(str(error))
        try:
            notes = [] if refusals else [_IF_KILLED]
            self._outputs.open(
                new_document({}, [], complete=False, problems=refusals, notes=notes, run=started)
            )
        except OSError as error:
            refusals.append(f"cannot write its results: {error}")
            for plugin in self._config.pluginmanager.get_plugins():
                if type(plugin).__name__ == "LogXML":  # or it would crash on the way out
                    vars(plugin)["logfile"] = os.devnull
        if refusals:
            pytest.exit(f"halfproof: {' '.join(refusals)}", returncode=2)
        self._started = started

    def _read_baseline(self) -> None:
        path, required = self._outputs.baseline, BASELINE in self._config.option.halfproof_require
        if path and path.exists():
            self._baseline = load(path)
            if required and not (self._baseline["complete"] and judged(self._baseline["results"])):
                raise UsageError(f"The required baseline {path} is incomplete, or judged nothing.")
            return
        missing = f"The baseline is missing: there is no {path}, so nothing was compared."
        if required:
            raise UsageError(
                missing if path else "A baseline is required. Give --halfproof-baseline."
            )
        if path:
            self._notes.append(missing)

    def _document(self, *, complete: bool) -> Document:
        unfinished = [f"{test} did not finish." for test in self._running]
        return new_document(
            self._machine,
            self._rows + self._early_rows,
            complete=complete,
            problems=self._problems + unfinished,
            notes=self._notes,
            run=self._started,
        )

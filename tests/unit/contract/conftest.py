"""The promises of release 0.1.0: what its README and docs show, and the files that it wrote.

These tests know only public names, and read nothing from today's docs. One that has to change is a
broken promise, and needs an upgrade step in the changelog. `programs/` holds the user's side.
"""

import json
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Works in a user's folder, which holds the programs and the files that the release wrote."""
    for folder in ("programs", "released"):
        shutil.copytree(HERE / folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CI", raising=False)  # or a run's outcome would depend on the CPU
    yield tmp_path
    # pytester would forget the package's modules too, and some cannot be imported twice.
    for program in tmp_path.glob("*.py"):
        sys.modules.pop(program.stem, None)


@pytest.fixture
def halfproof(monkeypatch, capfd):
    """Calls the installed command's entry point, checks its exit status, and gives its output."""
    (script,) = entry_points(group="console_scripts", name="halfproof")

    def run(arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["halfproof", *arguments.split()])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            sys.exit(script.load()())
        printed = capfd.readouterr()
        assert (ending.value.code or 0) == status, printed.out + printed.err
        if status == 2:
            return printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.fixture
def run_pytest():
    """Runs pytest in the user's folder, checks its exit status, and gives what it recorded."""

    def run(*arguments, status=0, report="halfproof-report"):
        outcomes = []

        class Recorder:
            def pytest_runtest_logreport(self, report):
                if report.when == "call":
                    outcomes.append("xfailed" if hasattr(report, "wasxfail") else report.outcome)

        assert pytest.main(list(arguments), plugins=[Recorder()]) == status
        document = json.loads(Path(report, "results.json").read_text())
        return SimpleNamespace(outcomes=outcomes, document=document, rows=document["results"])

    return run

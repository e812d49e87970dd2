"""What the run needs of pytest's JUnit writer, which has no public interface."""

import os
from collections.abc import Sequence
from typing import Any

import pytest


def add_failure(config: pytest.Config, reasons: Sequence[str]) -> None:
    """The gate can fail though every test passed, and a dashboard reads only the XML."""
    location = "halfproof", None, "gate"
    report = pytest.TestReport(
        "halfproof::gate", location, {}, "failed", "\n".join(reasons), "call"
    )
    for writer in _writers(config):
        writer.pytest_runtest_logreport(report)


def write_nothing(config: pytest.Config) -> None:
    for writer in _writers(config):
        writer.logfile = os.devnull


def _writers(config: pytest.Config) -> list[Any]:
    plugins = config.pluginmanager.get_plugins()
    return [plugin for plugin in plugins if type(plugin).__name__ == "LogXML"]

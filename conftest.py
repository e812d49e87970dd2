"""The suite's limits, and its --nightly flag. Edit the limits here, or replace them for one run:

pytest --halfproof-max-drop=0.005 --halfproof-min-speedup=bf16,onednn=1.5
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from halfproof.hardware.precision import DEFAULT_PRECISIONS

if TYPE_CHECKING:
    import halfproof as hp

MAX_DROP = 0.01
TUNED_SPEEDUP = 1.2
# A limit at the true ratio can never be settled, so "no slower" is 0.9, not 1.
NO_SLOWER = 0.9


@pytest.fixture
def max_drop() -> float:
    return MAX_DROP


@pytest.fixture
def min_speedup(trial: hp.Trial) -> float:
    return TUNED_SPEEDUP if trial.backend == "onednn" and trial.precision != "fp32" else NO_SLOWER


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--nightly", action="store_true", help="add pretrained models and full-size operators"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "nightly: runs only under --nightly")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    # These files download and load their models as they are collected.
    if collection_path.match("test_nightly_*.py") and not config.getoption("nightly"):
        return True
    # No unit test has a precision's mark, and importing them all takes ten seconds.
    if collection_path.match("tests/unit") and config.getoption("markexpr") in DEFAULT_PRECISIONS:
        return True
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("nightly"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("nightly")])
        items[:] = [item for item in items if not item.get_closest_marker("nightly")]

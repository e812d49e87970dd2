"""The suite's limits. Edit them here, or replace them for one run:

pytest --halfproof-max-drop=0.005 --halfproof-min-speedup=bf16,onednn=1.5
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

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

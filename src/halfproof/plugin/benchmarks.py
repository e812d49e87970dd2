"""Puts a speed result into pytest-benchmark, which cannot interleave two runs by itself.

The samples are already taken. They are replayed to it through its `timer` option.
"""

from collections import deque
from time import perf_counter
from typing import Any

import pytest

from halfproof.record.rows import OpResult, SpeedResult
from halfproof.text import printable

_readings: deque[float] = deque()


def replay_timer() -> float:
    """An ordinary clock, except while a replay is under way."""
    return _readings.popleft() if _readings else perf_counter()


def install_replay_timer(item: pytest.Item) -> None:
    own = item.get_closest_marker("benchmark")
    options = {**(own.kwargs if own else {}), "timer": replay_timer}
    item.add_marker(pytest.mark.benchmark(**options), append=False)


def publish(benchmark: Any, row: SpeedResult | OpResult) -> None:
    samples, stored = row.samples, row.to_dict()
    # Either may head a table in the terminal.
    benchmark.group = benchmark.group or printable(_group(row))
    benchmark.params = {"case": printable(row.case)} | {
        key: stored[key] for key in ("precision", "mode", "backend", "device", "threads")
    }
    benchmark.extra_info.update({key: value for key, value in stored.items() if key != "samples"})
    _readings.extend(reading for seconds in samples for reading in (0.0, seconds))
    try:
        benchmark.pedantic(lambda: None, rounds=max(len(samples), 1))
    finally:
        _readings.clear()


def _group(row: SpeedResult | OpResult) -> str:
    """pytest-benchmark ranks a group by time alone, and emulation is timed on fewer examples."""
    if isinstance(row, OpResult):
        return row.op
    return f"{row.case}, {row.examples} examples a pass"

"""Puts a speed result into pytest-benchmark, which cannot interleave two runs by itself.

The samples are already taken. They are replayed to it through its `timer` option.
"""

from argparse import Namespace
from collections import deque
from time import perf_counter
from typing import Any

import pytest

from halfproof.record.rows import OpResult, SpeedResult
from halfproof.text import printable

Groups = list[tuple[str | None, list[dict[str, Any]]]]

_TABLE_OPTIONS = ("columns", "compare", "compare_fail", "histogram", "verbose")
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


def for_its_table(groups: Groups, options: Namespace) -> Groups:
    """halfproof's own tables have its rows, so they are left out unless that table is wanted."""
    if options.verbose > 0 or any(getattr(options, f"benchmark_{name}") for name in _TABLE_OPTIONS):
        return groups
    kept = ((name, [each for each in group if not _is_a_row(each)]) for name, group in groups)
    return [(name, group) for name, group in kept if group]


def _is_a_row(benchmark: dict[str, Any]) -> bool:
    return benchmark.get("extra_info", {}).keys() >= {"kind", "case", "verdict"}


def _group(row: SpeedResult | OpResult) -> str:
    """pytest-benchmark ranks a group by time alone, and emulation is timed on fewer examples."""
    if isinstance(row, OpResult):
        return row.op
    return f"{row.case}, {row.examples} examples a pass"

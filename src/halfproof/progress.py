"""Long work: its progress on standard error, and what is left of it after Ctrl-C."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar
from weakref import WeakSet

from tqdm import tqdm

Step = TypeVar("Step")

_BARS: "WeakSet[tqdm[Any]]" = WeakSet()  # one that is hidden or closed has `disable` set


def progress_bar(
    label: str, shown: bool, items: Iterable[Any] | None = None, total: int | None = None
) -> "tqdm[Any]":
    is_terminal = sys.stderr.isatty()
    bar = tqdm(
        items,
        label,
        total,
        leave=False,
        mininterval=0.1 if is_terminal else 15,  # a log keeps every update
        position=None if is_terminal else 0,  # and has no cursor to move between two bars
        disable=not shown,
    )
    _BARS.add(bar)
    return bar


def inner_progress_bar(label: str, items: Iterable[Any], total: int | None) -> "tqdm[Any]":
    """The bar of a long step within other work. It is shown if that work's progress is."""
    return progress_bar(label, any(not bar.disable for bar in _BARS), items, total)


def progress_line(label: str, shown: bool) -> "tqdm[Any]":
    """A status line for steps that cannot be counted. `set_description_str` names the next."""
    is_shown = shown and sys.stderr.isatty()  # a log would keep every update
    line = tqdm(desc=label, bar_format="{elapsed}  {desc}", leave=False, disable=not is_shown)
    _BARS.add(line)
    return line


def until_interrupted(steps: Iterable[Step]) -> tuple[list[Step], bool]:
    """The steps that finished before any Ctrl-C, and whether that is all of them."""
    finished = []
    try:
        for step in steps:
            finished.append(step)
    except KeyboardInterrupt:
        return finished, False
    return finished, True

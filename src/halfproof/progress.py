"""Progress on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(
    label: str, shown: bool, items: Iterable[Any] | None = None, total: int | None = None
) -> "tqdm[Any]":
    seconds_between_updates = 0.1 if sys.stderr.isatty() else 15  # a log keeps every update
    return tqdm(
        items, label, total, leave=False, mininterval=seconds_between_updates, disable=not shown
    )

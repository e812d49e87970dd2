"""The table of each model's figures in the baseline and in this run."""

import math
from collections.abc import Callable
from typing import NamedTuple

from halfproof.record.document import BeforeAndAfter, Change, Comparison
from halfproof.record.formatting import counted, rate, score_form, size
from halfproof.record.rows import Score
from halfproof.report.tables import Table, without_empty_columns

FLAGGED = " (flagged)"  # ends a cell
NAMES = ("Model", "Configuration")
LEGEND = "A figure that stands alone did not change. Work is multiply-adds for each example."
_UNKNOWN = "n/a"


class _Column(NamedTuple):
    figure: str
    header: str
    show: Callable[[float], str]


def _work(count: float) -> str:
    return size(round(count)).removesuffix("B").rstrip()


_COLUMNS = (
    _Column("throughput", "FPS", rate),
    _Column("speedup", "Speed-up", "{:.2f}x".format),
    _Column("weights", "Weights", lambda count: size(round(count))),
    _Column("peak", "Peak memory", lambda count: size(round(count))),
    _Column("work", "Work", _work),
)


def table(comparison: Comparison) -> Table:
    """Flagged lines come first, since a long table is cut short."""
    lines = [
        [
            line.case,
            _configuration(line),
            _marked(_score(line.figures.get("score")), "score", line),
            _marked(_outputs(line), "outputs", line),
            *(_marked(_cell(line, column), column.figure, line) for column in _COLUMNS),
            _marked(_share(line), "share", line),
        ]
        for line in sorted(comparison.figures, key=lambda line: not line.flagged)
    ]
    headers = [*NAMES, "Score", "Outputs", *(each.header for each in _COLUMNS), "In low precision"]
    return without_empty_columns(Table("Before and after", headers, lines))


def _configuration(line: BeforeAndAfter) -> str:
    device = "" if line.device == "cpu" else f" on {line.device}"
    threads = f", {counted(line.threads, 'thread')}" if line.threads else ""
    return f"{line.configuration}{device}{threads}"


def _marked(cell: str, figure: str, line: BeforeAndAfter) -> str:
    return cell + FLAGGED if cell and figure in line.flagged else cell


def _from_to(change: Change, show: Callable[[float], str]) -> str:
    before = _UNKNOWN if change.before is None else show(change.before)
    after = show(change.after)
    return after if before == after else f"{before} to {after}"


def _score(change: Change | None) -> str:
    if change is None:
        return ""
    before = math.nan if change.before is None else change.before
    form = score_form(Score(before, change.after, None), 4)
    return f"{change.label} {_from_to(change, lambda score: format(score, form))}"


def _cell(line: BeforeAndAfter, column: _Column) -> str:
    change = line.figures.get(column.figure)
    if change is None:
        return ""
    unit = "" if change.label in ("", "examples") else f" {change.label}/s"
    return _from_to(change, column.show) + unit


def _outputs(line: BeforeAndAfter) -> str:
    if line.compared is None:
        return ""
    return f"{line.moved} of {line.compared} moved" if line.compared else "not compared"


def _share(line: BeforeAndAfter) -> str:
    """Only a share that changed is shown, since the table is wide enough without it."""
    cells = []
    for name, how in ("share", ""), ("stored_share", " stored"):
        change = line.figures.get(name)
        if change and change.before is not None and f"{change.before:.0%}" != f"{change.after:.0%}":
            cells.append(_from_to(change, "{:.0%}".format) + how)
    return ", ".join(cells)

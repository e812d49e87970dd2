"""report.html: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from halfproof.baselines import compare
from halfproof.baselines.runs import Runs
from halfproof.record import formatting
from halfproof.record.document import Document
from halfproof.record.rows import ModelRow, TrainingResult
from halfproof.record.verdicts import RED
from halfproof.report import advice, answers, changes, operators, sources, summary, tables
from halfproof.report.configurations import configurations, side_by_side
from halfproof.report.headline import status
from halfproof.report.rows import code_caption, overflow_warning
from halfproof.text import printable_lines

if TYPE_CHECKING:
    from halfproof.report.drawing import Plot


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("halfproof.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html")


def page(runs: Runs) -> str:
    html = _template().render(
        runs=runs.columns,
        trends={machine: _trends(history) for machine, history in runs.histories.items()},
        intervals=_intervals,
        training=_training,
        trade_off=_trade_off,
        advice=advice,
        answers=answers,
        changes=changes,
        sources=sources,
        code_caption=code_caption,
        overflow_warning=overflow_warning,
        compare=compare,
        operators=operators,
        configurations_of=configurations,
        side_by_side=side_by_side,
        status=status,
        summary=summary,
        tables=tables,
        formatting=formatting,
        RED=RED,
    )
    return printable_lines(html)


# Matplotlib is slow to import, and the page that a run starts with has no plot.
def _intervals(rows: Sequence[ModelRow]) -> list["Plot"]:
    if not rows:
        return []
    from halfproof.report.plots import intervals

    return list(intervals(rows))


def _training(row: TrainingResult) -> list["Plot"]:
    from halfproof.report.plots import training

    return list(training(row))


def _trade_off(document: Document) -> "Plot | None":
    from halfproof.report.trade_off import trade_off

    return trade_off(document)


def _trends(history: Sequence[Document]) -> list["Plot"]:
    from halfproof.report.plots import trends

    return list(trends(history))

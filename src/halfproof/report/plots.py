"""The report's plots, as SVG to put inside the page."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfproof.record.document import Document, Row
from halfproof.record.verdicts import Verdict
from halfproof.record.words import (
    counted,
    grouped,
    main_score,
    metric_name,
    name_of,
    path_of,
    red_first,
)
from halfproof.report.operators import KIND_NAMES
from halfproof.text import printable

_MOST_INTERVALS, _MOST_RUNS, _LONGEST_LABEL = 48, 90, 72
_WIDTH = 5.2  # inches: two fit side by side, and one stays legible on a phone
_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700", "skipped": "#6e7781"}
_STYLE = {
    "svg.fonttype": "none",  # the browser's fonts have every script
    "svg.hashsalt": "halfproof",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str


@dataclass(frozen=True)
class _Mark:
    label: str
    verdict: str
    value: float
    bounds: Sequence[float | None]
    limit: float | None


def intervals(rows: Sequence[Row]) -> Iterator[Plot]:
    ordered = red_first(row for row in rows if row["verdict"] != Verdict.SKIPPED)
    if drops := [mark for row in ordered if row["kind"] == "accuracy" for mark in _drop(row)]:
        with _axes(_height(drops)) as axes:
            axes.set_xscale("symlog", linthresh=1.5, linscale=2)
            _draw_marks(axes, drops, neutral=0)
            axes.xaxis.set_major_locator(ticker.FixedLocator([-100, -10, -1, 0, 1, 10, 100, 1000]))
            axes.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
            axes.set_xlabel("Share of the allowed drop (the bar is the limit)")
            yield Plot(_with_count("How much worse, against the limit", drops), _svg(axes))
    if speeds := [_speedup(row) for row in ordered if row["kind"] == "speed" and row["speedup"]]:
        with _axes(_height(speeds)) as axes:
            _draw_marks(axes, speeds, neutral=1)
            axes.xaxis.set_major_formatter("{x:g}x")
            axes.set_xlabel("Speed-up over FP32 (the bar is the limit)")
            yield Plot(_with_count("How much faster, against the limit", speeds), _svg(axes))


def trends(history: Sequence[Document]) -> Iterator[Plot]:
    """One plot for each model's score and speed-up, and for each kind of operator."""
    history = history[-_MOST_RUNS:]
    plots = defaultdict[str, dict[str, dict[int, float]]](dict)
    for position, document in enumerate(history):
        for title, line, value in _points(document["results"]):
            # A line passes over the runs that lack it, which may be another job's.
            plots[title].setdefault(line, {})[position] = math.nan if value is None else value
    dates = [(run["run"]["date"] or "")[:10] or str(n) for n, run in enumerate(history, 1)]
    for title, lines in sorted(plots.items()):
        with _axes(2.2 + 0.16 * len(lines)) as axes:
            drawn = [
                axes.plot(list(points), list(points.values()), marker="o", markersize=3)[0]
                for points in lines.values()
            ]
            ticks = range(len(history) - 1, -1, -math.ceil(len(history) / 4))
            axes.set_xticks(ticks, [_label(dates[tick]) for tick in ticks])
            axes.ticklabel_format(axis="y", useOffset=False, style="plain")
            axes.grid(axis="y", color="#eaeef2")
            labels = list(map(_label, lines))
            axes.figure.legend(drawn, labels, loc="outside lower left", frameon=False)
            yield Plot(title, _svg(axes))


def _points(rows: Sequence[Row]) -> Iterator[tuple[str, str, float | None]]:
    """(plot, line, value)"""
    rows = [row for row in rows if row["verdict"] != Verdict.SKIPPED]
    for row in rows:
        title = f"{row['case']} at {row['precision'].upper()} on {row['device']}"
        if row["kind"] == "accuracy" and row["metrics"]:
            name, score = main_score(row)
            yield f"{title}: {metric_name(name)}", path_of(row), score["value"]
        elif row["kind"] == "speed" and row["speedup"]:
            threads = f", {counted(row['threads'], 'thread')}" if row["threads"] else ""
            yield f"{title}: speed-up", path_of(row) + threads, row["speedup"]["value"]
    rated = (row for row in rows if row["kind"] == "op" and row["efficiency"])
    for group in grouped(rated, "op", "precision", "device"):
        first = group[0]
        line = f"{KIND_NAMES[first['op']]} at {first['precision'].upper()} on {first['device']}"
        yield "Operators: median share of the peak", line, median(r["efficiency"] for r in group)


def _drop(row: Row) -> Iterator[_Mark]:
    """The gated score that comes nearest its limit, as a share of that limit."""
    marks = []
    for name, score in row["metrics"].items():
        if score["limit"] and score["fp32"] is not None and score["value"] is not None:
            scale = (1 if score["higher_is_better"] else -1) / score["limit"]
            bounds = [score[end] and score[end] * scale for end in ("lower", "upper")]
            label = f"{name_of(row)}: {metric_name(name)}"
            drop = score["fp32"] - score["value"]
            marks.append(_Mark(label, row["verdict"], drop * scale, bounds, 1))
    if marks:
        yield max(marks, key=lambda mark: max(mark.value, *(end or 0 for end in mark.bounds)))


def _speedup(row: Row) -> _Mark:
    speedup = row["speedup"]
    bounds = speedup["lower"], speedup["upper"]
    return _Mark(name_of(row), row["verdict"], speedup["value"], bounds, speedup["limit"])


def _draw_marks(axes: Axes, marks: Sequence[_Mark], neutral: float) -> None:
    marks = marks[:_MOST_INTERVALS]
    axes.axvline(neutral, color="#d0d7de", linewidth=1, zorder=0)
    for line, mark in enumerate(marks):
        colour = _COLOURS[mark.verdict]
        if len(bounds := [end for end in mark.bounds if end is not None]) == 2:
            axes.plot(bounds, [line, line], color=colour, linewidth=2)
        axes.plot(mark.value, line, "o" if mark.verdict == Verdict.PASS else "X", color=colour)
        if mark.limit:
            axes.plot(mark.limit, line, "|", color="black", markersize=10, markeredgewidth=2)
        label = axes.text(
            0, line - 0.3, _label(mark.label), transform=axes.get_yaxis_transform(), fontsize=8.5
        )
        label.set_in_layout(False)
    axes.set_ylim(len(marks) - 0.6, -0.8)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _height(marks: Sequence[_Mark]) -> float:
    return 0.7 + 0.4 * min(len(marks), _MOST_INTERVALS)


def _with_count(title: str, marks: Sequence[_Mark]) -> str:
    return title + f" (the first {_MOST_INTERVALS} of {len(marks)})" * (
        len(marks) > _MOST_INTERVALS
    )


def _label(text: str) -> str:
    text = printable(text)
    half = _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 3]}...{text[-half:]}"


@contextmanager
def _axes(height: float) -> Iterator[Axes]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(_WIDTH, height), layout="constrained").subplots()


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    axes.figure.savefig(text, format="svg", metadata=unsigned, transparent=True)
    return "<svg" + text.getvalue().partition("<svg")[2]

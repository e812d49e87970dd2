"""A row as flat, named figures, for CSV and JUnit XML."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping

from halfproof.record.rows import (
    AccuracyResult,
    Key,
    OpResult,
    Row,
    Score,
    SpeedResult,
    Speedup,
    StepTime,
    Throughput,
    TrainingResult,
)
from halfproof.text import spreadsheet_cell

Figures = dict[str, str | float]

# Every sheet has these columns. A kind of row that lacks one leaves it empty.
_ALWAYS = (
    *Key._fields,
    *("verdict", "cause", "waiver", "examples", "changed", "low_precision_share", "stored_share"),
)


def figures(row: Row) -> Figures:
    """Names are paths into the row, such as `f1.drop` and `speedup.lower`."""
    flat = {name: getattr(row, name, None) for name in _ALWAYS}
    flat["plan"] = " ".join(row.plan["keep_fp32"]) if row.plan else None
    if row.audit and row.audit["skipped_layers"]:
        flat["audit.skipped_layers"] = " ".join(row.audit["skipped_layers"])
    flat.update(_figures_of_kind(row))
    flat["code"] = row.code
    return {
        name: str(value) if isinstance(value, str) else value
        for name, value in flat.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }


def _figures_of_kind(row: Row) -> Iterator[tuple[str, str | float | None]]:
    groups: Mapping[str, Score | Speedup | StepTime | Throughput | None]
    match row:
        case AccuracyResult():
            groups = row.metrics
        case SpeedResult():
            speedups = {"speedup": row.speedup, "stock_speedup": row.stock_speedup}
            groups = {"throughput": row.throughput, **speedups}
        case TrainingResult():
            yield "steps", row.steps
            yield "skipped_steps", row.skipped_steps
            groups = {**row.metrics, "step_time": row.step_time}
        case OpResult():
            for name in ("op", "kernel", "gflops", "efficiency"):
                yield name, getattr(row, name)
            for direction, worst in row.errors.items():
                yield f"{direction}.ulps", worst.ulps
                yield f"{direction}.ratio", worst.ratio
            groups = {"speedup": row.speedup, "nhwc_speedup": row.nhwc_speedup, **row.speedups}
    for group, parts in groups.items():
        if parts is None:
            continue
        for name, value in vars(parts).items():
            if name != "higher_is_better":
                yield f"{group}.{name}", value


def to_csv(runs: Mapping[str, Iterable[Row]]) -> str:
    """One line for each row. With several runs, the first column names each row's."""
    lines: list[dict[str, object]] = [
        {**figures(row), "run": name, "reason": row.reason, "reproduce": row.reproduce}
        for name, rows in runs.items()
        for row in rows
    ]
    first = ["run"] if len(runs) > 1 else []
    last = ["reason", "reproduce", "code"]
    others = (name for line in lines for name in line if name not in ("run", *last))
    columns = [*first, *dict.fromkeys([*_ALWAYS, *others]), *last]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(spreadsheet_cell, columns))
    for line in lines:
        cells = map(line.get, columns)
        writer.writerow(spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()

"""A row as flat, named figures, for CSV and JUnit XML."""

import csv
import io
import re
from collections.abc import Iterable, Mapping

from halfproof.record.document import KEY, Row
from halfproof.text import printable_lines

Figures = dict[str, str | float]

_PLAIN = ("verdict", "cause", "waiver", "examples", "changed", "low_precision_share")
_OPERATORS = ("op", "kernel", "gflops", "efficiency")
_SCORE = ("fp32", "value", "drop", "lower", "upper", "limit")


def figures(row: Row) -> Figures:
    """Names are paths into the row, such as `f1.drop` and `speedup.lower`."""
    flat = {name: row.get(name) for name in (*KEY, *_PLAIN, *_OPERATORS)}
    flat["plan"] = row["plan"] and " ".join(row["plan"]["keep_fp32"])
    for metric, score in row.get("metrics", {}).items():
        flat |= {f"{metric}.{name}": score[name] for name in _SCORE}
    for group in ("throughput", "speedup", "nhwc_speedup"):
        flat |= {f"{group}.{name}": value for name, value in (row.get(group) or {}).items()}
    for direction, worst in row.get("errors", {}).items():
        flat[f"{direction}.ulps"] = worst["ulps"]
    return {name: value for name, value in flat.items() if value is not None}


def to_csv(runs: Mapping[str, Iterable[Row]]) -> str:
    """One line for each row. With several runs, the first column names each row's."""
    lines = [
        ({"run": name} if len(runs) > 1 else {})
        | figures(row)
        | {"reason": row["reason"], "reproduce": row["reproduce"]}
        for name, rows in runs.items()
        for row in rows
    ]
    last = ["reason", "reproduce"]
    names = dict.fromkeys(["run"] * (len(runs) > 1) + [*KEY, *_PLAIN])
    names |= dict.fromkeys(name for line in lines for name in line if name not in last)
    columns = [*names, *last]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(line.get(name)) for name in columns] for line in lines)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" * bool(re.match(r"\s*[-=+@]", cell)) + printable_lines(cell)

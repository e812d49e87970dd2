"""What the report says about models' rows, apart from how it is laid out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from halfproof.record.document import RED, Row
from halfproof.record.words import (
    ERROR,
    counted,
    error_in,
    explained,
    formatted,
    grouped,
    interval,
    metric_name,
    name_of,
    path_of,
    red_first,
    verdict_of,
)

_MOST_CLASSES, _MOST_MODULES = 200, 30


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        """Which columns to align on the right."""
        return [
            column > 0 and all(re.fullmatch(r"[-\d.,%]*", row[column]) for row in self.rows)
            for column in range(len(self.headers))
        ]


def details(rows: Sequence[Row]) -> Iterator[Table]:
    for group in grouped(rows, "case", "precision", "device"):
        first = group[0]
        title = f"{first['case']} at {first['precision'].upper()} on {first['device']}"
        timed = [row for row in group if row["kind"] == "speed" and row["throughput"]]
        scored = [row for row in group if row["kind"] == "accuracy" and row["metrics"]]
        if timed:
            yield _speed(title, timed)
        if scored:
            yield _accuracy(title, scored)
        if any(entry["shown"] for row in scored for entry in row["classes"].values()):
            shown = [
                (row, name)
                for row in scored
                for name in row["classes"]
                if row["classes"][name]["shown"]
            ]
            yield _classes(f"{title}: by type", shown)


def remarks(rows: Sequence[Row]) -> list[str]:
    """Why each row that failed or stayed open did so, and every warning."""
    lines = []
    for row in red_first(rows):
        if row["verdict"] in RED:
            lines.append(explained(row))
        if row.get("diagnosis"):
            lines.append(f"{name_of(row)}: {row['diagnosis']['summary']}")
        lines += [f"{name_of(row)}: {warning}" for warning in row["warnings"]]
    return lines


def evidence(row: Row) -> Iterator[Table]:
    """All that stands behind one row's verdict."""
    if row["kind"] == "accuracy":
        if row["diagnosis"]:
            yield from _diagnosis(row["diagnosis"])
        if examples := row["changed_examples"]:
            lines = [[str(e["index"]), e["text"] or "", e["change"]] for e in examples]
            title = f"The worst of the {row['changed']:,} examples that changed"
            yield without_empty_columns(Table(title, ["Example", "Text", "Change"], lines))
    if audit := row["audit"]:
        work = audit["multiply_adds"] | {
            f"at most, in {k}": n for k, n in audit["uncounted"].items()
        }
        total = sum(work.values()) or 1
        lines = [[name, f"{n:,}", f"{n / total:.1%}"] for name, n in work.items()]
        yield Table("Audit: the precision that really ran", ["", "Multiply-adds", "Share"], lines)
    if row["kind"] == "accuracy" and (classes := row["classes"]):
        names = sorted(classes, key=lambda name: -(classes[name]["metrics"]["f1"]["drop"] or 0))
        title = "Scores by class, the largest drop first"
        title += f" ({_MOST_CLASSES} of {len(names):,})" * (len(names) > _MOST_CLASSES)
        yield _classes(title, [(row, name) for name in names[:_MOST_CLASSES]])


def _diagnosis(diagnosis: dict[str, Any]) -> Iterator[Table]:
    if culprits := diagnosis["culprits"]:
        lines = [[each["module"], each["kind"], each["evidence"]] for each in culprits]
        yield Table("Diagnosis: keep these in FP32", ["Module", "Fault", "Evidence"], lines)
    # An error that is not finite is null.
    ranked = sorted(
        diagnosis["modules"], key=lambda m: (m["error"] is not None, -(m["error"] or 0))
    )
    if lines := [
        [
            each["name"],
            *(formatted(each[key], ".3g") or "inf" for key in ("error", "peak", "headroom")),
        ]
        for each in ranked[:_MOST_MODULES]
    ]:
        headers = ["Module", "Own error", "Peak", "FP16 headroom (x)"]
        yield Table("The modules with the largest error", headers, lines)


def _speed(title: str, rows: Sequence[Row]) -> Table:
    low = rows[0]["precision"].upper()
    is_low = low != "FP32"
    columns = ("native_fp32", "fp32", "value") if is_low else ("native_fp32", "fp32")
    lines = []
    for row in rows:
        speedup = row["speedup"] or {}
        lines.append(
            [
                f"FPS ({counted(row['threads'], 'thread')})" if row["threads"] else "FPS",
                path_of(row),
                *(formatted(row["throughput"][column], ".2f") for column in columns),
                formatted(speedup.get("value"), ".2f"),
                interval(speedup, ".2f"),
                formatted(speedup.get("limit"), "g"),
                verdict_of(row),
            ]
        )
    rates = ["Native FP32", "FP32", *([low, f"{low}/FP32"] if is_low else ["FP32/Native"])]
    return Table(f"{title}: speed", ["", "Path", *rates, "Interval", "Limit", "Verdict"], lines)


def _accuracy(title: str, rows: Sequence[Row]) -> Table:
    lines = [
        [
            metric_name(name),
            path_of(row),
            *(
                ["", error_in(score, ".5f"), ""]
                if name == ERROR
                else [formatted(score[key], ".5f") for key in ("fp32", "value", "drop")]
            ),
            interval(score, ".5f"),
            formatted(score["limit"], ".3g"),
            verdict_of(row) if position == 0 else "",
        ]
        for row in rows
        for position, (name, score) in enumerate(row["metrics"].items())
    ]
    headers = ["", "Path", "FP32", _candidate(rows[0]), "diff", "Interval", "Limit", "Verdict"]
    table = Table(f"{title}: accuracy on {rows[0]['examples']:,} examples", headers, lines)
    return without_empty_columns(table) if ERROR in rows[0]["metrics"] else table


def _classes(title: str, classes: Sequence[tuple[Row, str]]) -> Table:
    def line(row: Row, name: str) -> list[str]:
        entry = row["classes"][name]
        scores = [entry["metrics"][metric] for metric in ("precision", "recall", "f1")]
        triples = (
            " / ".join(formatted(s[side], ".4f") for s in scores) for side in ("fp32", "value")
        )
        return [
            name,
            path_of(row),
            f"{entry['gold']:,}",
            *triples,
            formatted(scores[2]["drop"], ".4f"),
        ]

    sides = [f"{side} P / R / F1" for side in ("FP32", _candidate(classes[0][0]))]
    return Table(title, ["", "Path", "Gold", *sides, "F1 diff"], [line(*each) for each in classes])


def without_empty_columns(table: Table) -> Table:
    kept = [i for i in range(len(table.headers)) if any(line[i] for line in table.rows)]
    lines = [[line[i] for i in kept] for line in table.rows]
    return Table(table.title, [table.headers[i] for i in kept], lines)


def _candidate(row: Row) -> str:
    return "This path" if row["precision"] == "fp32" else row["precision"].upper()

"""What the report says about models' rows, apart from how it is laid out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from halfproof.choices import MODES
from halfproof.judge.verdicts import Verdict
from halfproof.report.document import RED, Row, key_of

ERROR = "relative_error"
_METRIC_NAMES = {"f1": "F1 score", ERROR: "Relative error"}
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


def grouped(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key_of(row, keys)].append(row)
    return list(groups.values())


def _candidate(row: Row) -> str:
    return "This path" if row["precision"] == "fp32" else row["precision"].upper()


def path_of(row: Row) -> str:
    has_mode = row["precision"] != "fp32" and row["mode"] in MODES
    kept = f" + {len(row['plan']['keep_fp32'])} in FP32" if row["plan"] else ""
    fallback = " (fallback)" if row["fallbacks"] else ""
    return f"{row['backend']}{' ' + row['mode'] if has_mode else ''}{kept}{fallback}"


def verdict_of(row: Row) -> str:
    if row["kind"] == "speed" and row["verdict"] == Verdict.PASS and not row["speedup"]:
        return "baseline"
    why = ", ".join(filter(None, [row["cause"], row["waiver"] and "known"]))
    return f"{row['verdict']} ({why})" if why else row["verdict"]


def name_of(row: Row) -> str:
    """Tells the row from every other in its run."""
    how = [row["device"]] if row["kind"] == "op" else [path_of(row), row["device"]]
    if row["threads"] and row["kind"] != "op":
        how.append(counted(row["threads"], "thread"))
    return f"{row['case']} at {row['precision']} ({', '.join(how)})"


def explained(row: Row) -> str:
    known = f" Known: {row['waiver']}" if row["waiver"] else ""
    return f"{name_of(row)}: {verdict_of(row)}: {row['reason']}{known}"


def red_first(rows: Iterable[Row]) -> list[Row]:
    def rank(row: Row) -> tuple[bool, bool, bool]:
        return row["verdict"] not in RED, bool(row["waiver"]), row["verdict"] != Verdict.FAIL

    return sorted(rows, key=rank)


def metric_name(name: str) -> str:
    return _METRIC_NAMES.get(name, name.capitalize())


def main_score(row: Row) -> tuple[str, dict[str, Any]]:
    """The one score to show where there is room for one."""
    name = next(name for name in ("accuracy", "f1", *row["metrics"]) if name in row["metrics"])
    return name, row["metrics"][name]


def error_in(score: dict[str, Any], form: str) -> str:
    return formatted(score["value"], form) or "inf"  # which JSON stores as null


def capped(lines: Sequence[str], most: int) -> list[str]:
    return [*lines[:most], *[f"And {len(lines) - most} more."] * (len(lines) > most)]


def interval(bounded: dict[str, Any], form: str) -> str:
    lower, upper = bounded.get("lower"), bounded.get("upper")
    return "" if lower is None or upper is None else f"{lower:z{form}} to {upper:z{form}}"


def formatted(value: float | None, form: str) -> str:
    return "" if value is None else f"{value:z{form}}"  # z prints -0.00 as 0.00


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

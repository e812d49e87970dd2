"""What the report says, apart from how it is laid out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from halfproof.choices import MODES
from halfproof.judge.verdicts import Verdict
from halfproof.report.document import Document, Row

_METRIC_NAMES = {"f1": "F1 score", "relative_error": "Relative error"}


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def header(document: Document) -> list[str]:
    machine = document["machine"]
    emulated = [name.upper() for name in ("bf16", "fp16") if name not in machine["native"]]
    instructions = ", ".join(machine["instructions"]) or "none"
    if machine["onednn_max_isa"]:
        instructions += f"; oneDNN is held to {machine['onednn_max_isa']}"
    if emulated:
        instructions += f"; the CPU emulates {' and '.join(emulated)}"
    fallbacks = (
        f"{row['precision']}: {note}" for row in document["results"] for note in row["fallbacks"]
    )
    return [
        f"CPU: {machine['cpu']}, {_count(machine['cores'], 'core')}",
        f"Low-precision instructions: {instructions}",
        *(f"GPU: {gpu}, with TF32 off" for gpu in machine["gpus"]),
        ", ".join(f"{name} {number}" for name, number in machine["versions"].items() if number),
        *(f"Fallback at {fallback}" for fallback in dict.fromkeys(fallbacks)),
    ]


def outcome(document: Document) -> list[str]:
    """The run in one line, then whatever else stops it from counting as a pass."""
    counts = Counter(row["verdict"] for row in document["results"])
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    lines = [f"Verdicts: {tally or 'none'}."]
    if not document["complete"]:
        lines.append("The run is incomplete: it stopped before its last test.")
    return lines + document["problems"]


def overview(rows: Sequence[Row]) -> Table:
    """One line for each way to ship each model, with failures first."""
    groups = grouped(rows, "case", "precision", "backend", "mode", "device", "plan")
    rank = list(Verdict).index
    groups.sort(key=lambda group: min(2, *(rank(Verdict(row["verdict"])) for row in group)))
    lines = []
    for group in groups:
        first = group[0]
        share = next((r["low_precision_share"] for r in group if r["audit"]), None)
        accuracy = [verdict_of(row) for row in group if row["kind"] == "accuracy"]
        speed = [
            f"{row['speedup']['value']:.2f}x {verdict_of(row)}"
            if row["speedup"]
            else verdict_of(row)
            for row in group
            if row["kind"] == "speed"
        ]
        lines.append(
            [
                first["case"],
                first["precision"].upper(),
                f"{_path(first)}, {first['device']}",
                "" if share is None or first["precision"] == "fp32" else f"{share:.0%}",
                "; ".join(accuracy),
                "; ".join(speed),
            ]
        )
    return Table("Summary", ["Model", "Precision", "Path", "Low work", "Accuracy", "Speed"], lines)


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
            yield _classes(title, scored)


def remarks(rows: Sequence[Row]) -> list[str]:
    """Why each row that failed or stayed open did so, and every warning."""
    lines = []
    for row in rows:
        name = f"{row['case']} at {row['precision']} ({_path(row)}, {row['device']}), {row['kind']}"
        if row["verdict"] in (Verdict.FAIL, Verdict.INCONCLUSIVE):
            lines.append(f"{name}: {verdict_of(row)}: {row['reason']}")
        lines += [f"{name}: {warning}" for warning in row["warnings"]]
    return lines


def _speed(title: str, rows: Sequence[Row]) -> Table:
    low = rows[0]["precision"].upper()
    is_low = low != "FP32"
    columns = ("native_fp32", "fp32", "value") if is_low else ("native_fp32", "fp32")
    lines = []
    for row in rows:
        speedup = row["speedup"] or {}
        lines.append(
            [
                f"FPS ({_count(row['threads'], 'thread')})",
                _path(row),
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
            _METRIC_NAMES.get(name, name.capitalize()),
            _path(row),
            *(formatted(score[key], ".5f") for key in ("fp32", "value", "drop")),
            interval(score, ".5f"),
            formatted(score["limit"], ".3g"),
            verdict_of(row) if position == 0 else "",
        ]
        for row in rows
        for position, (name, score) in enumerate(row["metrics"].items())
    ]
    headers = ["", "Path", "FP32", _candidate(rows), "diff", "Interval", "Limit", "Verdict"]
    return Table(f"{title}: accuracy on {rows[0]['examples']:,} examples", headers, lines)


def _classes(title: str, rows: Sequence[Row]) -> Table:
    def triple(metrics: dict[str, Any], side: str) -> str:
        return " / ".join(f"{metrics[name][side]:.4f}" for name in ("precision", "recall", "f1"))

    lines = [
        [
            name,
            _path(row),
            f"{entry['gold']:,}",
            triple(entry["metrics"], "fp32"),
            triple(entry["metrics"], "value"),
            formatted(entry["metrics"]["f1"]["drop"], ".4f"),
        ]
        for row in rows
        for name, entry in row["classes"].items()
        if entry["shown"]
    ]
    sides = [f"{side} P / R / F1" for side in ("FP32", _candidate(rows))]
    return Table(f"{title}: by type", ["", "Path", "Gold", *sides, "F1 diff"], lines)


def grouped(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[repr([row[key] for key in keys])].append(row)
    return list(groups.values())


def _candidate(rows: Sequence[Row]) -> str:
    return "This path" if rows[0]["precision"] == "fp32" else rows[0]["precision"].upper()


def _path(row: Row) -> str:
    has_mode = row["precision"] != "fp32" and row["mode"] in MODES
    kept = f" + {len(row['plan']['keep_fp32'])} in FP32" if row["plan"] else ""
    fallback = " (fallback)" if row["fallbacks"] else ""
    return f"{row['backend']}{' ' + row['mode'] if has_mode else ''}{kept}{fallback}"


def verdict_of(row: Row) -> str:
    if row["kind"] == "speed" and row["verdict"] == Verdict.PASS and not row["speedup"]:
        return "baseline"
    return f"{row['verdict']} ({row['cause']})" if row["cause"] else row["verdict"]


def interval(bounded: dict[str, Any], form: str) -> str:
    lower, upper = bounded.get("lower"), bounded.get("upper")
    return "" if lower is None or upper is None else f"{lower:{form}} to {upper:{form}}"


def formatted(value: float | None, form: str) -> str:
    return "" if value is None else format(value + 0.0, form)  # adding 0.0 turns -0.0 into 0.0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

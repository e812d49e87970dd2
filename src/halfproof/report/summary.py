"""The top of a report: may each model ship, and how much faster is it?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from halfproof.record.document import RED, Document, Row, key_of
from halfproof.record.verdicts import Cause, Verdict, worst
from halfproof.record.words import (
    ERROR,
    counted,
    error_in,
    formatted,
    grouped,
    main_score,
    metric_name,
    path_of,
    verdict_of,
)
from halfproof.report.tables import Table

_CONFIGURATION = ("case", "precision", "backend", "mode", "device", "plan")
_ANSWERS = {
    Verdict.FAIL: "no",
    Verdict.INCONCLUSIVE: "not proven",
    Verdict.PASS: "yes",
    Verdict.SKIPPED: "not judged",
}


@dataclass(frozen=True)
class Configuration:
    """One way to ship one model: its accuracy row, and a speed row for each thread count."""

    rows: Sequence[Row]

    @property
    def names(self) -> list[str]:
        first = self.rows[0]
        return [first["case"], first["precision"].upper(), f"{path_of(first)}, {first['device']}"]

    @property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row["kind"] == "speed"]

    @property
    def verdict(self) -> Verdict:
        """On whether it may ship. Being slow is no bar to that, but raising while timed is."""
        return worst([Verdict.SKIPPED, *(row["verdict"] for row in self._on_shipping)])

    @property
    def answer(self) -> str:
        deciding = [row for row in self._on_shipping if row["verdict"] == self.verdict]
        why = [row["cause"] for row in deciding[:1] if row["cause"]]
        why += ["known"] * (bool(why) and all(row["waiver"] for row in deciding))
        return _ANSWERS[self.verdict] + (f" ({', '.join(why)})" if why else "")

    @property
    def score(self) -> str:
        for row in self.rows:
            if row["kind"] == "accuracy" and row["metrics"]:
                name, score = main_score(row)
                if name == ERROR:
                    worst = f"the worst of {row['examples']:,}"
                    return f"{metric_name(name)} {error_in(score, '.4f')}, {worst}"
                before, after = (
                    formatted(score[side], ".4f") or "NaN" for side in ("fp32", "value")
                )
                return f"{metric_name(name)} {before} to {after}"
        return ""

    @property
    def speeds(self) -> str:
        def with_verdict(rows: Sequence[Row]) -> str:
            figures = ", ".join(_speedup_on_threads(row) for row in rows if row["speedup"])
            return ": ".join(filter(None, [figures, verdict_of(rows[0])]))

        return "; ".join(map(with_verdict, grouped(self.timed, "verdict", "cause", "waiver")))

    @property
    def share(self) -> str:
        shares = (row["low_precision_share"] for row in self.rows if row["precision"] != "fp32")
        return formatted(next((share for share in shares if share is not None), None), ".0%")

    @property
    def rank(self) -> tuple[int, bool]:
        """Failures first, then known ones, and FP32, which nobody asked about, last."""
        red = (
            RED.index(r["verdict"]) + 2 * bool(r["waiver"])
            for r in self.rows
            if r["verdict"] in RED
        )
        return min(red, default=4), self.rows[0]["precision"] == "fp32"

    @property
    def _on_shipping(self) -> list[Row]:
        return [
            row
            for row in self.rows
            if row["kind"] == "accuracy"
            or (row["verdict"] == Verdict.FAIL and row["cause"] != Cause.SLOW)
        ]


def configurations(rows: Sequence[Row]) -> list[Configuration]:
    groups = grouped((row for row in rows if row["kind"] != "op"), *_CONFIGURATION)
    return sorted(map(Configuration, groups), key=lambda configuration: configuration.rank)


def speed_of(row: Row) -> str:
    if not row["speedup"]:
        return verdict_of(row)
    return f"{row['speedup']['value']:.2f}x {verdict_of(row)}"


def _speedup_on_threads(row: Row) -> str:
    threads = f" on {counted(row['threads'], 'thread')}" if row["threads"] else ""
    return f"{row['speedup']['value']:.2f}x{threads}"


def overview(rows: Sequence[Row]) -> Table:
    lines = [
        [*configuration.names, configuration.answer, configuration.share, configuration.speeds]
        for configuration in configurations(rows)
    ]
    headers = ["Model", "Precision", "Path", "May it ship?", "Share in low precision", "Speed-up"]
    return Table("Summary", headers, lines)


def side_by_side(runs: Mapping[str, Document]) -> list[list[Configuration | None]]:
    """Each configuration, with a place for every run."""
    lines: dict[str, list[Configuration | None]] = {}
    for column, document in enumerate(runs.values()):
        for configuration in configurations(document["results"]):
            lines.setdefault(key_of(configuration.rows[0], _CONFIGURATION), [None] * len(runs))[
                column
            ] = configuration
    return sorted(
        lines.values(),
        key=lambda line: min(configuration.rank for configuration in line if configuration),
    )


def merged_overview(runs: Mapping[str, Document]) -> Table:
    def cell(configuration: Configuration | None) -> str:
        return (
            "; ".join(filter(None, [configuration.answer, configuration.speeds]))
            if configuration
            else "not run"
        )

    lines = [[*next(filter(None, line)).names, *map(cell, line)] for line in side_by_side(runs)]
    return Table("May it ship, and how much faster?", ["Model", "Precision", "Path", *runs], lines)


def counts(document: Document) -> str:
    counts = Counter(row["verdict"] for row in document["results"])
    listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    return f"Verdicts: {listed or 'none'}."


def setting(document: Document) -> list[str]:
    """The machine, the versions, and where a stock operator stood in for a tuned one."""
    machine, run = document["machine"], document["run"]
    fallbacks = (
        f"Fallback at {row['precision']}: {note}"
        for row in document["results"]
        for note in row["fallbacks"]
    )
    when = [run["date"], run["commit"] and f"commit {run['commit']}"]
    lines = [*(_machine(machine) if machine.get("cpu") else ()), ", ".join(filter(None, when))]
    return [*filter(None, lines), *dict.fromkeys(fallbacks)]


def _machine(machine: Mapping[str, Any]) -> list[str]:
    emulated = [name.upper() for name in ("bf16", "fp16") if name not in machine["native"]]
    instructions = ", ".join(machine["instructions"]) or "none"
    if machine["onednn_max_isa"]:
        instructions += f"; oneDNN is held to {machine['onednn_max_isa']}"
    if emulated:
        instructions += f"; the CPU emulates {' and '.join(emulated)}"
    parts = [
        machine["cpu"],
        machine["cpu_model"],
        machine["cores"] and counted(machine["cores"], "core"),
    ]
    return [
        f"CPU: {', '.join(filter(None, parts))}",
        f"Low-precision instructions: {instructions}",
        *(f"GPU: {gpu}, with TF32 off" for gpu in machine["gpus"]),
        ", ".join(f"{name} {number}" for name, number in machine["versions"].items() if number),
    ]

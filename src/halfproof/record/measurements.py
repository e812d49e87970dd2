"""What is kept of a row to compare nights by, and which rows of two nights are the same one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from halfproof.record.document import KEY, Document, Row, device_kind, hardware, is_timed, key_of
from halfproof.record.median import bounds_of_median
from halfproof.record.verdicts import Verdict
from halfproof.record.words import ERROR, name_of

Figure = dict[str, Any]  # a value, and the lower and upper ends of its interval if it has one
Measurement = dict[str, Any]  # results.schema.json describes it

_CONFIGURATION = [part for part in KEY if part != "threads"]


class Slot(NamedTuple):
    """A score is comparable anywhere. A time is only on the same hardware and thread count."""

    configuration: str
    repeat: int  # tells apart the rows of one run that are otherwise alike
    threads: int | None = None
    hardware: str | None = None


def slot_of(row: Row, repeat: int, machine: Mapping[str, Any]) -> Slot:
    timing = (row["threads"], repr(hardware(machine))) if is_timed(row) else ()
    return Slot(key_of(row, _CONFIGURATION), repeat, *timing)


def by_slot(run: Document) -> dict[Slot, Row]:
    def rank(row: Row) -> tuple[int, str, str]:  # not as they finished, which xdist shuffles
        return row["threads"] or 0, row["reproduce"] or "", row.get("data_fingerprint") or ""

    seen, rows = Counter[Slot](), {}
    for row in sorted(run["results"], key=rank):
        first = slot_of(row, 1, run["machine"])
        seen[first] += 1
        rows[first._replace(repeat=seen[first])] = row
    return rows


def measurement(row: Row, repeat: int) -> Measurement:
    return {part: row[part] for part in (*KEY, "verdict", "cause")} | {
        "name": name_of(row),
        "repeat": repeat,
        "examples": row.get("examples", 0),
        "data_fingerprint": row.get("data_fingerprint"),
        "figures": figures_of(row),
    }


def figures_of(row: Row) -> dict[str, Figure]:
    if row["verdict"] == Verdict.SKIPPED or is_threaded_operator(row):
        return {}
    return {
        name: {part: figure.get(part) for part in ("value", "lower", "upper")}
        for name, figure in (_timings(row) if is_timed(row) else row.get("metrics", {}).items())
        if figure and figure["value"] is not None and not _is_error_over_size(name, figure)
    }


def _is_error_over_size(name: str, figure: Figure) -> bool:
    """Release 0.1.0 measured it so, and gave it a `drop`. It compares with nothing of today's."""
    return name == ERROR and figure["drop"] is not None


def is_threaded_operator(row: Row) -> bool:
    """So short a call is timed by where the host has put the threads' cores, more than by code."""
    on_several = device_kind(row) == "cpu" and (row["threads"] or 1) > 1
    return row["kind"] == "op" and is_timed(row) and on_several


def median_figure(figures: Sequence[Figure]) -> Figure:
    def middle(part: str) -> float | None:
        known = [figure[part] for figure in figures if figure[part] is not None]
        return median(known) if known else None

    return {part: middle(part) for part in ("value", "lower", "upper")}


def _timings(row: Row) -> Iterator[tuple[str, Figure | None]]:
    yield "speedup", row["speedup"]
    if row["kind"] != "op":
        yield "throughput", row["throughput"]
    elif samples := row["samples"]:
        typical = median(samples)
        yield "throughput", {"value": 1 / typical}
        fast, slow = bounds_of_median(samples) or (min(samples), max(samples))
        for name in ("gflops", "efficiency"):  # they go as one over the time
            if value := row[name]:
                work = value * typical
                yield name, {"value": value, "lower": work / slow, "upper": work / fast}

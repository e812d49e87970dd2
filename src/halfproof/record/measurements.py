"""What is kept of a row to compare nights by, and which rows of two nights are the same one."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Annotated, NamedTuple, Self

from halfproof.record.environment import Hardware, RunInfo
from halfproof.record.fields import About, Count, Finite, Stored
from halfproof.record.formatting import name_of
from halfproof.record.median import bounds_of_median
from halfproof.record.rows import (
    USER_SUPPLIED,
    AccuracyResult,
    Key,
    Keyed,
    OpResult,
    Row,
    SpeedResult,
    Speedup,
    TrainingResult,
    device_kind,
)
from halfproof.record.sketch import Sketch
from halfproof.record.sources import Workload
from halfproof.record.verdicts import Verdict


@dataclass(frozen=True)
class Figure:
    """A value, and the ends of its interval if it has one."""

    value: Finite
    lower: Finite | None = None
    upper: Finite | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement(Keyed):
    """What a baseline keeps of a row."""

    verdict: Verdict
    cause: str | None
    name: str
    repeat: Annotated[Count, About("From 1, among a run's rows that are otherwise alike.")]
    examples: Count
    data_fingerprint: str | None
    figures: Annotated[
        dict[str, Figure],
        About("Its scores by name, or its speed-ups, throughput, gflops and efficiency."),
    ]

    @classmethod
    def of(cls, row: Row, repeat: int) -> Self:
        return cls(
            **{part: getattr(row, part) for part in Key._fields},
            verdict=row.verdict,
            cause=row.cause,
            name=name_of(row),
            repeat=repeat,
            examples=0 if isinstance(row, OpResult | TrainingResult) else row.examples,
            data_fingerprint=_fingerprint(row),
            figures=figures_of(row),
        )


@dataclass(frozen=True, kw_only=True)
class Snapshot(Keyed):
    """What a baseline keeps of a row that needs no clock. It repeats, so one night is enough.

    A speed row that was skipped may have one too, since its memory is counted without timing it.
    """

    repeat: Count
    workload: Workload | None
    counts: Annotated[
        dict[str, Finite],
        About("Of work (multiply-adds for each example), share, stored_share, weights and peak."),
    ]
    sketch: Sketch | None

    @classmethod
    def of(cls, row: Row, repeat: int) -> Self:
        return cls(
            **{part: getattr(row, part) for part in Key._fields},
            repeat=repeat,
            workload=row.workload,
            counts=counts_of(row),
            sketch=row.sketch if isinstance(row, AccuracyResult) else None,
        )


class Slot(NamedTuple):
    """Pairs a row with the same row on other nights.

    A score is comparable anywhere, but a time only on the same hardware and thread count.
    """

    configuration: Key
    repeat: int  # tells apart the rows of one run that are otherwise alike
    threads: int | None = None
    hardware: Hardware | None = None


@dataclass(frozen=True)
class Night(Stored):
    """A run's part in a baseline: the rows that still lacked their five nights."""

    run: RunInfo
    machine: Hardware
    measurements: tuple[Measurement, ...]
    snapshots: tuple[Snapshot, ...] = ()

    def slotted(self) -> Iterator[tuple[Slot, Measurement]]:
        return ((_slot_of(each, each.repeat, self.machine), each) for each in self.measurements)

    def slotted_snapshots(self) -> Iterator[tuple[Slot, Snapshot]]:
        return ((_slot_of(each, each.repeat, self.machine), each) for each in self.snapshots)


def by_slot(rows: Iterable[Row], hardware: Hardware) -> dict[Slot, Row]:
    def rank(row: Row) -> tuple[int, str, str]:  # not as they finished, which xdist shuffles
        return row.threads or 0, row.reproduce or "", _fingerprint(row) or ""

    seen = Counter[Slot]()
    slotted = {}
    for row in sorted(rows, key=rank):
        first = _slot_of(row, 1, hardware)
        seen[first] += 1
        slotted[first._replace(repeat=seen[first])] = row
    return slotted


def figures_of(row: Row) -> dict[str, Figure]:
    if row.verdict == Verdict.SKIPPED or is_threaded_operator(row):
        return {}
    figures = _timings(row) if isinstance(row, SpeedResult | OpResult) else _scores(row)
    return {name: figure for name, figure in figures if math.isfinite(figure.value)}


def counts_of(row: Row) -> dict[str, float]:
    """A model's figures that are counted, and not timed."""
    if not isinstance(row, AccuracyResult | SpeedResult):
        return {}
    counts: dict[str, float | None] = {}
    if row.audit and row.workload and row.workload.examples:
        # With the estimates, or work would seem to grow when a new torch lets the audit see it.
        work = sum(row.audit["multiply_adds"].values()) + sum(row.audit["uncounted"].values())
        counts["work"] = work / row.workload.examples
    if row.precision != "fp32":
        counts |= {"share": row.low_precision_share, "stored_share": row.stored_share}
    if isinstance(row, SpeedResult) and row.memory:
        counts |= {"weights": row.memory.weights_bytes, "peak": row.memory.peak_bytes}
    return {name: float(count) for name, count in counts.items() if count is not None}


def is_threaded_operator(row: Row) -> bool:
    """Whether it times an operator on several CPU threads, which nights are not compared by.

    The time of so short a call depends more on which cores the threads got than on the code.
    """
    on_several = device_kind(row.device) == "cpu" and (row.threads or 1) > 1
    return isinstance(row, OpResult) and row.is_timed and on_several


def median_figure(figures: Sequence[Figure]) -> Figure:
    def middle(ends: Iterable[float | None]) -> float | None:
        known = [end for end in ends if end is not None]
        return median(known) if known else None

    bounds = middle(each.lower for each in figures), middle(each.upper for each in figures)
    return Figure(median(each.value for each in figures), *bounds)


def _slot_of(row: Keyed, repeat: int, hardware: Hardware) -> Slot:
    anywhere = Slot(row.key._replace(threads=None), repeat)
    return anywhere._replace(threads=row.threads, hardware=hardware) if row.is_timed else anywhere


def _fingerprint(row: Row) -> str | None:
    return row.data_fingerprint if isinstance(row, AccuracyResult) else None


def _scores(row: AccuracyResult | TrainingResult) -> Iterator[tuple[str, Figure]]:
    for name, score in row.metrics.items():
        # Release 0.1.0 measured an error over the outputs' size, and gave it a `drop`.
        # That compares with nothing of today's.
        is_distance = isinstance(row, AccuracyResult) and row.is_distance(name)
        if is_distance and score.drop is not None:
            continue
        yield name, Figure(score.value, score.lower, score.upper)


def _timings(row: SpeedResult | OpResult) -> Iterator[tuple[str, Figure]]:
    if not row.is_timed:
        return
    yield from _speedup("speedup", row.speedup, row)
    if isinstance(row, SpeedResult):
        # A backend's speed-up over stock is from a short benchmark, and its FP32 row covers that.
        if row.mode == USER_SUPPLIED:
            yield from _speedup("stock_speedup", row.stock_speedup, row)
        if row.throughput:
            yield "throughput", Figure(row.throughput.value)
    elif row.samples:
        samples = row.samples
        typical = median(samples)
        yield "throughput", Figure(1 / typical)
        fast, slow = bounds_of_median(samples) or (min(samples), max(samples))
        for name, value in (("gflops", row.gflops), ("efficiency", row.efficiency)):
            if value:  # they go as one over the time
                yield name, Figure(value, value * typical / slow, value * typical / fast)


def _speedup(name: str, speedup: Speedup | None, row: Row) -> Iterator[tuple[str, Figure]]:
    if speedup is None:
        return
    if isinstance(row, SpeedResult) and row.cut_short:
        # The clock decided how much work was timed. With no interval, it is shown but not flagged.
        yield name, Figure(speedup.value)
    else:
        yield name, Figure(speedup.value, speedup.lower, speedup.upper)

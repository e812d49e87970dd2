"""Whether a timed row got slower between two runs on one machine. docs/nightly.md has the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from halfproof.judge.speed import bounds_of_median
from halfproof.judge.verdicts import Verdict
from halfproof.report.document import Row
from halfproof.report.tables import formatted, interval, name_of


@dataclass(frozen=True)
class Bands:
    """The share by which a timed figure may fall between runs of the same code."""

    models: float = 0.10
    operators: float = 0.40


@dataclass(frozen=True)
class Slowdown:
    kind: str
    evidence: str


def slowdowns(old: Row, new: Row, bands: Bands) -> Iterator[Slowdown]:
    if Verdict.SKIPPED in (old["verdict"], new["verdict"]):
        return
    band = bands.operators if new["kind"] == "op" else bands.models
    kept = 1 - band

    then, now = old.get("speedup"), new.get("speedup")
    if then and now and _fell(then, now, kept):
        moved = " to ".join(f"{s['value']:.2f}x ({interval(s, '.2f')})" for s in (then, now))
        evidence = f"{name_of(new)}: the speed-up fell from {moved}."
        yield Slowdown("speed-up", evidence)

    if _efficiency_fell(old, new, kept):
        moved = " to ".join(formatted(row["efficiency"], ".0%") for row in (old, new))
        evidence = f"{name_of(new)}: the efficiency fell from {moved} of the peak."
        yield Slowdown("efficiency", evidence)


def _fell(then: Mapping[str, Any] | None, now: Mapping[str, Any] | None, kept: float) -> bool:
    """To under that share, and beyond both intervals. Too few rounds for one prove nothing."""
    if not then or not now or then["lower"] is None or now["upper"] is None:
        return False
    return now["upper"] < then["lower"] and now["value"] < then["value"] * kept


def _efficiency_fell(old: Row, new: Row, kept: float) -> bool:
    """Efficiency also falls when the peak rises, and GFLOP/s in a machine's slow spell."""
    return all(_fell(_rate(old, name), _rate(new, name), kept) for name in ("efficiency", "gflops"))


def _rate(row: Row, figure: str) -> dict[str, float] | None:
    """A figure that goes as one over the time, with the interval that its samples give it."""
    if not (value := row.get(figure)):
        return None
    samples = row["samples"] or [1.0]
    work = value * median(samples)
    fast, slow = bounds_of_median(samples) or (min(samples), max(samples))
    return {"value": value, "lower": work / slow, "upper": work / fast}

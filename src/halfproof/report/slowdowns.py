"""Whether a timed row got slower between two runs on one machine. docs/nightly.md has the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from halfproof.judge.speed import bounds_of_median
from halfproof.judge.verdicts import Verdict
from halfproof.report.document import Row
from halfproof.report.tables import formatted, interval, name_of

# A fall in doubt is flagged all the same once it is past the band this many times over.
_BANDS_IN_DOUBT = 3
# Moving the cores changes a reading by 6x or 2x, and other noise by far less than these factors.
_SIGNS_OF_A_MOVE = {
    "core_latency_ns": (2.0, "the latency between them went from {:.0f} to {:.0f} ns"),
    "core_gflops": (1.5, "the slowest went from {:.0f} to {:.0f} GFLOP/s"),
}
# If the caches cause a fall past the operators' band, 1.67x, a copy moves nearly as far.
_CHANGE_IN_A_COPY = 1.5


@dataclass(frozen=True)
class Bands:
    """The share by which a timed figure may fall between runs of the same code."""

    models: float = 0.10
    operators: float = 0.40


@dataclass(frozen=True)
class Slowdown:
    kind: str
    evidence: str
    doubt: str | None  # why the machine may be to blame


def slowdowns(old: Row, new: Row, bands: Bands) -> Iterator[Slowdown]:
    if Verdict.SKIPPED in (old["verdict"], new["verdict"]):
        return
    band = bands.operators if new["kind"] == "op" else bands.models
    kept = 1 - band
    kept_in_doubt = kept**_BANDS_IN_DOUBT

    then, now = old.get("speedup"), new.get("speedup")
    if then and now and _fell(then, now, kept):
        moved = " to ".join(f"{s['value']:.2f}x ({interval(s, '.2f')})" for s in (then, now))
        doubt = (
            _cores_moved(old, new) or _caches_changed(old, new) or _best_times_held(old, new, kept)
        )
        evidence = f"{name_of(new)}: the speed-up fell from {moved}."
        yield Slowdown("speed-up", evidence, None if _fell(then, now, kept_in_doubt) else doubt)

    if _efficiency_fell(old, new, kept):
        moved = " to ".join(formatted(row["efficiency"], ".0%") for row in (old, new))
        doubt = _cores_moved(old, new) or _outside_the_peaks_reach(new) or _timed_once(old, new)
        evidence = f"{name_of(new)}: the efficiency fell from {moved} of the peak."
        beyond_doubt = _efficiency_fell(old, new, kept_in_doubt)
        yield Slowdown("efficiency", evidence, None if beyond_doubt else doubt)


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


def _cores_moved(old: Row, new: Row) -> str | None:
    if old["placement"] and new["placement"]:
        for reading, (factor, words) in _SIGNS_OF_A_MOVE.items():
            both = old["placement"][reading], new["placement"][reading]
            if max(both) > min(both) * factor:
                return f"its cores were placed differently, and {words.format(*both)}"
    return None


def _caches_changed(old: Row, new: Row) -> str | None:
    """A neighbour's use of the cache slows the side that would have fitted, and not the other."""
    then, now = old.get("copy_gbps"), new.get("copy_gbps")
    if then and now and then > now * _CHANGE_IN_A_COPY:
        return f"a plain copy of its size slowed too, from {then:.1f} to {now:.1f} GB/s"
    then, now = old.get("baseline_copy_gbps"), new.get("baseline_copy_gbps")
    if then and now and now > then * _CHANGE_IN_A_COPY:
        return f"a plain copy of FP32's size sped up, from {then:.1f} to {now:.1f} GB/s"
    return None


def _best_times_held(old: Row, new: Row, kept: float) -> str | None:
    """A busy neighbour slows the two sides unequally, but seldom in every sample."""
    if not all(row["samples"] and row["baseline_samples"] for row in (old, new)):
        return None
    then, now = (min(row["baseline_samples"]) / min(row["samples"]) for row in (old, new))
    held = now >= then * kept
    return f"by each side's best time it went from {then:.2f}x to {now:.2f}x" if held else None


def _outside_the_peaks_reach(row: Row) -> str | None:
    by_memory = row.get("bound") == "memory"
    return "it is bound by memory, whose slow spells the peak does not share" if by_memory else None


def _timed_once(old: Row, new: Row) -> str | None:
    once = any(len(row["samples"]) == 1 for row in (old, new))
    return "a run's budget left time for one sample, which shows no spread" if once else None

"""What got worse since the baseline. docs/nightly.md gives the rules."""

from collections.abc import Iterator, Mapping
from typing import Any

from halfproof.record.baseline import NIGHTS, Baseline, is_accepted
from halfproof.record.document import RED, Document, Row, began, hardware, is_timed
from halfproof.record.measurements import (
    Figure,
    Measurement,
    Slot,
    by_slot,
    figures_of,
    is_threaded_operator,
)
from halfproof.record.slowdowns import Bands, slowdowns
from halfproof.record.verdicts import Cause, Verdict
from halfproof.record.words import capped, counted, explained, interval, name_of

Comparison = dict[str, Any]
Flag = tuple[str, str]  # its kind, and the evidence

_DEFAULT_LIMIT = 0.01


def compared(new: Document, baseline: Baseline, bands: Bands, *, accept: bool = False) -> Document:
    """The run with its comparison, and with the baseline that it hands on to the next night.

    With `accept`, a run that has nothing else against it starts each changed row's baseline anew.
    """
    new = new | {"comparison": None}
    contrast = _Contrast(baseline, new, bands)
    flags, notes = contrast.flags(), list(contrast.notes())
    # A row that vanishes is missed on each machine that has timed it.
    distinct = dict.fromkeys(flag for found in flags.values() for flag in found)
    listed = [{"kind": kind, "message": message} for kind, message in distinct]
    accepted = accept and is_accepted(new)
    if accepted:
        baseline = baseline.without({*flags, *contrast.improved(), *contrast.new_data()})
    elif accept:
        notes.insert(0, "Nothing is accepted from a run that fails, or that judged nothing.")
    elif improved := contrast.improved():
        better = f"{counted(len(improved), 'row')} beat the baseline by more than noise"
        notes.append(f"{better}. Accept a run, and a loss of that gain will be flagged.")
    comparison = {
        "baseline": baseline.name,
        "flags": [] if accepted else listed,
        "accepted": listed if accepted else [],
        "changes": contrast.changes(),
        "notes": notes,
    }
    unjudged = list(dict.fromkeys([*new["unjudged"], *contrast.unjudged()]))
    return new | {"comparison": comparison, "baseline": list(baseline.nights), "unjudged": unjudged}


def in_words(comparison: Comparison, most: int | None = None) -> list[str]:
    flags, accepted = (
        [f"{word}, {flag['kind']}: {flag['message']}" for flag in comparison[key]]
        for word, key in (("Flag", "flags"), ("Accepted", "accepted"))
    )
    changes = [f"Changed: {change}." for change in comparison["changes"]]
    found = counted(len(flags), "flag") if flags else "nothing is flagged"
    if accepted:
        found = f"{counted(len(accepted), 'flag')} accepted"
    parts = flags, accepted, changes, comparison["notes"]
    return [
        f"Against {comparison['baseline']}: {found}.",
        *(line for lines in parts for line in capped(lines, most or len(lines))),
    ]


class _Contrast:
    """A run's rows, each beside the baseline's median for it."""

    def __init__(self, baseline: Baseline, new: Document, bands: Bands) -> None:
        self._baseline, self._new, self._bands = baseline, new, bands
        self._before, self._after = baseline.medians(), by_slot(new)
        self._seen_here = baseline.slots_on(new["machine"])
        self._on_other_hardware = bool(self._before) and not self._seen_here
        self._pairs = {
            slot: (self._before[slot], row)
            for slot, row in self._after.items()
            if slot in self._before and row["verdict"] != Verdict.SKIPPED
        }

    def flags(self) -> dict[Slot, list[Flag]]:
        flags = {slot: list(self._flags_on(slot, row)) for slot, row in self._after.items()}
        configurations = {slot.configuration for slot in self._after}
        for slot, old in self._before.items():
            # Other hardware may have had more cores, and so more thread counts.
            if slot not in self._after and (
                slot in self._seen_here or slot.configuration not in configurations
            ):
                flags[slot] = [("vanished", f"{old['name']} has no {old['kind']} row any more.")]
        return {slot: found for slot, found in flags.items() if found}

    def improved(self) -> list[Slot]:
        return [
            slot
            for slot, (old, row) in self._pairs.items()
            if any(self._falls(figures_of(row), old["figures"], row))
        ]

    def new_data(self) -> dict[Slot, str]:
        def change(old: Measurement, row: Row) -> list[str]:
            key, what = (
                ("examples", "the number of examples in a timed pass")
                if is_timed(row)
                else ("data_fingerprint", "the data fingerprint")
            )
            then, now = ({f"{what} of {row['case']}": side.get(key)} for side in (old, row))
            return _differences(then, now) if old[key] and row.get(key) else []

        return {slot: words for slot, pair in self._pairs.items() for words in change(*pair)}

    def changes(self) -> list[str]:
        then, now = (
            run["machine"].get("versions", {}) | {"commit": run["run"]["commit"]}
            for run in (self._baseline.latest, self._new)
        )
        return [*_differences(then, now), *dict.fromkeys(self.new_data().values())]

    def unjudged(self) -> Iterator[str]:
        has_timings = any(is_timed(row) and figures_of(row) for row in self._after.values())
        if has_timings and self._on_other_hardware:
            yield "Speed was not compared: the baseline is from other hardware."

    def notes(self) -> Iterator[str]:
        """What was not compared comes first, since a summary shows only the first few."""
        latest, nights = self._baseline.latest, self._baseline.nights
        judged = [row for row in self._after.values() if row["verdict"] != Verdict.SKIPPED]
        if self._on_other_hardware:
            other = _differences(hardware(nights[-1]["machine"]), hardware(self._new["machine"]))
            yield f"Speed is not judged across different hardware: {'; '.join(other)}."
        if threaded := sum(map(is_threaded_operator, judged)):
            yield (
                f"The speed of {counted(threaded, 'operator')} was not compared, since that is "
                "done on one thread only. Give hp.parametrize threads=[1]."
            )
        if unmatched := len(judged) - len(self._pairs):
            share = f"{counted(unmatched, 'row')} of the {len(judged)}"
            yield f"The baseline has no verdict on {share} that the new run judged."
        if nights and not self._baseline.vouches:
            yield "The baseline is incomplete, so it vouches for less."
        if (then := began(latest)) and (now := began(self._new)) and now < then:
            yield "The new run is older than its baseline."
        if counts := [old["nights"] for old, _ in self._pairs.values() if old["figures"]]:
            span = " to ".join(map(str, sorted({min(counts), max(counts)})))
            since = f", starting on {first:%Y-%m-%d}" if (first := began(nights[0])) else ""
            yield f"The baseline has {span} of its {NIGHTS} nights{since}."
        if self._seen_here:
            widths = f"{self._bands.models:.0%}, and {self._bands.operators:.0%} for operators"
            yield f"The noise band for speed is {widths}."

    def _flags_on(self, slot: Slot, row: Row) -> Iterator[Flag]:
        old = self._before.get(slot)
        if self._is_new_failure(old, row):
            yield "new failure", explained(row)
        if old is None:
            return
        # A budget is met or missed by an estimate from tonight's timings.
        if row["verdict"] == Verdict.SKIPPED and row["cause"] != Cause.OVER_BUDGET:
            yield "no longer judged", explained(row)
        for kind, evidence in self._falls(old["figures"], figures_of(row), row):
            yield kind, f"{name_of(row)}: {evidence}."

    def _is_new_failure(self, old: Measurement | None, row: Row) -> bool:
        if row["verdict"] not in RED or row["waiver"] or row["cause"] == Cause.NOISY:
            return False
        if old is None:
            return not (row["cause"] == Cause.SLOW and self._on_other_hardware)
        return (old["verdict"], old["cause"]) != (row["verdict"], row["cause"])

    def _falls(
        self, old: Mapping[str, Figure], new: Mapping[str, Figure], row: Row
    ) -> Iterator[Flag]:
        if is_timed(row):
            return slowdowns(old, new, row["kind"], self._bands)
        return _score_falls(old, new, row.get("metrics", {}))


def _score_falls(
    old: Mapping[str, Figure], new: Mapping[str, Figure], metrics: Mapping[str, Any]
) -> Iterator[Flag]:
    """Scores repeat exactly on one machine. Another one rounds differently, as a precision does."""
    # A score that is only reported may be moved by one rare class.
    gated = {name: metric for name, metric in metrics.items() if metric["limit"] is not None}
    for name, metric in (gated or metrics).items():
        if name not in old or name not in new:
            continue
        then, now, limit = old[name], new[name], metric["limit"] or _DEFAULT_LIMIT
        reaches = [(s["upper"] - s["lower"]) / 2 for s in (then, now) if interval(s, "g")]
        band = min(max(*reaches, limit / 10), limit) if reaches else limit / 4
        fall = (then["value"] - now["value"]) * (1 if metric["higher_is_better"] else -1)
        if fall > band:
            moved = f"{name} went from {then['value']:.4f} to {now['value']:.4f}"
            yield "score", f"{moved}, where noise explains {band:.2g}"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return ", ".join(value) if isinstance(value, list) else str(value or "none")

    return [
        f"{name} went from {shown(old.get(name))} to {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]

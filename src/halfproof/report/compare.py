"""What got worse between two runs. docs/nightly.md gives the rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from halfproof.judge.verdicts import Cause, Verdict
from halfproof.report.document import KEY, RED, Document, Row, began, hardware, is_timed, key_of
from halfproof.report.slowdowns import Bands, slowdowns
from halfproof.report.tables import capped, counted, explained, grouped, interval, name_of

Comparison = dict[str, Any]
Flag = tuple[str, str]  # its kind, and the evidence

_DEFAULT_LIMIT = 0.01


def compare(old: Document, new: Document, baseline: str, bands: Bands) -> Comparison:
    """`baseline` is what to call the old run."""
    other_hardware = _differences(hardware(old["machine"]), hardware(new["machine"]))
    same_hardware = not other_hardware
    before, after = (_by_key(run["results"], same_hardware) for run in (old, new))

    flags = [("problem", problem) for problem in new["problems"]]
    if not new["complete"]:
        flags.append(("incomplete", "The new run stopped before its last test."))
    notes = [] if old["complete"] else ["The baseline is incomplete, so it vouches for less."]
    if (then := began(old)) and (now := began(new)) and now < then:
        notes.append("The new run is older than its baseline.")
    for key, row in after.items():
        flags += _new_failure(before.get(key), row, same_hardware)
        if key in before:
            flags += _no_longer_judged(before[key], row, same_hardware)
            flags += _score_falls(before[key], row)
        if key in before and same_hardware:
            flags += [(fall.kind, fall.evidence) for fall in slowdowns(before[key], row, bands)]
    for (names, repeat), row in before.items():
        counterpart = names, repeat if same_hardware else 1  # fewer cores, fewer thread counts
        if counterpart not in after and row["verdict"] != Verdict.SKIPPED:
            flags.append(("vanished", f"{name_of(row)} has no {row['kind']} row any more."))

    if same_hardware:
        widths = f"{bands.models:.0%}, and {bands.operators:.0%} for operators"
        notes.append(f"The noise band for speed is {widths}.")
    else:
        notes.append(f"Speed is not judged across different hardware: {'; '.join(other_hardware)}.")
    vouched, judged_now = (
        {key for key, row in rows.items() if row["verdict"] != Verdict.SKIPPED}
        for rows in (before, after)
    )
    if unmatched := judged_now - vouched:
        share = f"{counted(len(unmatched), 'row')} of the {len(judged_now)}"
        notes.append(f"The baseline has no verdict on {share} that the new run judged.")
    return {
        "baseline": baseline,
        "flags": [{"kind": kind, "message": message} for kind, message in flags],
        "changes": _changes(old, new),
        "notes": notes,
    }


def in_words(comparison: Comparison, most: int | None = None) -> list[str]:
    flags = [f"Flag, {flag['kind']}: {flag['message']}" for flag in comparison["flags"]]
    changes = [f"Changed: {change}." for change in comparison["changes"]]
    found = counted(len(flags), "flag") if flags else "nothing is flagged"
    parts = flags, changes, comparison["notes"]
    return [
        f"Against {comparison['baseline']}: {found}.",
        *(line for lines in parts for line in capped(lines, most or len(lines))),
    ]


def _by_key(rows: Sequence[Row], same_hardware: bool) -> dict[tuple[str, int], Row]:
    """Thread counts follow the hardware, so there they pair up by rank."""

    def rank(row: Row) -> tuple[int, str, str]:  # not as they finished, which xdist shuffles
        return row["threads"] or 0, row["reproduce"] or "", row.get("data_fingerprint") or ""

    parts = KEY if same_hardware else [part for part in KEY if part != "threads"]
    seen, keyed = Counter[str](), {}
    for row in sorted(rows, key=rank):
        key = key_of(row, parts)
        seen[key] += 1
        keyed[key, seen[key]] = row
    return keyed


def _new_failure(old: Row | None, new: Row, same_hardware: bool) -> Iterator[Flag]:
    if new["verdict"] not in RED or new["waiver"]:
        return
    if new["cause"] == Cause.NOISY or (new["cause"] == Cause.SLOW and not same_hardware):
        return
    if old is None or (old["verdict"], old["cause"]) != (new["verdict"], new["cause"]):
        yield "new failure", explained(new)


def _no_longer_judged(old: Row, new: Row, same_hardware: bool) -> Iterator[Flag]:
    if new["verdict"] != Verdict.SKIPPED or old["verdict"] == Verdict.SKIPPED:
        return
    # A budget is met or missed by an estimate from tonight's timings.
    if new["cause"] != Cause.OVER_BUDGET and (same_hardware or not is_timed(new)):
        yield "no longer judged", explained(new)


def _score_falls(old: Row, new: Row) -> Iterator[Flag]:
    """Scores repeat exactly on one machine. Another one rounds differently, as a precision does."""
    for name, now in new.get("metrics", {}).items():
        then = old["metrics"].get(name)
        if not then or then["value"] is None or now["value"] is None:
            continue
        if now["limit"] is None and any(score["limit"] for score in new["metrics"].values()):
            continue  # it is only reported, and one rare class can move it
        limit = now["limit"] or _DEFAULT_LIMIT
        reaches = [(s["upper"] - s["lower"]) / 2 for s in (then, now) if interval(s, "g")]
        band = min(max(*reaches, limit / 10), limit) if reaches else limit / 4
        fall = (then["value"] - now["value"]) * (1 if now["higher_is_better"] else -1)
        if fall > band:
            moved = f"{name} went from {then['value']:.4f} to {now['value']:.4f}"
            yield "score", f"{name_of(new)}: {moved}, where noise explains {band:.2g}."


def _changes(old: Document, new: Document) -> list[str]:
    def circumstances(document: Document) -> dict[str, Any]:
        return document["machine"].get("versions", {}) | {"commit": document["run"]["commit"]}

    def fingerprints(document: Document) -> dict[str, list[str]]:
        rows = (row for row in document["results"] if row.get("data_fingerprint"))
        return {
            f"the data fingerprint of {group[0]['case']}": sorted(
                {row["data_fingerprint"] for row in group}
            )
            for group in grouped(rows, "case")
        }

    then, now = fingerprints(old), fingerprints(new)
    shared = [{name: side[name] for name in then if name in now} for side in (then, now)]
    return _differences(circumstances(old), circumstances(new)) + _differences(*shared)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return ", ".join(value) if isinstance(value, list) else str(value or "none")

    return [
        f"{name} went from {shown(old.get(name))} to {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]

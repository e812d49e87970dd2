"""How a row and its figures are put in words, in a flag or a table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from halfproof.record.document import RED, Row, key_of
from halfproof.record.rows import BROUGHT, PACKED
from halfproof.record.verdicts import Verdict

ERROR = "relative_error"
_METRIC_NAMES = {"f1": "F1 score", ERROR: "Relative error"}


def grouped(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key_of(row, keys)].append(row)
    return list(groups.values())


def path_of(row: Row) -> str:
    has_mode = (
        row["kind"] != "op"
        and row["precision"] not in ("fp32", "tf32")
        and row["mode"] not in (PACKED, BROUGHT, "")
    )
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

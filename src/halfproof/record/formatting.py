"""Short names for rows and metrics, and formats for numbers, which several folders share."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar

from halfproof.record.row_types import PlanRecord
from halfproof.record.rows import (
    DYNAMIC,
    ERROR,
    EXPORTED,
    PACKED,
    STATIC,
    USER_SUPPLIED,
    AccuracyResult,
    AnyRow,
    Result,
    Score,
    SpeedResult,
    TrainingResult,
)
from halfproof.record.verdicts import RED, Verdict

Item = TypeVar("Item")

UNVERIFIED = "not verified"
_MOST_DIGITS = 7  # FP32 holds no more
TRAINING_ERRORS = {
    "update_error": "the whole model's update",
    "tensor_error": "the worst tensor's update",
    "gradient_error": "the first gradient",
}
_METRIC_NAMES = {
    ERROR: "Relative error",
    "accuracy": "Accuracy",
    "agreement": "Agreement",
    "count_agreement": "Count agreement",
    "exact_match": "Exact match",
    "f1": "F1 score",
    "kl": "KL",
    "length_ratio": "Length ratio",
    "mae": "MAE",
    "map": "mAP",
    "ndcg": "nDCG",
    "overlap": "Overlap",
    "perplexity": "Perplexity",
    "precision": "Precision",
    "recall": "Recall",
    "rmse": "RMSE",
    "same_top_token": "Same top token",
    "ties": "Ties",
    "wer": "WER",
}


class Bounded(Protocol):
    @property
    def lower(self) -> float | None: ...
    @property
    def upper(self) -> float | None: ...


def grouped(items: Iterable[Item], by: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return list(groups.values())


def mode_matters(precision: str, mode: str) -> bool:
    """Whether the mode was a choice, and so says more than the backend and the precision do."""
    implied = (PACKED, EXPORTED, DYNAMIC, STATIC, USER_SUPPLIED, "")
    return precision not in ("fp32", "tf32") and mode not in implied


def short_name(precision: str, mode: str, backend: str, plan: PlanRecord | None) -> str:
    """A configuration's name in a recommendation, such as "BF16 cast + 2 modules in FP32"."""
    words = [precision.upper()]
    if backend != "native" or precision == "int8":
        words.append(backend)
    if mode_matters(precision, mode):
        words.append(mode)
    if plan and plan["keep_fp32"]:
        words.append(_kept_in_fp32(plan))
    return " ".join(words)


def _kept_in_fp32(plan: PlanRecord) -> str:
    return f"+ {counted(len(plan['keep_fp32']), 'module')} in FP32"


def configuration_of(row: Result) -> str:
    """The backend and its mode, or the name of a user's own candidate."""
    if isinstance(row, TrainingResult):
        return row.mode
    name = row.backend
    if row.kind != "op" and mode_matters(row.precision, row.mode):
        name += f" {row.mode}"
    if row.plan:
        name += f" {_kept_in_fp32(row.plan)}"
    if row.fallbacks:
        name += " with stock layers"
    return name


def verdict_of(row: Result) -> str:
    if isinstance(row, SpeedResult) and row.verdict == Verdict.PASS and not row.speedup:
        return "baseline"
    why = ", ".join(filter(None, [row.cause, row.waiver and "known"]))
    return f"{row.verdict} ({why})" if why else str(row.verdict)


def name_of(row: Result) -> str:
    """A name that tells the row from every other in its run."""
    how = [row.device] if row.kind == "op" else [configuration_of(row), row.device]
    if row.threads and row.kind != "op":
        how.append(counted(row.threads, "thread"))
    return f"{row.case} at {row.precision} ({', '.join(how)})"


def title_of(row: Result, subject: str | None = None) -> str:
    return f"{subject or row.case} at {row.precision.upper()} on {row.device}"


def explained(row: Result) -> str:
    known = f" Known: {row.waiver}" if row.waiver else ""
    return f"{name_of(row)}: {verdict_of(row)}: {row.reason}{known}"


def share_of(row: Result) -> str:
    """The share of the work that was computed in the row's precision, or only stored in it."""
    if row.precision == "fp32":
        return ""
    if row.is_unverified:
        return UNVERIFIED
    computed = formatted(row.low_precision_share, ".0%")
    sizes = row.audit.get("weight_bytes", {}) if row.audit else {}
    by_bytes = sizes.get(row.precision, 0) / max(sum(sizes.values()), 1)
    if (row.stored_share or 0) < 0.5 <= by_bytes:  # as when only embedding tables are in it
        return f"{by_bytes:.0%} of the weights' bytes, {computed} computed"
    if row.stored_share is None or not computed:
        return computed
    return f"{row.stored_share:.0%} stored, {computed} computed"


def red_first(rows: Iterable[AnyRow]) -> list[AnyRow]:
    def rank(row: Result) -> tuple[bool, bool, bool]:
        return row.verdict not in RED, bool(row.waiver), row.verdict != Verdict.FAIL

    return sorted(rows, key=rank)


def metric_name(row: AccuracyResult, name: str) -> str:
    """The metric's name in a table. A user's own metric is spelt as they spelt it."""
    is_evident = row.metrics[name].higher_is_better or name in _METRIC_NAMES
    return _METRIC_NAMES.get(name, name) + ("" if is_evident else " (lower is better)")


def main_metric(row: AccuracyResult) -> str:
    """The name of the metric to show where there is room for only one."""
    deciding = row.deciding_metrics
    return next(name for name in ("accuracy", "f1", *deciding) if name in deciding)


def score_form(score: Score, decimals: int) -> str:
    """A format for the score: fixed decimals, or scientific notation if it is tiny or huge."""
    size = max((abs(side) for side in (score.fp32, score.value) if math.isfinite(side)), default=0)
    if size and not 1e-3 <= size < 1e7:
        return f".{decimals - 1}e"
    whole_digits = len(str(int(size)))
    return f".{min(decimals, _MOST_DIGITS - whole_digits)}f"


def error_in(score: Score, decimals: int) -> str:
    return formatted(score.value, f".{decimals}f") or "inf"  # which JSON stores as null


def capped(lines: Sequence[str], most: int) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"And {len(lines) - most} more."]


def interval(bounded: Bounded | None, form: str) -> str:
    ends = [formatted(end, form) for end in (bounded.lower, bounded.upper)] if bounded else []
    return " to ".join(ends) if all(ends) else ""


def formatted(value: float | None, form: str) -> str:
    """The number in that format, with -0.00 as 0.00. It is blank if None or not finite."""
    return f"{value:z{form}}" if value is not None and math.isfinite(value) else ""


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def size(count: int) -> str:
    """A number of bytes, to three digits, such as "1.25 MB"."""
    rounded = float(f"{count:.3g}")
    power = min((len(f"{rounded:.0f}") - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

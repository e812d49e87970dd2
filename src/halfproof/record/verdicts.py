"""The verdicts, their causes, and how they rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """Listed from the most serious down."""

    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"
    SKIPPED = "skipped"


class Cause(StrEnum):
    NONDETERMINISTIC = "nondeterministic"
    ERROR = "error"
    NONFINITE = "nonfinite"
    NOT_LOW_PRECISION = "not-low-precision"
    CHANGED_INPUT = "changed-input"
    ACCURACY = "accuracy"
    TOO_LARGE = "too-large"
    SLOW = "slow"

    COLLAPSED_SCALER = "collapsed-scaler"
    ZERO_EPSILON = "zero-epsilon"
    STALE_CACHE = "stale-cache"
    CLIPPED_BEFORE_UNSCALING = "clipped-before-unscaling"
    UNDERFLOW = "underflow"
    LOST_UPDATES = "lost-updates"
    STUCK_STATE = "stuck-state"
    DRIFT = "drift"

    TOO_FEW_EXAMPLES = "too-few-examples"
    TOO_FEW_LABELS = "too-few-labels"
    AT_CHANCE = "at-chance"
    UNCOUNTED_WORK = "uncounted-work"
    UNMEASURED = "unmeasured"
    NOISY = "noisy"
    CHAOTIC = "chaotic"
    TOO_FEW_STEPS = "too-few-steps"
    CANNOT_FAIL = "cannot-fail"

    NO_HARDWARE = "no-hardware"
    UNAVAILABLE = "unavailable"
    NOT_TIMED = "not-timed"
    OVER_BUDGET = "over-budget"

    @property
    def verdict(self) -> Verdict:
        if self in _INCONCLUSIVE_CAUSES:
            return Verdict.INCONCLUSIVE
        if self in _SKIPPED_CAUSES:
            return Verdict.SKIPPED
        return Verdict.FAIL


_INCONCLUSIVE_CAUSES = (
    Cause.TOO_FEW_EXAMPLES,
    Cause.TOO_FEW_LABELS,
    Cause.AT_CHANCE,
    Cause.UNCOUNTED_WORK,
    Cause.UNMEASURED,
    Cause.NOISY,
    Cause.CHAOTIC,
    Cause.TOO_FEW_STEPS,
    Cause.CANNOT_FAIL,
)
_SKIPPED_CAUSES = (Cause.NO_HARDWARE, Cause.UNAVAILABLE, Cause.NOT_TIMED, Cause.OVER_BUDGET)

# The verdicts that fail a test.
RED = (Verdict.FAIL, Verdict.INCONCLUSIVE)
# The failures that keeping some modules in FP32 might fix.
DIAGNOSABLE = (Cause.ERROR, Cause.NONFINITE, Cause.ACCURACY)


@dataclass(frozen=True)
class Outcome:
    """A cause, which is None for a pass, and the evidence for it in words."""

    cause: Cause | None
    reason: str

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict if self.cause else Verdict.PASS


def worst(verdicts: Iterable[str]) -> Verdict:
    return min(map(Verdict, verdicts), key=list(Verdict).index)


def exit_status(verdicts: Iterable[str]) -> int:
    return {Verdict.FAIL: 1, Verdict.INCONCLUSIVE: 3}.get(worst(verdicts), 0)

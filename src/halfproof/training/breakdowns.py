"""The failures that leave a loop with no updates to compare, and how to fix each."""

import math
from collections.abc import Sequence

import torch

from halfproof.audit.coverage import MIN_SHARE
from halfproof.record.formatting import counted
from halfproof.record.verdicts import Cause, Outcome
from halfproof.training.errors import (
    first_gradient,
)
from halfproof.training.history import ParameterHistory, RunHistory, count_steps
from halfproof.training.wording import FP32_WEIGHTS, listed

# A healthy scaler skips steps until it has found its scale, and then seldom.
_MOST_LATE_SKIPS = 0.2  # as a share of the steps since the first that was taken
_MOST_SKIPS_IN_A_ROW = 2


def breakdown(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    """A failure that leaves no updates to compare, such as an exception or a NaN."""
    if low.nonfinite:
        return _nonfinite_weights(low, *low.nonfinite)
    if low.error:
        return _raised(low.error, low.precision)
    return (
        _collapsed_scaler(fp32, low)
        or _nonfinite_loss(fp32, low)
        or _overflowed_buffer(fp32, low)
        or _not_low_precision(low)
        or _different_steps(fp32, low)
    )


def _raised(error: Exception, precision: str) -> Outcome:
    reason = f"the loop raised {type(error).__name__}: {error}"
    if "could not create a primitive descriptor" in str(error):  # as nn.LSTM does under autocast
        reason += (
            f"\noneDNN may have no {precision} kernel for that on this CPU. Run the loop inside "
            "torch.backends.mkldnn.flags(enabled=False), and torch uses its own."
        )
    return Outcome(Cause.ERROR, reason)


def _nonfinite_weights(
    low: RunHistory, step: int, parameters: Sequence[ParameterHistory]
) -> Outcome:
    what = (
        f"{listed([each.name for each in parameters])} had a NaN or an infinity after step {step}."
    )
    parameter = next(filter(_has_zero_epsilon, parameters), None)
    if parameter:
        return Outcome(
            Cause.ZERO_EPSILON,
            f"{what}\nThe optimizer's eps of {parameter.epsilon:g} is 0 in fp16, so it divides by "
            f"zero where a gradient is small. {FP32_WEIGHTS}",
        )
    search = "the operator with torch.autograd.detect_anomaly, and keep it in FP32."
    if low.precision == "fp16":
        advice = f"Values over 65,504 overflow in fp16. Use bf16. Or: find {search}"
    else:
        advice = f"Find {search}"
    return Outcome(Cause.NONFINITE, f"{what}\n{advice}")


def _has_zero_epsilon(parameter: ParameterHistory) -> bool:
    """Whether its gradient was finite, and its optimizer's eps rounds to 0 in the state's dtype."""
    if not parameter.epsilon or not first_gradient(parameter).isfinite().all():
        return False
    dtypes = parameter.state_dtypes.values()
    return any(torch.tensor(parameter.epsilon, dtype=dtype) == 0 for dtype in dtypes)


def _collapsed_scaler(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    """Too many skipped steps, whether a GradScaler skipped them or a test in the loop did."""
    taken = set(low.taken)
    if taken and low.scales and low.scales[-1] > low.first_scale:
        return None  # it backed off only from scales that it had grown to
    due = [step_id for step_id in fp32.taken if step_id.backward_passes <= len(low.losses)]
    scale_is_below_one = bool(low.scales) and low.scales[-1] < 1
    for optimizer in {step_id.optimizer for step_id in due if step_id not in taken}:
        were_taken = [step_id in taken for step_id in due if step_id.optimizer == optimizer]
        if scale_is_below_one or _skips_too_often(were_taken):
            what = f"{were_taken.count(False)} of {len(were_taken)} steps were skipped"
            if low.scales:
                what += f", and the loss scale went from {low.scales[0]:g} to {low.scales[-1]:g}"
            fix = _fix_for_skipped_steps(fp32, low, took_any=any(were_taken))
            if low.precision == "fp16":
                fix += ", or use bf16"
            return Outcome(Cause.COLLAPSED_SCALER, f"{what}.\n{fix}.")
    return None


def _skips_too_often(were_taken: list[bool]) -> bool:
    if not any(were_taken):
        return True
    since_the_first = were_taken[were_taken.index(True) :]
    allowed = max(_MOST_SKIPS_IN_A_ROW, _MOST_LATE_SKIPS * len(since_the_first))
    skipped_at_the_end = were_taken[::-1].index(True)
    return since_the_first.count(False) > allowed or skipped_at_the_end > _MOST_SKIPS_IN_A_ROW


def _fix_for_skipped_steps(fp32: RunHistory, low: RunHistory, took_any: bool) -> str:
    bad = _first_nonfinite_loss(fp32, low)
    if bad:
        return (
            f"The loss of backward pass {bad} is not finite, which no scale can mend. "
            "Keep the operator that overflows in FP32"
        )
    if not took_any and low.scales and low.scales[-1] >= 1:
        return "The scale was still falling. Lower init_scale, or run more steps"
    return "Some gradient is not finite at any scale. Keep the operator that makes it in FP32"


def _first_nonfinite_loss(fp32: RunHistory, low: RunHistory) -> int | None:
    for number, (expected, actual) in enumerate(zip(fp32.losses, low.losses, strict=False), 1):
        if math.isfinite(expected or 0) and not math.isfinite(actual or 0):
            return number
    return None


def _nonfinite_loss(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    bad = _first_nonfinite_loss(fp32, low)
    if bad:
        return Outcome(
            Cause.NONFINITE,
            f"the loss of backward pass {bad} is not finite, and FP32's is. Skipping the step "
            "only hides that.\nKeep the operator that overflows in FP32.",
        )
    return None


def _overflowed_buffer(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    def overflowed(history: RunHistory) -> set[str]:
        return {name for name, buffer in history.buffers.items() if buffer.has_overflowed}

    names = sorted(overflowed(low) - overflowed(fp32))
    if not names:
        return None
    return Outcome(
        Cause.NONFINITE,
        f"the buffer {names[0]} took a NaN or an infinity, and FP32's did not. Training may "
        "not read it, but evaluation does.\nKeep its module in FP32.",
    )


def _not_low_precision(low: RunHistory) -> Outcome | None:
    name = low.precision
    for phase, work in low.audit.work.items():
        if work[name] < MIN_SHARE * work.total():
            others = ", ".join(other for other in work if other != name)
            return Outcome(
                Cause.NOT_LOW_PRECISION,
                f"only {work[name] / work.total():.0%} of the multiply-adds of {phase} ran in "
                f"{name}, and the rest in {others}; it takes {MIN_SHARE:.0%}.\nCheck that the "
                f"function acts on its argument, and that its framework has {name} on "
                f"{low.device}.",
            )
    if not low.audit.multiply_adds[name]:
        reason = f"the audit saw no matmul, so nothing shows that {name} ran."
        return Outcome(Cause.NOT_LOW_PRECISION, reason)
    return None


def _different_steps(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    if len(low.losses) == len(fp32.losses) and set(low.taken) <= set(fp32.taken):
        return None

    def steps(history: RunHistory) -> str:
        taken = counted(count_steps(history.taken), "step")
        return f"{taken} on {len(history.losses)} backward passes"

    return Outcome(
        Cause.DRIFT,
        f"the loop took {steps(low)}, and in FP32 {steps(fp32)}, so the two did not learn from the "
        "same batches.\nLook for a test of the loss or the clock that skips a batch or stops "
        "early.",
    )

"""The sentences about a loop's errors. Each known fault has its own, in faults.py."""

from collections import Counter
from collections.abc import Sequence

from halfproof.record.formatting import TRAINING_ERRORS, counted
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.training.allowance import JudgedError, JudgedErrors
from halfproof.training.errors import WHOLE_GRADIENT
from halfproof.training.history import RunHistory, count_steps

FP32_WEIGHTS = "Keep the weights in FP32, and lower only the arithmetic, with torch.autocast."
_MOST_NAMES = 3


def outcome(judged: JudgedErrors, low: RunHistory, causes: Sequence[Outcome]) -> Outcome:
    """A pass if there are no `causes`. Otherwise the first names the failure."""
    if judged.over:
        distance = "too far from FP32"
    elif any(each.error.size > each.limit for each in judged.by_subject.values()):
        distance = "no further from FP32 than rounding explains"
    else:
        distance = "close to FP32"
    if not judged.over and causes and causes[0].verdict == Verdict.FAIL:
        distance += ", but has a fault that grows"
    lines = [
        f"after {_steps(low)}, the loop is {distance}.",
        *_errors(judged),
        *(each.reason for each in causes),
    ]
    return Outcome(causes[0].cause if causes else None, "\n".join(lines))


def _steps(low: RunHistory) -> str:
    """Optimizers that take turns, as a GAN's do, make more steps than the loop has iterations."""
    count = count_steps(low.taken)
    by_optimizer = Counter(step_id.optimizer for step_id in low.taken)
    if count > max(by_optimizer.values(), default=0):
        return f"{count} steps shared among {len(by_optimizer)} optimizers"
    return counted(count, "step")


def _errors(judged: JudgedErrors) -> list[str]:
    """The three metrics and, if none of them is too large, the worst error that is."""
    metrics = judged.metrics
    lines = []
    for each in metrics:
        subject = TRAINING_ERRORS[each.subject.metric].capitalize()
        if each.subject.tensor:
            subject += f" ({each.subject.tensor})"
        lines.append(_sentence(subject, each))
    if judged.over and not any(each.is_over for each in metrics):
        worst = judged.over[0]
        lines.append(_sentence(f"The {worst.subject.part} of {worst.subject.tensor}", worst))
    return lines


def _sentence(subject: str, judged: JudgedError) -> str:
    error = judged.error
    words = f"{subject} has a relative error of {error.size:.3g}; the limit is {judged.limit:g}"
    if judged.is_biased:
        return f"{words}. In FP32's direction, it is {error.slope:.3g} times as long."
    if error.size > judged.limit and judged.explained_size:
        return f"{words}, and rounding explains at most {judged.explained_size:.3g}."
    return f"{words}."


def chaos(too_noisy: JudgedError | None, precision: str) -> Outcome:
    """`too_noisy` is None if the control broke down."""
    effect = "makes it break down"
    advice = "Try fewer steps, a lower learning rate, larger batches or trained weights."
    if too_noisy:
        subject = TRAINING_ERRORS[too_noisy.subject.metric]
        effect = f"moves {subject} by {too_noisy.control_size:.3g}"
    if too_noisy and too_noisy.subject == WHOLE_GRADIENT:
        advice = "Start from trained weights, or look for inputs with a large offset."
    return Outcome(
        Cause.CHAOTIC,
        f"Rounding the FP32 loop as {precision} does, and changing nothing else, {effect}. A fault "
        f"could hide in that, so this run cannot show that there is none. {advice}",
    )


def drift() -> Outcome:
    return Outcome(
        Cause.DRIFT,
        "No known fault explains that. Look for what else the function changes with the "
        "precision, such as a kernel, then keep the worst tensors' modules in FP32.",
    )


def listed(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    first = ", ".join(names[:_MOST_NAMES])
    more = len(names) - _MOST_NAMES
    return f"{first} and {more} more" if more > 0 else first

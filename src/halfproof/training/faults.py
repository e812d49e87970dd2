"""The known faults of mixed-precision training: the evidence for each, and how to fix it."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from halfproof.audit.coverage import MIN_SHARE
from halfproof.hardware.precision import type_name
from halfproof.record.formatting import counted
from halfproof.record.verdicts import Cause, Outcome
from halfproof.training.allowance import JudgedError, JudgedErrors
from halfproof.training.audit import SIXTEEN_BITS
from halfproof.training.errors import (
    COARSE_UPDATE,
    WHOLE_GRADIENT,
    WHOLE_UPDATE,
    RunErrors,
    first_gradient,
)
from halfproof.training.history import ParameterHistory, RunHistory, count_steps, norm

_MOST_NAMES = 3
# A healthy scaler skips steps until it has found its scale, and then seldom.
_MOST_LATE_SKIPS = 0.2  # as a share of the steps since the first that was taken
_MOST_SKIPS_IN_A_ROW = 2
_FEWEST_DECREASES = 20  # in FP32, for their absence to mean something
# An error lies along the weights if their cosine is this high, and this many standard errors.
_ALONG_WEIGHTS = 0.1
_STANDARD_ERRORS = 6
_FP32_WEIGHTS = "Keep the weights in FP32, and lower only the arithmetic, with torch.autocast."

_Pair = tuple[ParameterHistory, ParameterHistory]  # a parameter in FP32, and in the low precision


def breakdown(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    """A failure that leaves no updates to compare, such as an exception or a NaN."""
    if low.nonfinite:
        return _nonfinite_weights(low, *low.nonfinite)
    if low.error:
        return Outcome(Cause.ERROR, f"the loop raised {type(low.error).__name__}: {low.error}")
    return (
        _collapsed_scaler(fp32, low)
        or _nonfinite_loss(fp32, low)
        or _overflowed_buffer(fp32, low)
        or _not_low_precision(low)
        or _different_steps(fp32, low)
    )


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


def stale_cache(low: RunHistory) -> Outcome | None:
    """Autocast's cached casts outlived a step. At a small learning rate, a short run hides it."""
    stale = [parameter.name for parameter in low.parameters if parameter.is_stale]
    if not stale:
        return None
    return Outcome(
        Cause.STALE_CACHE,
        f"The forward pass kept using a {low.precision} copy of {_listed(stale)} from before "
        "the optimizer's step. Autocast keeps its casts until the outermost torch.autocast "
        "ends, even a disabled one. Open it round each forward pass, not round the loop.",
    )


def stuck_ema(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    """Copies that follow the weights in FP32 stand still. A frozen copy does so in both runs."""

    def following(history: RunHistory) -> int:
        return sum(share > 0.5 for share in history.copies_moved)

    def stuck(history: RunHistory) -> int:
        return sum(share < 0.25 for share in history.copies_moved)

    lost = min(following(fp32) - following(low), stuck(low) - stuck(fp32))
    if lost <= 0:
        return None
    return Outcome(
        Cause.LOST_UPDATES,
        "In FP32 a copy of the weights follows them, as an EMA does. Here, in "
        f"{counted(lost, 'tensor')} of that copy, most elements never moved. Keep it in FP32.",
    )


def wrong_decay(errors: RunErrors, controls: Sequence[RunErrors] = ()) -> Outcome | None:
    """The error lies along the weights. It is small at first, but every step adds to it."""
    cosine, standard_error = errors.along_weights()
    innocent = [
        _ALONG_WEIGHTS,
        _STANDARD_ERRORS * standard_error,
        abs(errors.of(WHOLE_UPDATE).cosine),  # then it is rather the steps that are wrong
        *(2 * abs(control.along_weights()[0]) for control in controls),
    ]
    if abs(cosine) <= max(innocent):
        return None
    what = f"The error lies along the weights, at a cosine of {cosine:.2f}, so they shrink"
    fix = "Apply the decay in FP32, together with the step."
    if cosine < 0:
        return Outcome(Cause.DRIFT, f"{what} faster than in FP32. {fix}")
    return Outcome(
        Cause.LOST_UPDATES, f"{what} less than in FP32, as when weight decay rounds away. {fix}"
    )


def stuck_state(fp32: RunHistory, low: RunHistory) -> Outcome | None:
    """16-bit optimizer state that cannot decay. It takes hundreds of steps to show in updates."""
    for key in dict.fromkeys(key for parameter in low.parameters for key in parameter.decreases):
        pairs = [
            (expected, actual)
            for expected, actual in zip(fp32.parameters, low.parameters, strict=True)
            if actual.state_dtypes.get(key) in SIXTEEN_BITS
        ]
        in_fp32 = sum(expected.decreases.get(key, 0) for expected, _ in pairs)
        in_low = sum(actual.decreases.get(key, 0) for _, actual in pairs)
        if in_fp32 >= _FEWEST_DECREASES and not in_low:
            names = [actual.name for _, actual in pairs]
            return Outcome(
                Cause.STUCK_STATE,
                f"The optimizer's {key} for {_listed(names)} is in "
                f"{type_name(pairs[0][1].state_dtypes[key])}, where its decay rounds away: no "
                "element ever shrank, as they do in FP32. Keep the optimizer's state in FP32, or "
                "make it decay faster, as Adam's does with a second beta of 0.95.",
            )
    return None


def explanations(fp32: RunHistory, low: RunHistory, judged: JudgedErrors) -> list[Outcome | None]:
    """The known faults that would explain the errors that nothing excuses."""
    if not judged.over:
        return []
    pairs = [
        (expected, actual)
        for expected, actual in zip(fp32.parameters, low.parameters, strict=True)
        if expected.name in judged.errors.tensors
    ]
    over = {each.subject.tensor for each in judged.over}
    suspects = [pair for pair in pairs if pair[0].name in over] or pairs
    gradient_is_off = judged.by_subject[WHOLE_GRADIENT].is_over
    return [
        _wrong_scale(low, pairs) if gradient_is_off else None,
        _underflow(low, pairs if gradient_is_off else suspects),
        _lost_updates(judged, pairs),
        _stuck_buffers(judged),
    ]


def _nonfinite_weights(
    low: RunHistory, step: int, parameters: Sequence[ParameterHistory]
) -> Outcome:
    what = (
        f"{_listed([each.name for each in parameters])} had a NaN or an infinity after step {step}."
    )
    parameter = next(filter(_has_zero_epsilon, parameters), None)
    if parameter:
        return Outcome(
            Cause.ZERO_EPSILON,
            f"{what}\nThe optimizer's eps of {parameter.epsilon:g} is 0 in fp16, so it divides by "
            f"zero where a gradient is small. {_FP32_WEIGHTS}",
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


def _wrong_scale(low: RunHistory, pairs: Sequence[_Pair]) -> Outcome | None:
    """The first gradient points the right way, but loss scaling left it the wrong length."""
    expected = [first_gradient(parameter) for parameter, _ in pairs]
    actual = [first_gradient(parameter) for _, parameter in pairs]
    expected_norm = math.hypot(*map(norm, expected))
    actual_norm = math.hypot(*map(norm, actual))
    if low.first_scale <= 1 or not expected_norm or not actual_norm:
        return None
    dot = sum(float(torch.sum(a.double() * b)) for a, b in zip(expected, actual, strict=True))
    # The bar is low, since clipping each value, and not the norm, keeps only the signs.
    is_aligned = dot / (expected_norm * actual_norm) > 0.3
    if not is_aligned:
        return None

    ratio = actual_norm / expected_norm
    size = f"The first gradient is {ratio:.3g} times FP32's"
    size += f", at a loss scale of {low.first_scale:g}."
    # Underflow shrinks a gradient too, but it does so by making elements zero.
    kept_its_elements = _count_nonzero(actual) > 0.9 * _count_nonzero(expected)
    if actual_norm < 0.9 * expected_norm and kept_its_elements:
        fix = "Call scaler.unscale_(optimizer) before you clip."
        return Outcome(Cause.CLIPPED_BEFORE_UNSCALING, f"{size} It was clipped while scaled. {fix}")
    if math.isclose(ratio, low.first_scale, rel_tol=0.1):
        fix = "Call scaler.step(optimizer), not optimizer.step()."
        return Outcome(Cause.DRIFT, f"{size} It was never unscaled. {fix}")
    return None


def _count_nonzero(tensors: Sequence[torch.Tensor]) -> int:
    return sum(int(tensor.count_nonzero()) for tensor in tensors)


def _underflow(low: RunHistory, pairs: Sequence[_Pair]) -> Outcome | None:
    if low.precision != "fp16":
        return None
    lost = []
    counts = Counter[str]()
    for expected, actual in pairs:
        true, found = first_gradient(expected), first_gradient(actual)
        nonzero = int(true.count_nonzero())
        zeroed = int(((true != 0) & (found == 0)).sum())
        typical = norm(true) / max(nonzero, 1) ** 0.5 * low.first_scale
        is_subnormal = typical < torch.finfo(torch.float16).smallest_normal
        if zeroed > nonzero / 2 or (is_subnormal and norm(found - true) > 0.05 * norm(true)):
            lost.append(actual.name)
            counts.update(nonzero=nonzero, zeroed=zeroed)
    if not lost:
        return None
    fix = "Raise the scaler's init_scale" if low.scales else "Scale the loss with a GradScaler"
    return Outcome(
        Cause.UNDERFLOW,
        f"The gradients of {_listed(lost)} are too small for fp16: "
        f"{counts['zeroed'] / max(counts['nonzero'], 1):.0%} of their elements became 0. "
        f"{fix}, or use bf16.",
    )


def _lost_updates(judged: JudgedErrors, pairs: Sequence[_Pair]) -> Outcome | None:
    """The update of weights that are kept in 16 bits is too short."""

    def is_coarse(expected: ParameterHistory, actual: ParameterHistory) -> bool:
        """Whether a step moves the weights by only a few of the gaps between their values."""
        gap = torch.finfo(actual.dtype).eps * actual.initial_norm
        return actual.dtype in SIXTEEN_BITS and norm(expected.update) < 4 * gap * expected.steps

    short = {each.subject.tensor for each in judged.over if _is_short_update(each)}
    coarse = [pair for pair in pairs if is_coarse(*pair)]
    if not short & {"", COARSE_UPDATE.tensor}:
        coarse = [pair for pair in coarse if pair[0].name in short]
    if not coarse:
        return None
    coarse.sort(key=lambda pair: -judged.errors.tensors[pair[0].name].update.bias)
    moved = _count_nonzero([expected.update for expected, _ in coarse])
    stuck = sum(int(((a.update != 0) & (b.update == 0)).sum()) for a, b in coarse)
    return Outcome(
        Cause.LOST_UPDATES,
        f"Steps are rounded away in the {type_name(coarse[0][1].dtype)} weights of "
        f"{_listed([actual.name for _, actual in coarse])}: {stuck / max(moved, 1):.0%} of their "
        f"elements never moved. {_FP32_WEIGHTS}",
    )


def _stuck_buffers(judged: JudgedErrors) -> Outcome | None:
    short = {each.subject.tensor for each in judged.over if _is_short_update(each)}
    tensors = judged.errors.tensors.items()
    names = [name for name, each in tensors if name in short and each.is_buffer and each.is_16_bit]
    if not names:
        return None
    return Outcome(
        Cause.LOST_UPDATES,
        f"Changes are rounded away in the 16-bit buffers of {_listed(names)}. Training may not "
        "read them, but evaluation does. Keep their modules in FP32.",
    )


def _is_short_update(judged: JudgedError) -> bool:
    return judged.subject.part == "update" and judged.is_biased and judged.error.cosine < 0


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMES])
    more = len(names) - _MOST_NAMES
    return f"{listed} and {more} more" if more > 0 else listed

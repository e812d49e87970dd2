"""The known faults of a loop that runs to its end: the evidence for each, and how to fix it."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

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
from halfproof.training.history import ParameterHistory, RunHistory, norm
from halfproof.training.wording import FP32_WEIGHTS, listed

_FEWEST_DECREASES = 20  # in FP32, for their absence to mean something
# An error lies along the weights if their cosine is this high, and this many standard errors.
_ALONG_WEIGHTS = 0.1
_STANDARD_ERRORS = 6

_Pair = tuple[ParameterHistory, ParameterHistory]  # a parameter in FP32, and in the low precision


def stale_cache(low: RunHistory) -> Outcome | None:
    """Autocast's cached casts outlived a step. At a small learning rate, a short run hides it."""
    stale = [parameter.name for parameter in low.parameters if parameter.is_stale]
    if not stale:
        return None
    return Outcome(
        Cause.STALE_CACHE,
        f"The forward pass kept using a {low.precision} copy of {listed(stale)} from before "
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
        f"{counted(lost, 'tensor')} of that copy, most elements stand still. Keep it in FP32.",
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
                f"The optimizer's {key} for {listed(names)} is in "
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
        f"The gradients of {listed(lost)} are too small for fp16: "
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
        f"{listed([actual.name for _, actual in coarse])}: {stuck / max(moved, 1):.0%} of the "
        f"elements that moved in FP32 ended where they began. {FP32_WEIGHTS}",
    )


def _stuck_buffers(judged: JudgedErrors) -> Outcome | None:
    short = {each.subject.tensor for each in judged.over if _is_short_update(each)}
    tensors = judged.errors.tensors.items()
    names = [name for name, each in tensors if name in short and each.is_buffer and each.is_16_bit]
    if not names:
        return None
    return Outcome(
        Cause.LOST_UPDATES,
        f"Changes are rounded away in the 16-bit buffers of {listed(names)}. Training may not "
        "read them, but evaluation does. Keep their modules in FP32.",
    )


def _is_short_update(judged: JudgedError) -> bool:
    return judged.subject.part == "update" and judged.is_biased and judged.error.cosine < 0

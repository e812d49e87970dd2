"""Checks a training loop and makes its row, for pytest, the command and the library."""

import math
import shlex
from dataclasses import replace
from typing import Any

from halfproof.candidates import DEFAULT_BACKEND
from halfproof.check.gate import Policy
from halfproof.check.reproduce import address_of
from halfproof.errors import UsageError
from halfproof.record.limits import TRAINING_LIMITS, TrainingLimits
from halfproof.record.rows import TRAINING, Loss, Score, TensorError, TrainingResult
from halfproof.training import ranks
from halfproof.training.allowance import JudgedErrors
from halfproof.training.history import RunHistory, count_steps
from halfproof.training.judge import JudgedRuns, judge
from halfproof.training.loop import TRAINED_PRECISIONS, Training
from halfproof.training.runs import require_a_baseline, run
from halfproof.training.timing import step_time

_MOST_LOSSES = 200
_MOST_TENSORS = 200


def check_training(
    training: Training,
    precision: str,
    *,
    max_update_error: float = TrainingLimits.max_update_error,
    max_tensor_error: float = TrainingLimits.max_tensor_error,
    max_gradient_error: float = TrainingLimits.max_gradient_error,
) -> TrainingResult:
    """Runs the loop in FP32 and in `precision`, from the same seeds, and compares the updates."""
    limits = TrainingLimits(max_update_error, max_tensor_error, max_gradient_error)
    return gate_training(training, precision, limits, Policy())


def gate_training(
    training: Training,
    precision: str,
    limits: TrainingLimits,
    policy: Policy,
    *,
    timed: bool = True,
) -> TrainingResult:
    if not isinstance(training, Training):
        raise UsageError(f"Expected an hp.Training, not a {type(training).__name__}.")
    if precision not in TRAINED_PRECISIONS:
        raise UsageError(f"A training is checked in bf16 or fp16, not {precision!r}.")
    fp32 = run(training, "fp32")
    require_a_baseline(training.name, fp32)
    if fp32.ranks < policy.shard.ranks:
        raise UsageError(
            f"{training.name}: the loop forms no process group, so its ranks have nothing to "
            "share. Call torch.distributed.init_process_group, or start it without torchrun."
        )
    low = run(training, precision, fp32)

    names = {
        "case": training.name,
        "precision": precision,
        "backend": DEFAULT_BACKEND,
        "device": fp32.device,
    }
    settings = {name: policy.settings.limit(key, names) for key, name in TRAINING_LIMITS.items()}
    given = {name: limit for name, limit in settings.items() if limit}
    limits = replace(limits, **{**given, **policy.training_limits})
    result = TrainingResult(
        **{**names, **_fields(judge(training, fp32, low, limits))},
        mode=TRAINING,
        step_time=step_time(fp32, low) if timed else None,
        reproduce=_reproduction(training, precision, limits, policy),
    )
    return policy.apply_to(result)


def _fields(judged: JudgedRuns) -> dict[str, Any]:
    outcome = judged.outcome
    low = judged.low
    work = low.audit.multiply_adds
    fields: dict[str, Any] = {
        "verdict": outcome.verdict,
        "cause": outcome.cause,
        "reason": outcome.reason,
        "steps": count_steps([*judged.fp32.steps, *low.steps]),
        "skipped_steps": _skipped_steps(judged.fp32, low),
        "losses": _losses(judged),
    }
    if work.total():
        fields["low_precision_share"] = work[low.precision] / work.total()
        fields["audit"] = {
            "multiply_adds": dict(work),
            "kept_in_fp32": 0,
            "unknown_operators": sorted(low.audit.unknown),
            "uncounted": {},
            "skipped_layers": [],
        }
    if judged.errors:
        fields["metrics"] = _metrics(judged.errors)
        fields["tensors"] = _worst_tensors(judged.errors)
        fields["left_out"] = judged.errors.errors.left_out[:_MOST_TENSORS]
    return fields


def _metrics(judged: JudgedErrors) -> dict[str, Score]:
    """An error that rounding excused has, as its `limit`, the most that rounding explains."""
    scores = {}
    for each in judged.metrics:
        limit = each.limit
        if each.error.size > limit and not each.is_over and math.isfinite(each.explained_size):
            limit = each.explained_size
        scores[each.subject.metric] = Score(
            0.0, each.error.size, None, limit=limit, higher_is_better=False
        )
    return scores


def _worst_tensors(judged: JudgedErrors) -> tuple[TensorError, ...]:
    tensors = [
        TensorError(name, each.update.size, each.gradient.size)
        for name, each in judged.errors.tensors.items()
    ]
    return tuple(sorted(tensors, key=lambda each: -each.update_error)[:_MOST_TENSORS])


def _skipped_steps(fp32: RunHistory, low: RunHistory) -> int:
    if low.error:
        return 0
    due = {step_id for step_id in fp32.steps if step_id.backward_passes <= len(low.losses)}
    return count_steps(list(due - set(low.taken)))


def _losses(judged: JudgedRuns) -> tuple[Loss, ...]:
    pairs = enumerate(zip(judged.fp32.losses, judged.low.losses, strict=False), 1)
    seen = [
        Loss(number, expected, actual)
        for number, (expected, actual) in pairs
        if expected is not None and actual is not None
    ]
    if not seen:
        return ()
    looks_scaled = abs(seen[0].value) > 1.5 * abs(seen[0].fp32) > 0
    if looks_scaled and not judged.low.scales:
        return ()  # a loop that scales the loss by hand never shows it unscaled
    return tuple(seen[:: math.ceil(len(seen) / _MOST_LOSSES)])


def _reproduction(
    training: Training, precision: str, limits: TrainingLimits, policy: Policy
) -> str:
    address = next(iter(policy.model_arguments), None) or address_of(training)
    if address:
        words = ["halfproof", "check", address, "--precision", precision]
        if ranks.count() > 1:
            words = ["torchrun", "--nproc-per-node", str(ranks.count()), "-m", *words]
        for option, name in TRAINING_LIMITS.items():
            words += [f"--{option}", str(getattr(limits, name))]
        return shlex.join(words)
    keywords = "".join(f", {name}={limit!r}" for name, limit in vars(limits).items())
    return f"hp.check_training(training, {precision!r}{keywords})"

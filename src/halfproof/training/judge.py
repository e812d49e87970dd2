"""The verdict on a training loop.

The user's function runs once in each precision, and again only to settle a doubt: with the same
random numbers, with the same steps skipped, unchanged to see that FP32 repeats, and as a control to
see how far rounding alone moves it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch

from halfproof.errors import UsageError
from halfproof.record.limits import TrainingLimits
from halfproof.record.verdicts import Cause, Outcome
from halfproof.training import faults, ranks, wording
from halfproof.training.allowance import JudgedErrors, judge_errors
from halfproof.training.breakdowns import breakdown
from halfproof.training.control import Control
from halfproof.training.errors import WHOLE_UPDATE, RunErrors, errors_between
from halfproof.training.history import RunHistory
from halfproof.training.loop import Training
from halfproof.training.replay import Replay
from halfproof.training.runs import how_models_differ, run

_FEWEST_STEPS = 2  # the second is the first to use weights that the loop has changed
_UNSTEADY_SHARE = 0.5  # of a limit, from which FP32 against itself is too unsteady to judge by
_MOST_CONTROLS = 3  # one may be quiet by luck, since a single ReLU that flips can move a whole run


@dataclass(frozen=True)
class JudgedRuns:
    """An outcome, and the two runs that it is about, which may be reruns."""

    outcome: Outcome
    fp32: RunHistory
    low: RunHistory
    errors: JudgedErrors | None = None


def judge(
    training: Training, fp32: RunHistory, low: RunHistory, limits: TrainingLimits
) -> JudgedRuns:
    """Judges the two runs. To save memory, it empties `parameters` in any run that it replaces."""
    if any(ranks.gather(bool(low.error))):
        return _judge(training, fp32, low, limits, rng_operators=())
    if any(ranks.gather(not low.audit.work)):  # the compiler may have generated every matmul
        with torch.compiler.set_stance("force_eager"):
            low.audit.work = run(training, low.precision, fp32).audit.work

    audit = low.audit
    rng_operators = set().union(*ranks.gather(audit.rng_operators))
    if not rng_operators or _agree(fp32, low, limits):
        return _judge(training, fp32, low, limits, rng_operators=())
    # Other dropout masks, noise or initial weights would hide the precision's part in a difference.
    fp32.parameters.clear()
    low.parameters.clear()
    fp32 = run(training, "fp32", rng_operators=rng_operators)
    low = run(training, low.precision, fp32, rng_operators=rng_operators)
    low.audit = audit  # of the loop as it ships
    return _judge(training, fp32, low, limits, rng_operators)


def _agree(fp32: RunHistory, low: RunHistory, limits: TrainingLimits) -> bool:
    if ranks.first([how_models_differ(fp32, low)]):
        return False
    return not judge_errors(errors_between(fp32, low), limits).over


def _judge(
    training: Training,
    fp32: RunHistory,
    low: RunHistory,
    limits: TrainingLimits,
    rng_operators: Collection[str],
) -> JudgedRuns:
    with ranks.refusing_together():
        difference = how_models_differ(fp32, low) if low.steps and not low.error else None
        if difference:
            raise UsageError(f"{training.name}: the function builds different models: {difference}")
    failures = ranks.first([breakdown(fp32, low)])
    if failures:
        return JudgedRuns(failures[0], fp32, low)

    stuck_ema = faults.stuck_ema(fp32, low)  # before any rerun, which looks for no EMA
    replay = Replay.of(fp32, low)
    rerun_fp32 = partial(run, training, "fp32", fp32, rng_operators=rng_operators)
    if any(ranks.gather(bool(replay.skipped or replay.rng_states))):
        rerun_fp32 = partial(rerun_fp32, replay=replay)
        replayed = rerun_fp32()
        fp32.parameters[:] = replayed.parameters  # frees the first run's tensors
        fp32 = replayed

    errors = errors_between(fp32, low)
    judged = judge_errors(errors, limits)
    # These fail a loop even within its limits, since they take a long run to show in the updates.
    stale = ranks.first([faults.stale_cache(low)])
    stuck = ranks.first([faults.stuck_state(fp32, low), stuck_ema])
    if stale or not (judged.over or faults.wrong_decay(errors)):
        causes = stale + stuck
    else:
        unrepeatable = _unrepeatable(_errors_of_rerun(fp32, rerun_fp32), limits)
        if unrepeatable:
            return JudgedRuns(unrepeatable, fp32, low)
        judged, causes = _against_controls(fp32, low, errors, limits, rerun_fp32, stuck)
    outcome = wording.outcome(judged, low, causes or _too_few_steps(low))
    return JudgedRuns(outcome, fp32, low, judged)


def _against_controls(
    fp32: RunHistory,
    low: RunHistory,
    errors: RunErrors,
    limits: TrainingLimits,
    rerun_fp32: Callable[..., RunHistory],
    stuck: list[Outcome],
) -> tuple[JudgedErrors, list[Outcome]]:
    """Judges `errors` by what rounding explains, and gives the causes of a failure, if any."""
    controls = []
    for attempt in range(_MOST_CONTROLS):
        control = _errors_of_rerun(fp32, partial(rerun_fp32, control=Control(low, errors, attempt)))
        if control:
            controls.append(control)
        judged = judge_errors(errors, limits, controls)
        explanations = faults.explanations(fp32, low, judged)
        known_faults = ranks.first([*explanations, *stuck, faults.wrong_decay(errors, controls)])
        if known_faults:
            return judged, known_faults
        if not control:
            return judged, [wording.chaos(None, low.precision)]
        # However the run went on, it cannot have changed the first gradient.
        gradient_is_over = any(each.subject.part == "first gradient" for each in judged.over)
        too_noisy = judged.too_noisy()
        if too_noisy and not gradient_is_over:
            return judged, [wording.chaos(too_noisy, low.precision)]
        if not judged.over:
            return judged, []
    return judged, [wording.drift()]


def _too_few_steps(low: RunHistory) -> list[Outcome]:
    if max(ranks.gather(max(each.steps for each in low.parameters))) >= _FEWEST_STEPS:
        return []
    reason = "One step cannot show whether the next uses the new weights. Run a few dozen."
    return [Outcome(Cause.TOO_FEW_STEPS, reason)]


def _errors_of_rerun(fp32: RunHistory, rerun_fp32: Callable[[], RunHistory]) -> RunErrors | None:
    """The rerun's errors, or None if it broke down or trained other tensors."""

    def shapes(history: RunHistory) -> list[tuple[int, ...]]:
        return [parameter.update.shape for parameter in history.parameters]

    rerun = rerun_fp32()
    if any(ranks.gather(bool(rerun.error or rerun.nonfinite) or shapes(fp32) != shapes(rerun))):
        return None
    errors = errors_between(fp32, rerun)
    return errors if errors.tensors else None


def _unrepeatable(errors: RunErrors | None, limits: TrainingLimits) -> Outcome | None:
    # Not equality: a GPU's atomic sums differ between runs, by far less than would matter.
    halved = TrainingLimits(*(limit * _UNSTEADY_SHARE for limit in vars(limits).values()))
    if errors and not judge_errors(errors, halved).over:
        return None
    apart = f" by {errors.of(WHOLE_UPDATE).size:.3g} in the whole model's update" if errors else ""
    return Outcome(
        Cause.NONDETERMINISTIC,
        f"two FP32 runs differ{apart}, so no change can be put down to precision.\nLook for a "
        "random generator with no seed, data that is used up, or state kept between calls.",
    )

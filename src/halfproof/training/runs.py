"""Calls the user's function, and refuses runs that cannot be compared."""

from collections.abc import Collection
from contextlib import ExitStack
from traceback import clear_frames

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.hardware.precision import PRECISIONS
from halfproof.training import ranks
from halfproof.training.control import Control
from halfproof.training.errors import resolution
from halfproof.training.history import ParameterHistory, RunHistory, norm
from halfproof.training.loop import Training, clean_start
from halfproof.training.replay import Replay
from halfproof.training.rng import rng_in_fp32
from halfproof.training.watcher import Watcher


def run(
    training: Training,
    precision: str,
    fp32: RunHistory | None = None,
    *,
    replay: Replay | None = None,
    rng_operators: Collection[str] = (),
    control: Control | None = None,
) -> RunHistory:
    """Calls the user's function once, and returns what happened.

    `fp32` is the first run, if this is a later one. `rng_operators` are made to draw in FP32.
    """
    with ExitStack() as stack:
        stack.enter_context(clean_start(training.seed))
        if rng_operators:
            stack.enter_context(rng_in_fp32(rng_operators))
        if control:
            stack.enter_context(control)
        watcher = Watcher(precision, fp32, replay, control)
        stack.enter_context(watcher.watching())
        try:
            training.train(precision)
        except Exception as error:
            clear_frames(error.__traceback__)  # they hold the model
            watcher.history.error = error
    history = watcher.finish()

    if history.ranks > ranks.count():
        raise UsageError(
            f"{training.name}: the function destroys its process group, which the ranks need to "
            "reach one verdict. Form the group once, outside the function."
        )
    ranks.wait_for_the_others(training.name, history.error)
    with ranks.refusing_together():
        if history.error and precision == "fp32" and not control:
            raised = f"{type(history.error).__name__}: {history.error}"
            message = f"{training.name}: in FP32, the loop raised {raised}"
            raise UsageError(message) from history.error
    return history


def require_a_baseline(name: str, fp32: RunHistory) -> None:
    with ranks.refusing_together():
        _require_true_fp32(name, fp32)
    if not any(ranks.gather(any(map(_has_learnt, fp32.parameters)))):
        raise UsageError(
            f"{name}: in FP32 no weight moved by more than rounding, so there is no update to "
            "compare. Look for a learning rate that is 0 or still warming up, or no gradients."
        )


def _has_learnt(parameter: ParameterHistory) -> bool:
    has_moved = norm(parameter.update) > 100 * resolution(parameter)
    return has_moved and parameter.first_gradient is not None


def _require_true_fp32(name: str, fp32: RunHistory) -> None:
    if not fp32.taken:
        raise UsageError(
            f"{name}: the function took no optimizer step. It must call step() on a "
            "torch.optim.Optimizer, in this process."
        )
    work = fp32.audit.multiply_adds
    low = work["bf16"] + work["fp16"]
    if low:
        raise UsageError(
            f'{name}: the baseline must be true FP32, but when called with "fp32" the function '
            f"runs {low / work.total():.0%} of its multiply-adds in 16 bits."
        )
    narrow = next(
        (parameter for parameter in fp32.parameters if parameter.dtype.itemsize < 4), None
    )
    if narrow:
        raise UsageError(
            f'{name}: the baseline must be true FP32, but when called with "fp32" the function '
            f"keeps {narrow.name} in {narrow.dtype}."
        )
    if fp32.nonfinite:
        step, parameters = fp32.nonfinite
        raise UsageError(
            f"{name}: in FP32 itself, {parameters[0].name} is not finite after step {step}. "
            "Fix that first."
        )


def how_models_differ(fp32: RunHistory, other: RunHistory) -> str | None:
    if len(fp32.parameters) != len(other.parameters):
        return (
            f"it trains {len(fp32.parameters)} tensors in FP32, and {len(other.parameters)} in "
            f"{other.precision}."
        )
    pairs = list(zip(fp32.parameters, other.parameters, strict=True))
    for expected, actual in pairs:
        if expected.update.shape != actual.update.shape:
            shapes = f"{list(expected.update.shape)}, and then {list(actual.update.shape)}"
            return f"{expected.name} is {shapes}."
    for expected, actual in pairs:
        if not _starts_alike(expected, actual, PRECISIONS[other.precision].dtype):
            return (
                f"{expected.name} starts from other values in the {other.precision} run. Build "
                "the model inside the function, from torch's own seed or a fixed one, or load the "
                "same weights each time. One that is kept between calls is already trained."
            )
    return None


def _starts_alike(expected: ParameterHistory, actual: ParameterHistory, dtype: torch.dtype) -> bool:
    """Whether the two start from the same weights, but for rounding to `dtype`.

    Being close is not enough: a model that was kept between calls starts where FP32's run ended,
    which may be nearer than 16 bits resolve.
    """

    def starts_at(weights: Tensor) -> bool:
        return any(actual.start.equal(x.to(actual.start)) for x in (weights, weights.to(dtype)))

    is_close = norm(actual.start - expected.start) <= 2 * torch.finfo(dtype).eps * norm(
        expected.start
    )
    return starts_at(expected.start) or (is_close and not starts_at(expected.end))

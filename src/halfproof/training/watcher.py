"""Watches whatever optimizers a function steps, through torch's global hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from numbers import Real
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes

from halfproof.training import ranks
from halfproof.training.audit import LAST_STEP, StepAudit
from halfproof.training.control import Control
from halfproof.training.ema import CopySearch
from halfproof.training.history import (
    BufferHistory,
    OptimizerStep,
    ParameterHistory,
    RunHistory,
    StepId,
    copy_of,
    count_steps,
    plain_tensors,
    sample_of,
)
from halfproof.training.models import TrainedModels
from halfproof.training.replay import Replay
from halfproof.training.rng import rng_state, set_rng_state
from halfproof.training.timing import StepTimer

_AUDITED_STEPS = 3
_STEPS_OF_STATE = 8  # in which an optimizer's state is watched


class Watcher:
    """Records the `RunHistory` of whatever runs inside `watching()`.

    A wrapped optimizer may fire the hooks twice for one step. That step is recorded once.
    """

    def __init__(
        self,
        precision: str,
        fp32: RunHistory | None = None,
        replay: Replay | None = None,
        control: Control | None = None,
    ) -> None:
        """`fp32` is the first run, if this is a later one."""
        self.history = RunHistory(precision)
        self._fp32 = fp32
        self._replay = replay or Replay()
        self._control = control
        self._audit = StepAudit(self._steps_of)
        self._stopwatch = StepTimer()
        self._models = TrainedModels()
        self._positions: dict[Tensor, int] = {}  # of each parameter in `history.parameters`
        self._stepped_at: dict[Tensor, StepId] = {}
        self._states: dict[tuple[int, str], Tensor] = {}  # samples, after the last step
        self._undo: list[ExitStack] = []  # for each step that has begun
        is_fp32_rerun = fp32 is not None and precision == "fp32"
        self._copies = None if is_fp32_rerun else CopySearch()
        self._next_search = 2  # the number of backward passes at which to look for copies
        self._unscaled_loss: Tensor | None = None
        self._is_counting = True  # whether a backward pass is one of the loop's own
        self._is_timing = False

        # The last step is audited too, in case a loop leaves the precision partway.
        self._next_to_last_pass = None
        if fp32 and precision != "fp32":
            passes = sorted({step_id.backward_passes for step_id in fp32.steps})
            if len(passes) > 1:
                self._next_to_last_pass = passes[-2]

    @contextmanager
    def watching(self) -> Iterator[None]:
        spies: list[tuple[object, str, Callable[..., Any]]] = [
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaler_step),
        ]
        with ExitStack() as stack:
            # A loop may compile its step, and the hooks must not be traced with it.
            stack.enter_context(register_optimizer_step_pre_hook(_eager(self._before_step)))
            stack.enter_context(register_optimizer_step_post_hook(_eager(self._after_step)))
            for owner, name, spy in spies:
                stack.enter_context(patch.object(owner, name, _spied(getattr(owner, name), spy)))
            stack.callback(self._audit.stop)
            self._audit.start()
            yield

    def finish(self) -> RunHistory:
        history = self.history
        history.audit = self._audit.log
        parameters = list(self._positions)
        names = self._models.names_of(parameters)
        if self._fp32:  # a framework may wrap the model in one precision only
            known = [tracked.name for tracked in self._fp32.parameters[: len(names)]]
            names[: len(known)] = known
        for parameter, tracked, name in zip(parameters, history.parameters, names, strict=True):
            tracked.name = name
            tracked.is_stale = id(parameter) in history.audit.stale
            tracked.finish()
        return history

    def _backward(
        self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_counting:
            return backward(tensors, *args, **kwargs)
        with self._unobserved():
            loss = tensors if self._unscaled_loss is None else self._unscaled_loss
            is_scalar = isinstance(loss, Tensor) and loss.numel() == 1
            self.history.losses.append(float(loss.detach()) if is_scalar else None)
            self._unscaled_loss = None
        with self._uncounted():  # a checkpoint runs one pass inside another
            return backward(tensors, *args, **kwargs)

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and isinstance(outputs, Tensor):
            with self._unobserved():
                self._unscaled_loss = outputs.detach()
                self.history.scales.append(scaler.get_scale())
        return scale(scaler, outputs)

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """Records a step that the scaler skips, for which no optimizer hook fires."""
        self._count_unseen_pass(optimizer)
        returned = step(scaler, optimizer, *args, **kwargs)
        with self._unobserved():
            step_id = self._step_id(optimizer)
            if step_id and step_id not in self.history.steps:
                self._record_step(step_id, optimizer, is_taken=False)
        return returned

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        undo = ExitStack()
        self._undo.append(undo)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._count_unseen_pass(optimizer)
            self._record_gradients(optimizer, undo)
            return None
        is_first = True

        def watched() -> Any:
            nonlocal is_first
            if not is_first:  # a line search, which takes more calls in one run than in another
                with self._uncounted():
                    return closure()
            loss = closure()
            is_first = False
            self._record_gradients(optimizer, undo)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    def _count_unseen_pass(self, optimizer: Optimizer) -> None:
        """Counts a pass for a step with no `backward` before it, as when autograd.grad is used."""
        with self._unobserved():
            step_id = self._step_id(optimizer)
        if step_id is not None and (step_id in self.history.steps or not self.history.losses):
            self.history.losses.append(None)

    def _record_gradients(self, optimizer: Optimizer, undo: ExitStack) -> None:
        with self._unobserved():
            step_id = self._step_id(optimizer)
            if step_id is None or _overflowed(optimizer):
                return
            self._record_buffers()
            self._record_copies(step_id)
            self._replay.apply(step_id, optimizer, undo)
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
            for group, parameter, tracked in self._with_gradients(optimizer):
                tracked.record_gradient(parameter.grad, 1.0 if scale is None else float(scale))
                tracked.epsilon = group["eps"] if isinstance(group.get("eps"), Real) else None

    def _record_buffers(self) -> None:
        for buffer, name in self._models.buffers().items():
            if name not in self.history.buffers:
                start = sample_of(buffer)
                self.history.buffers[name] = BufferHistory(buffer.dtype, start, start)
            self.history.buffers[name].record(buffer)

    def _record_copies(self, step_id: StepId) -> None:
        # This is called before a step, when an EMA has caught up with the previous one. The search
        # reads the whole heap, so it is made ever less often.
        if self._copies and step_id.backward_passes >= self._next_search:
            self._next_search = step_id.backward_passes * 3 // 2
            weights = dict(zip(self._positions, self.history.parameters, strict=True))
            self.history.copies_moved = self._copies.shares_moved(weights)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        with self._undo.pop(), self._unobserved():
            step_id = self._step_id(optimizer)
            if step_id is None:
                return
            is_taken = not _overflowed(optimizer) and step_id not in self._replay.skipped
            if is_taken:
                self._record_weights(optimizer, step_id)
            if step_id in self._replay.rng_states:
                set_rng_state(self._replay.rng_states[step_id], self.history.device)
            self._record_step(step_id, optimizer, is_taken)
        if step_id.backward_passes == self._next_to_last_pass:
            self._audit.start(LAST_STEP)
        elif self._audit.is_on and count_steps(self.history.taken) >= _AUDITED_STEPS:
            self._audit.stop()
        self._is_timing = not self._audit.is_on

    def _record_weights(self, optimizer: Optimizer, step_id: StepId) -> None:
        # This is done after each step, since a function may end by loading or casting the model.
        history = self.history
        nonfinite = []
        for _, parameter, tracked in self._tracked(optimizer):
            state = getattr(optimizer, "state", {}).get(parameter, {})
            if self._control:
                self._control.round_weight(self._positions[parameter], parameter)
            tracked.update = copy_of(parameter)
            tracked.record_remainders(state)
            if not tracked.update.isfinite().all():
                nonfinite.append(tracked)
            if tracked.peak_gradient is not None and self._stepped_at.get(parameter) != step_id:
                self._stepped_at[parameter] = step_id
                tracked.steps += 1
                if tracked.steps <= _STEPS_OF_STATE:
                    self._record_state(tracked, state)
        if nonfinite and not history.nonfinite:
            history.nonfinite = count_steps([*history.steps, step_id]), nonfinite

    def _record_state(self, tracked: ParameterHistory, state: dict[str, Any]) -> None:
        for key, value in plain_tensors(state).items():
            now = sample_of(value).abs()
            before = self._states.get((id(tracked), key))
            if before is not None and before.shape == now.shape:
                tracked.decreases[key] = tracked.decreases.get(key, 0) + int((now < before).sum())
            self._states[id(tracked), key] = now
            tracked.state_dtypes[key] = value.dtype

    def _record_step(self, step_id: StepId, optimizer: Optimizer, is_taken: bool) -> None:
        history = self.history
        seconds = self._stopwatch.lap()
        if is_taken and history.scales and not history.taken:
            history.first_scale = history.scales[-1]
        schedule = list(map(_hyperparameters, optimizer.param_groups))
        history.steps[step_id] = OptimizerStep(is_taken, schedule, rng_state(history.device))
        history.ranks = ranks.count()
        if is_taken and self._is_timing:
            passes = step_id.backward_passes
            history.seconds[passes] = history.seconds.get(passes, 0.0) + seconds

    def _step_id(self, optimizer: Optimizer) -> StepId | None:
        """The id of the step that the optimizer is at, or None if all its parameters are frozen.

        Any of its parameters that are new are tracked from here on.
        """
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                is_trained = parameter.requires_grad or parameter.grad is not None
                if is_trained and parameter not in self._positions:
                    self._track(parameter)
        self._models.find(list(self._positions))
        first = next((self._positions[each] for _, each, _ in self._tracked(optimizer)), None)
        return None if first is None else StepId(len(self.history.losses), first)

    def _track(self, parameter: Tensor) -> None:
        position = self._positions[parameter] = len(self.history.parameters)
        tracked = ParameterHistory.of(parameter)
        if self._fp32 and position < len(self._fp32.parameters):
            tracked.first_gradient_step = self._fp32.parameters[position].first_gradient_step
        self.history.parameters.append(tracked)
        if self._stopwatch.device in (None, "cpu"):
            self._stopwatch.device = self.history.device = str(parameter.device)

    def _tracked(
        self, optimizer: Optimizer
    ) -> Iterator[tuple[dict[str, Any], Any, ParameterHistory]]:
        for group in optimizer.param_groups:
            for parameter in filter(self._positions.__contains__, group["params"]):
                yield group, parameter, self.history.parameters[self._positions[parameter]]

    def _with_gradients(
        self, optimizer: Optimizer
    ) -> Iterator[tuple[dict[str, Any], Any, ParameterHistory]]:
        return (each for each in self._tracked(optimizer) if each[1].grad is not None)

    def _steps_of(self, parameter: Tensor) -> int:
        position = self._positions.get(parameter)
        return 0 if position is None else self.history.parameters[position].steps

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        """For the watcher's own work, which is neither timed nor audited."""
        with self._stopwatch.paused(), _disable_current_modes(), torch.no_grad():
            yield

    @contextmanager
    def _uncounted(self) -> Iterator[None]:
        with patch.object(self, "_is_counting", False):
            yield


_eager = torch.compiler.disable


def _spied(original: Callable[..., Any], spy: Callable[..., Any]) -> Callable[..., Any]:
    call = _eager(partial(spy, original))
    return wraps(original)(lambda *args, **kwargs: call(*args, **kwargs))


def _overflowed(optimizer: Optimizer) -> bool:
    """Whether the scaler told a fused optimizer of an overflow, so that it skips the step."""
    return bool(getattr(optimizer, "found_inf", False))


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's learning rate, betas and other such numbers."""

    def is_number(value: object) -> bool:
        return isinstance(value, float) or (isinstance(value, tuple) and all(map(is_number, value)))

    return {key: value for key, value in group.items() if is_number(value)}

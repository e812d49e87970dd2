"""Makes a rerun in FP32 follow the low precision's run, wherever that differed with no fault."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfproof.training.history import RunHistory, StepId


@dataclass(frozen=True)
class Replay:
    """The steps that the low precision skipped, and the random numbers that it went on with.

    FP32 must not learn from a batch that a GradScaler skipped. And stochastic rounding draws
    numbers that FP32 does not, after which the two would pick other batches and dropout masks.
    """

    skipped: frozenset[StepId] = frozenset()
    schedules: dict[StepId, list[dict[str, Any]]] = field(default_factory=dict)
    rng_states: dict[StepId, Tensor] = field(default_factory=dict)  # after each step

    @classmethod
    def of(cls, fp32: RunHistory, low: RunHistory) -> "Replay":
        # Accelerate also holds the learning-rate schedule back for a skipped step. FP32 follows
        # that, and no other difference between the two schedules.
        schedules = {}
        taken = low.taken
        for optimizer in {step_id.optimizer for step_id in taken}:
            planned = (
                step for step_id, step in fp32.steps.items() if step_id.optimizer == optimizer
            )
            step_ids = (step_id for step_id in taken if step_id.optimizer == optimizer)
            for step_id, step in zip(step_ids, planned, strict=False):
                if low.steps[step_id].schedule == step.schedule:
                    schedules[step_id] = step.schedule

        rng_states = {step_id: step.rng_state for step_id, step in low.steps.items()}
        shared = rng_states.keys() & fp32.steps.keys()
        if all(rng_states[step_id].equal(fp32.steps[step_id].rng_state) for step_id in shared):
            rng_states = {}
        return cls(frozenset(fp32.taken) - frozenset(taken), schedules, rng_states)

    def apply(self, step_id: StepId, optimizer: Optimizer, undo: ExitStack) -> None:
        """Call it just before the step. Closing `undo` puts the optimizer back as it was."""
        if step_id in self.skipped:
            # An optimizer passes over a parameter that has no gradient.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    undo.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
        schedule = self.schedules.get(step_id, ())
        for group, wanted in zip(optimizer.param_groups, schedule, strict=False):
            undo.callback(group.update, {key: group[key] for key in wanted})
            group.update(wanted)

"""Tries a kernel on every variation of its inputs, and gives the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from halfproof.candidates.configuration import Configuration
from halfproof.errors import UsageError
from halfproof.hardware.machine import DTYPES
from halfproof.operators.budget import Budget
from halfproof.operators.compiling import always_compiled
from halfproof.operators.kernel.calls import Inputs, NoReferenceError
from halfproof.operators.kernel.cost import refusal
from halfproof.operators.kernel.kernel import Kernel
from halfproof.operators.kernel.speed import time_kernel
from halfproof.operators.kernel.tolerance import LIMIT, Size, is_random, true_sizes
from halfproof.operators.kernel.trial import Trial, run_trial
from halfproof.operators.kernel.variations import UPSTREAM, Operand, Variation, values_of
from halfproof.operators.speed import OpOutcome, with_speed
from halfproof.record.formatting import counted
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome
from halfproof.tensors import tensors_in


def check_kernel(
    kernel: Kernel,
    configuration: Configuration,
    budget: Budget,
    timed: bool,
    min_speedup: float | None,
) -> OpOutcome:
    try:
        outcome, evidence = _Check(kernel, configuration).run(budget)
    except NoReferenceError as error:
        raise UsageError(f"{kernel.name}: {error}") from error
    if outcome.cause or not timed:
        return outcome, evidence
    speed = time_kernel(kernel, configuration, budget.seconds, min_speedup)
    return with_speed((outcome, evidence), speed)


class _Check:
    """One kernel's trials at one precision."""

    def __init__(self, kernel: Kernel, configuration: Configuration) -> None:
        self.kernel = kernel
        self.precision = configuration.precision
        self.dtype = DTYPES[configuration.precision]
        self.device = torch.device(configuration.device)
        self._usual_sizes: dict[float, dict[str, Size]] = {}

    def run(self, budget: Budget) -> OpOutcome:
        if over_budget := refusal(self.kernel, self.dtype, budget, self.device):
            return over_budget, {}
        planned = self.kernel.trials(self._dimensions())
        with always_compiled():
            trials = [self._first_trial()]
            for variation in planned[1:]:
                if trials[-1].fault:
                    break
                trials.append(self._trial(variation))
            evidence = _evidence(self.kernel, trials)
            if trials[-1].fault:
                outcome, line = self._smallest_failure(trials[-1])
                return outcome, evidence | {"reproduce": line}
        return _verdict(trials), evidence

    def _dimensions(self) -> dict[Operand, int]:
        """How many dimensions each operand has at the given sizes."""
        inputs = self._inputs(self.kernel.given)
        self.kernel.require_positions(len(inputs.arguments))
        operands: dict[Operand, Any] = dict(enumerate(inputs.arguments))
        exact = inputs.call_in_float64()
        if is_random(inputs, exact):
            raise NoReferenceError(
                "two calls of the reference differ, so it has no true result. If it draws random "
                "numbers, as dropout does, make the mask or the seed one of the inputs."
            )
        self._usual_sizes[1] = true_sizes(exact)
        if exact.gradients:
            operands[UPSTREAM] = exact.outputs
        return {
            operand: max((tensor.dim() for tensor in tensors_in(value)), default=0)
            for operand, value in operands.items()
        }

    def _inputs(self, variation: Variation) -> Inputs:
        return Inputs.make(self.kernel, variation, self.dtype, self.device)

    def _usual(self, scale: float) -> dict[str, Size]:
        """The size of each true result at the given sizes."""
        scale = min(scale, 1)  # larger inputs can saturate a function, and leave no gradient
        if scale not in self._usual_sizes:
            inputs = self._inputs(replace(self.kernel.given, scale=scale))
            self._usual_sizes[scale] = true_sizes(inputs.call_in_float64())
        return self._usual_sizes[scale]

    def _first_trial(self) -> Trial:
        first = self.kernel.first
        trial = run_trial(self._inputs(first), self._usual(first.scale), prove=True)
        return _with_no_declining(trial)

    def _trial(self, variation: Variation) -> Trial:
        try:
            trial = run_trial(self._inputs(variation), self._usual(variation.scale))
        except NoReferenceError as error:
            return Trial(variation, left_out=str(error).partition("\n")[0])
        # A kernel may decline a size or a layout, but its caller cannot choose the values.
        is_only_scaled = replace(variation, scale=1) == self.kernel.given
        return _with_no_declining(trial) if is_only_scaled else trial

    def _smallest_failure(self, failed: Trial) -> tuple[Outcome, str]:
        """The failure at the smallest sizes that keep it, and the line that reproduces that."""
        smallest = failed
        while not self.kernel.variation and (smaller := self._smaller_failure(smallest)):
            smallest = smaller
        assert smallest.fault
        reason = f"at {smallest.variation}, {smallest.fault.reason}"
        if smallest is not failed:
            reason += f" These are the smallest sizes found to fail, from {failed.variation}."
        arguments = [f"kernel.only({smallest.variation.as_arguments()})", repr(self.precision)]
        if self.device.type != "cpu":
            arguments.append(f"device={str(self.device)!r}")
        return replace(smallest.fault, reason=reason), f"hp.check_op({', '.join(arguments)})"

    def _smaller_failure(self, failed: Trial) -> Trial | None:
        """A trial with one size smaller that fails for the same cause."""
        assert failed.fault
        for name, size in self.kernel.sizes.items():
            for value in values_of(size):
                if value >= failed.variation.sizes[name]:
                    break
                trial = self._trial(failed.variation.resized(**{name: value}))
                if trial.fault and trial.fault.cause == failed.fault.cause:
                    return trial
        return None


def _with_no_declining(trial: Trial) -> Trial:
    if trial.fault or not trial.declined:
        return trial
    reason = f"it raised {trial.declined}"
    if trial.declined_only_gradients:
        reason += "\nIt ran without gradients. If it has no backward pass, pass backward=False."
    return replace(trial, fault=Outcome(Cause.ERROR, reason), declined=None)


def _verdict(trials: Sequence[Trial]) -> Outcome:
    """The outcome of trials none of which failed."""
    first = trials[0]
    if first.left_out:
        reason = f"at {first.variation}, {first.left_out}, so it sets no limit. Use smaller values."
        return Outcome(Cause.CANNOT_FAIL, reason)
    if first.blind:
        return Outcome(
            Cause.CANNOT_FAIL,
            f"at {first.variation}, zeros would have passed for {' and '.join(first.blind)}. The "
            "true values are zero, or the reference's own error is too near their size. Choose "
            "other inputs, or a more accurate reference.",
        )
    ratio = max(worst.ratio or 0 for trial in trials for worst in trial.errors.values())
    judged = counted(sum(bool(trial.errors) for trial in trials), "trial")
    reason = (
        f"in {judged} its error is at most {ratio:.2f} times the reference's own; the limit is "
        f"{LIMIT}."
    )
    if first.allowed:
        share = f"{100 * first.allowed:.2g}%"
        reason += f" At {first.variation}, that would catch results that are all {share} off."
    if declined := sum(bool(trial.declined) for trial in trials):
        reason += f" It declined {counted(declined, 'trial')}."
    return Outcome(None, reason)


def _evidence(kernel: Kernel, trials: Sequence[Trial]) -> dict[str, Any]:
    """The result's fields: each result's worst error, and what was not judged."""
    errors: dict[str, Worst] = {}
    declined: dict[str, list[Variation]] = {}
    left_out: dict[str, list[Variation]] = {}
    for trial in trials:
        for name, worst in trial.errors.items():
            errors[name] = max(errors.get(name, worst), worst, key=lambda each: each.ratio or 0)
        if trial.declined:
            when = "with gradients, " if trial.declined_only_gradients else ""
            declined.setdefault(when + trial.declined, []).append(trial.variation)
        if trial.left_out:
            left_out.setdefault(trial.left_out, []).append(trial.variation)

    def listed(where: Sequence[Variation]) -> str:
        return "; ".join(each.apart_from(kernel.given) for each in where)

    warnings = [f"not judged in full at {listed(where)}: {why}" for why, where in left_out.items()]
    if kernel.function is kernel.reference:
        warnings.append("the kernel is its own reference, so the limit is its own error.")
    return {
        "errors": errors,
        "declined": tuple(f"{listed(where)}: {why}" for why, where in declined.items()),
        "warnings": tuple(warnings),
    }

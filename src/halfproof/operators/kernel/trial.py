"""Runs a kernel on one variation of its inputs, and judges what it gave."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfproof.hardware.devices import device_of
from halfproof.operators.compiling import gave_up_compiling
from halfproof.operators.kernel.calls import GRADIENT, Inputs, NoReferenceError, Results
from halfproof.operators.kernel.tolerance import LIMIT, Size, Tolerance, as_rows, difference
from halfproof.operators.kernel.variations import Variation, operand_name
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome

_PARTS = {"whole": "", "row": " in its worst row", "element": " in its worst element"}


@dataclass
class Trial:
    """What one variation showed.

    errors: of each result that was compared.
    declined: what the kernel raised.
    left_out: why the reference could not judge it, or its gradients.
    allowed: the most that any float result could have been off by, as a share of its size.
    blind: the results for which zeros would have passed.
    """

    variation: Variation
    fault: Outcome | None = None
    errors: dict[str, Worst] = field(default_factory=dict)
    declined: str | None = None
    declined_only_gradients: bool = False
    left_out: str | None = None
    allowed: float = 0.0
    blind: list[str] = field(default_factory=list)


def run_trial(inputs: Inputs, usual: Mapping[str, Size], prove: bool = False) -> Trial:
    """Judges the kernel without gradients and then with them, since the two may run other code.

    With `prove`, it also judges zeros in the place of each result.
    """
    trial = Trial(inputs.variation)
    tolerance = Tolerance(inputs, usual)
    for backward, (first, second) in _call_twice(inputs, trial).items():
        trial.fault = _changed_operand(inputs, first) or _changed_operand(inputs, second)
        if trial.fault:
            return trial
        exact = tolerance.exact
        names = list(exact.tensors if backward else exact.outputs | exact.overwritten)
        if overflowed := [name for name in names if not tolerance.own_errors[name].is_finite]:
            trial.left_out = f"the reference's own {overflowed[0]} is not finite"
            return trial
        trial.fault = _wrong_form(first, tolerance) or _wrong_form(second, tolerance)
        for name in dict.fromkeys([*names, *first.gradients]):
            trial.fault = trial.fault or _judge(name, first, second, tolerance, trial)
        if trial.fault:
            return trial
    if prove and not trial.declined:
        _try_zeros(tolerance, trial)
    return trial


def _call_twice(inputs: Inputs, trial: Trial) -> dict[bool, tuple[Results, Results]]:
    """Two calls' results, by whether they had gradients. It stops at a call that raises."""
    calls = {}
    for backward in (False, True) if inputs.kernel.backward else (False,):
        results = []
        try:
            results.append(inputs.call_kernel(backward))
            results.append(inputs.call_kernel(backward))
        except Exception as error:
            # After a fault on a GPU this raises too, and ends the check.
            device_of(inputs.device).synchronize()
            if gave_up_compiling(error):
                raise RuntimeError(
                    "an error because torch.compile keeps recompiling it, and would run it "
                    "eagerly. TORCH_LOGS=recompiles shows what keeps changing."
                ) from error
            message = str(error).strip().partition("\n")[0]
            trial.declined = f"{type(error).__name__}: {message}".removesuffix(": ")
            trial.declined_only_gradients = backward
            if results:  # what it did answer must still be right
                calls[backward] = results[0], results[0]
            break
        calls[backward] = results[0], results[1]
    return calls


def _changed_operand(inputs: Inputs, found: Results) -> Outcome | None:
    for operand in found.changed:
        if operand not in inputs.kernel.in_place:
            reason = f"it changed {operand_name(operand)}. If it may, pass in_place=[{operand!r}]."
            return Outcome(Cause.CHANGED_INPUT, reason)
    return None


def _wrong_form(found: Results, tolerance: Tolerance) -> Outcome | None:
    """A failure unless the outputs are the reference's in number, shape and dtype."""
    expected = tolerance.reference.outputs
    if found.outputs.keys() != expected.keys():
        returned, wanted = (", ".join(each) or "no tensor" for each in (found.outputs, expected))
        return Outcome(Cause.ERROR, f"it returns {returned}, and the reference {wanted}.")
    for name, output in found.outputs.items():
        shape, dtype = expected[name].shape, expected[name].dtype
        if output.shape != shape:
            reason = f"the shape of {name} is {list(output.shape)}, not {list(shape)}."
            return Outcome(Cause.ERROR, reason)
        if output.dtype != dtype:
            is_wider = output.is_floating_point() and output.itemsize > dtype.itemsize
            reason = f"{name} is {output.dtype}, and the reference's is {dtype}."
            return Outcome(Cause.NOT_LOW_PRECISION if is_wider else Cause.ERROR, reason)
    return None


def _judge(
    name: str, first: Results, second: Results, tolerance: Tolerance, trial: Trial
) -> Outcome | None:
    """Compares one result of both calls with the truth and with each other, and notes its error."""
    exact = tolerance.exact.tensors.get(name)
    if exact is None:
        if first.gradients[name].any():
            return Outcome(Cause.ACCURACY, f"it has a {name}, and the reference has none.")
        return None
    # Autograd gives no gradient where it would be zero.
    once, again = (each.tensors.get(name, torch.zeros_like(exact)) for each in (first, second))
    is_repeated = once.equal(again)
    if not is_repeated:
        apart = difference(once, again, exact)
        if tolerance.excess(name, apart).ratio > LIMIT:
            index = _worst_index(apart, "element")
            reason = (
                f"two calls differ in {name}. They give {once[index].item():.6g} and "
                f"{again[index].item():.6g}{_at(index)}."
            )
            return Outcome(Cause.NONDETERMINISTIC, reason)
    for found in [once] if is_repeated else [once, again]:
        errors = difference(found, exact, exact)
        ratio, part = tolerance.excess(name, errors)
        if name not in trial.errors or ratio > (trial.errors[name].ratio or 0):
            trial.errors[name] = Worst(math.nan, str(trial.variation), exact.numel(), ratio)
        if ratio <= LIMIT:
            continue
        if name.startswith(GRADIENT) and name not in first.gradients:
            remedy = "pass backward=False, or list the input in constants"
            return Outcome(Cause.ERROR, f"it gives no {name}. If it has none, {remedy}.")
        index = _worst_index(errors, part)
        place = f"It is {found[index].item():.6g}{_at(index)}, not {exact[index].item():.6g}."
        if math.isinf(ratio):
            wrong = f"{int(errors.isinf().sum()):,} of its {errors.numel():,} values"
            reason = f"{name} has a wrong or a missing NaN or infinity in {wrong}. {place}"
            return Outcome(Cause.NONFINITE, reason)
        if not exact.is_floating_point():
            reason = (
                f"{name} is wrong in {int(errors.count_nonzero()):,} of its {errors.numel():,} "
                f"values. That is more often or further than {LIMIT} times the reference's error. "
                f"{place} If that is a tie, break it as the reference does."
            )
            return Outcome(Cause.ACCURACY, reason)
        times = f"{ratio:,.1f}" if ratio < 1e6 else "over a million"
        reason = f"{name} has {times} times the reference's error{_PARTS[part]}"
        return Outcome(Cause.ACCURACY, f"{reason}; the limit is {LIMIT}. {place}")
    return None


def _at(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""


def _worst_index(errors: Tensor, part: str) -> tuple[int, ...]:
    """Where the largest error is, or with `part` as "row", the largest in the worst row."""
    squares = as_rows(errors).square()
    row = (squares.mean(-1) if part == "row" else squares.amax(-1)).argmax()
    position = row * squares.shape[-1] + squares[row].argmax()
    return tuple(int(index) for index in torch.unravel_index(position, errors.shape))


def _try_zeros(tolerance: Tolerance, trial: Trial) -> None:
    """Finds the results that the check could not tell from zeros, and how strict it was."""
    results = tolerance.exact.tensors
    names = [name for name, exact in results.items() if exact.numel()]
    if not names:
        raise NoReferenceError("the reference's results are all empty.")
    for name in names:
        # Only finite values count. A mask's infinities would give zeros away, and prove nothing.
        finite = results[name].double().nan_to_num(0, 0, 0)
        ratio = tolerance.excess(name, finite).ratio
        if ratio <= LIMIT:
            trial.blind.append(name)
        elif results[name].is_floating_point():
            trial.allowed = max(trial.allowed, LIMIT / ratio)

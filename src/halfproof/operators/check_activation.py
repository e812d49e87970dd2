"""Checks an activation on every value of a 16-bit format, and then on inputs of other shapes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfproof.candidates.configuration import Configuration
from halfproof.errors import UsageError
from halfproof.hardware.machine import DTYPES
from halfproof.operators.activation import Activation, Finding, TensorFunction
from halfproof.operators.activation_errors import DirectionErrors
from halfproof.operators.budget import Budget
from halfproof.operators.compiling import always_compiled
from halfproof.operators.operands import repeated, upstream_gradient
from halfproof.operators.speed import OpOutcome, time_activation, with_speed
from halfproof.record.verdicts import Cause, Outcome

# Stands in for an infinite input, so that the reference gives its limit and not inf * 0.
_HUGE = 1e60
# Shorter than a vector, just short of and just past the usual tiles, and enough for two threads.
_ODD_LENGTHS = (1, 7, 63, 129, 1023, 4097, 70_001)
# An input of another shape repeats this many values. It is prime, so it lines up with no tile.
_PERIOD = 251
# How many tensors of an input's size it takes to check a function and its gradient.
_COPIES = 7
_USE_A_KERNEL = "hp.Activation is for element-wise functions. Check any other with hp.Kernel."


class _WrongResultError(Exception):
    """The function returned, but with the wrong shape or dtype. That is never declining."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


def check_activation(
    op: Activation,
    configuration: Configuration,
    budget: Budget,
    timed: bool,
    min_speedup: float | None,
) -> OpOutcome:
    precision = configuration.precision
    gigabytes = _COPIES * math.prod(op.shape or ()) * DTYPES[precision].itemsize / 1e9
    if refusal := budget.memory_refusal(gigabytes):
        return refusal, {}
    with always_compiled():
        outcome, evidence = _sweep(op, precision, torch.device(configuration.device))
    if outcome.cause or not timed:
        return outcome, evidence
    speed = time_activation(op, configuration, budget, min_speedup)
    return with_speed((outcome, evidence), speed)


def _sweep(op: Activation, precision: str, device: torch.device) -> OpOutcome:
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(DTYPES[precision])
    dy = upstream_gradient(len(x)).to(x.dtype)
    exact = _exact_results(op, x, dy)
    try:
        found = _found_results(op, x, dy, device)
    except Exception as error:
        return _raised(error), {}

    known = [finding for finding in op.known if finding.applies(precision, device)]
    comparisons = [DirectionErrors(name, x, found[name], exact[name]) for name in found]
    findings = [text for each in comparisons for text in each.excuse(known)]
    evidence = {
        "errors": {each.direction: each.worst() for each in comparisons},
        "findings": tuple(findings),
        "special_values": {each.direction: each.special_values() for each in comparisons},
    }
    if fault := _fault(comparisons) or _nothing_compared(comparisons):
        return fault, evidence

    chosen = _ordinary_inputs(x, exact["forward"])
    period = {name: values[chosen] for name, values in exact.items()}
    fault, declined = _check_shapes(op, x[chosen], dy[chosen], period, known, device)
    apart = ", apart from the known faults" if findings else ""
    passed = Outcome(None, f"all {len(x):,} inputs are within one rounding{apart}.")
    return fault or passed, evidence | {"declined": declined}


def _check_shapes(
    op: Activation,
    x: Tensor,
    dy: Tensor,
    exact: dict[str, Tensor],
    known: Sequence[Finding],
    device: torch.device,
) -> tuple[Outcome | None, tuple[str, ...]]:
    """Repeats `x` to each odd length and to the activation's own shape.

    Returns the first fault, and the odd lengths that the function declined by raising.
    """
    shapes: list[Sequence[int]] = [] if op.shape is None else [op.shape]
    shapes += [(length,) for length in _ODD_LENGTHS]
    declined = []
    for shape in shapes:
        place = f"shape {list(shape)}"
        try:
            found = _found_results(op, repeated(x, shape), repeated(dy, shape), device)
        except Exception as error:
            fault: Outcome | None = _raised(error)
            if shape is not op.shape and not isinstance(error, _WrongResultError):
                declined.append(f"{place}: {type(error).__name__}: {error}")
                continue
        else:
            comparisons = [
                _extreme_errors(name, x, found[name].flatten(), exact[name]) for name in found
            ]
            for each in comparisons:
                each.excuse(known)
            fault = _fault(comparisons)
        if fault:
            return replace(fault, reason=f"at {place}, {fault.reason}"), tuple(declined)
    return None, tuple(declined)


def _extreme_errors(direction: str, x: Tensor, found: Tensor, exact: Tensor) -> DirectionErrors:
    """The errors of results on a repeated `x`, however many there are.

    Of one value's results, only the least and the greatest need comparing.
    """
    count = min(len(x), len(found))
    whole = len(found) - len(found) % count
    least, greatest = found[:whole].view(-1, count).aminmax(dim=0)
    rest = found[whole:]
    index = torch.cat([torch.arange(count), torch.arange(count), torch.arange(len(rest))])
    return DirectionErrors(direction, x[index], torch.cat([least, greatest, rest]), exact[index])


def _ordinary_inputs(x: Tensor, exact: Tensor) -> Tensor:
    """The indices of moderate inputs, led by those whose results are not 0.

    A result that was never written is often 0, which is ReLU's right answer to half of its inputs.
    """
    moderate = ((x.abs() >= 0.25) & (x.abs() <= 4)).nonzero()[:, 0]
    shuffled = moderate[torch.randperm(len(moderate), generator=torch.Generator().manual_seed(0))]
    is_blank = exact[shuffled].nan_to_num(0.0) == 0
    return shuffled[is_blank.argsort(stable=True)[:_PERIOD]]


def _fault(comparisons: Sequence[DirectionErrors]) -> Outcome | None:
    faults = list(filter(None, (each.fault() for each in comparisons)))
    if not faults:
        return None
    cause = min((fault.cause for fault in faults if fault.cause), key=list(Cause).index)
    return Outcome(cause, " ".join(fault.reason for fault in faults))


def _nothing_compared(comparisons: Sequence[DirectionErrors]) -> Outcome | None:
    for each in comparisons:
        if not each.could_fail.any():
            reason = (
                f"{each.direction} was compared on no input: the reference is never finite, or "
                "known faults with no max_error cover every input."
            )
            return Outcome(Cause.CANNOT_FAIL, reason)
    return None


def _raised(error: Exception) -> Outcome:
    if isinstance(error, _WrongResultError):
        return Outcome(error.cause, str(error))
    return Outcome(Cause.ERROR, f"it raised {type(error).__name__}: {error}")


def _exact_results(op: Activation, x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    try:
        is_element_wise = _is_element_wise(op.reference)
        exact = _evaluate(op.reference, x.double().clamp(-_HUGE, _HUGE), dy.double(), op.backward)
    except Exception as error:
        raise UsageError(
            f"{op.name}: the reference fails in float64: {error}\n{_USE_A_KERNEL}"
        ) from error
    if not is_element_wise:
        raise UsageError(
            f"{op.name}: each of the reference's results depends on other elements, or is random. "
            f"{_USE_A_KERNEL}"
        )
    return {direction: values.double() for direction, values in exact.items()}


def _is_element_wise(reference: TensorFunction) -> bool:
    """Whether it gives each value the same result alone as it does among others."""
    x = torch.linspace(-3, 5, 16, dtype=torch.float64)
    together = reference(x.clone())
    alone = torch.cat([reference(value.clone()) for value in x.split(1)])
    # The tolerance is for a reference that works in FP32, whose vector and scalar code may differ.
    return alone.shape == together.shape and alone.allclose(together, 1e-3, 1e-6, equal_nan=True)


def _found_results(
    op: Activation, x: Tensor, dy: Tensor, device: torch.device
) -> dict[str, Tensor]:
    found = _evaluate(op.function, x.to(device), dy.to(device), op.backward)
    returned = found["forward"].dtype
    if returned != x.dtype:
        reason = f"it returns {returned} for {x.dtype} inputs."
        raise _WrongResultError(Cause.NOT_LOW_PRECISION, reason)
    return found


def _evaluate(function: TensorFunction, x: Tensor, dy: Tensor, backward: bool) -> dict[str, Tensor]:
    with torch.set_grad_enabled(backward):
        x = x.clone().requires_grad_(backward)
        y = function(x.clone())  # it may work in place
        if y.shape != x.shape:
            reason = f"the result's shape is {list(y.shape)}, not {list(x.shape)}."
            raise _WrongResultError(Cause.ERROR, reason)
        results = {"forward": y.detach().cpu()}
        if backward:
            results["backward"] = torch.autograd.grad(y, x, dy.clone())[0].cpu()
    return results

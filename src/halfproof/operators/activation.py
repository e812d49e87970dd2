"""An activation, and its check on every value of a 16-bit format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfproof.errors import UsageError, require_one_of
from halfproof.hardware.devices import DEVICES
from halfproof.hardware.machine import DTYPES
from halfproof.operators.ulps import ulp
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome

Function = Callable[[Tensor], Tensor]

# A kernel computes in FP32 and rounds once, which costs half an ulp. Its approximations of exp
# and erf may lose the last 8 of FP32's 24 bits, which is at most 1/32 ulp of FP16.
_FP32_ERROR = 2.0**-16
# Stands in for an infinite input, so that the reference gives its limit and not inf * 0.
_HUGE = 1e60


@dataclass(frozen=True)
class Finding:
    """A known fault. It is reported and not failed, on these inputs and up to this size only.

    where: takes the inputs, in float64, and says which of them it covers.
    max_error: absolute, beyond what is always allowed. Infinity admits NaN too.
    device: the only kind of device whose kernel has it.
    """

    reason: str
    direction: str
    where: Function
    max_error: float = math.inf
    precisions: Sequence[str] = ("bf16", "fp16")
    device: str | None = None

    def __post_init__(self) -> None:
        require_one_of("direction", self.direction, ("forward", "backward"))
        require_one_of("device", self.device or "cpu", DEVICES)

    def applies(self, precision: str, device: torch.device) -> bool:
        return precision in self.precisions and self.device in (None, device.type)


@dataclass(frozen=True)
class Activation:
    """An element-wise function, and the float64 function that it claims to be.

    backward: False for a function that has no gradient.
    needs_onednn: it runs only on a CPU for which oneDNN has the precision.
    shape: of the input that it is timed on. By default, one that suits the device.
    rivals: other functions to time in turn with it, by name.
    """

    name: str
    function: Function = field(repr=False)
    reference: Function = field(repr=False)
    known: Sequence[Finding] = field(default=(), repr=False)
    _: KW_ONLY
    backward: bool = True
    needs_onednn: bool = False
    shape: tuple[int, ...] | None = None
    rivals: Mapping[str, Function] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not (callable(self.function) and callable(self.reference)):
            raise UsageError("An activation takes a name, a function and a reference function.")


def sweep(
    activation: Activation, precision: str, device: torch.device
) -> tuple[Outcome, dict[str, Any]]:
    """The outcome on all 65,536 inputs, and the result's fields that hold the evidence."""
    dtype = DTYPES[precision]
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    dy = _upstream_gradient(len(x)).to(dtype)
    try:
        finite = x.double().clamp(-_HUGE, _HUGE)
        exact = _evaluate(activation.reference, finite, dy.double(), activation.backward)
    except Exception as error:
        raise UsageError(f"{activation.name}: the reference fails in float64: {error}") from error
    try:
        found = _evaluate(activation.function, x.to(device), dy.to(device), activation.backward)
    except Exception as error:
        return Outcome(Cause.ERROR, f"it raised {type(error).__name__}: {error}"), {}
    if (returned := found["forward"].dtype) != dtype:
        return Outcome(Cause.NOT_LOW_PRECISION, f"it returns {returned} for {dtype} inputs."), {}

    known = [finding for finding in activation.known if finding.applies(precision, device)]
    passes = [_Pass(name, x, found[name], exact[name].double()) for name in found]
    findings = [text for each in passes for text in each.excuse(known)]
    evidence = {
        "errors": {each.direction: each.worst() for each in passes},
        "findings": tuple(findings),
        "special_values": {each.direction: each.special_values() for each in passes},
    }
    faults = [fault for each in passes if (fault := each.fault())]
    if faults:
        cause = min((fault.cause for fault in faults if fault.cause), key=list(Cause).index)
        return Outcome(cause, " ".join(fault.reason for fault in faults)), evidence
    apart = ", apart from the known faults" if findings else ""
    return Outcome(None, f"all {len(x):,} inputs are within one rounding{apart}."), evidence


def _upstream_gradient(count: int) -> Tensor:
    """Independent of x, of either sign, and from 0.5 to 2 in size so that it hides nothing."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.empty(count, dtype=torch.float64).uniform_(0.5, 2, generator=generator)
    return sizes * (2 * torch.randint(2, (count,), generator=generator) - 1)


def _evaluate(function: Function, x: Tensor, dy: Tensor, backward: bool) -> dict[str, Tensor]:
    with torch.set_grad_enabled(backward):
        x = x.clone().requires_grad_(backward)
        y = function(x.clone())  # it may work in place
        if y.shape != x.shape:
            raise ValueError(f"the result's shape is {list(y.shape)}, not {list(x.shape)}.")
        results = {"forward": y.detach().cpu()}
        if backward:
            results["backward"] = torch.autograd.grad(y, x, dy.clone())[0].cpu()
    return results


class _Pass:
    """One direction's results beside the exact ones."""

    def __init__(self, direction: str, x: Tensor, found: Tensor, exact: Tensor) -> None:
        self.direction, self.x, self.found, self.exact = direction, x.double(), found, exact
        limits = torch.finfo(x.dtype)
        self.subnormal = (self.x != 0) & (self.x.abs() < limits.tiny)
        self.ulp = ulp(exact, x.dtype)

        # Infinity counts as the value after the largest, so that a true overflow is no error.
        top = 2.0 ** math.ceil(math.log2(limits.max))
        bounded = exact.clamp(-top, top)
        overflows = exact.abs() > limits.max
        error = (found.double().clamp(-top, top) - bounded).abs()
        error[~found.isfinite() & ~(found.isinf() & overflows)] = math.inf
        error[exact.isnan()] = torch.where(found.isnan(), 0.0, math.inf).double()[exact.isnan()]
        if direction == "backward":
            error[x.isnan()] = 0  # libraries differ on the gradient at NaN, so it is only reported
        self.error = error
        self.excess = error - (self.ulp / 2 + _FP32_ERROR * bounded.abs()).nan_to_num(0.0)
        self.unexplained = self.excess > 0

    def excuse(self, known: Sequence[Finding]) -> list[str]:
        """Takes what the findings cover out of `unexplained`, and describes it."""
        described = []
        for finding in known:
            covered = self.unexplained & finding.where(self.x) & (self.excess <= finding.max_error)
            if finding.direction == self.direction and covered.any():
                self.unexplained &= ~covered
                described.append(f"{self._describe(covered)}: {finding.reason}")
        return described

    def fault(self) -> Outcome | None:
        if not self.unexplained.any():
            return None
        place = int(torch.where(self.unexplained, self.excess, -1).argmax())
        nonfinite = (self.unexplained & ~self.found.isfinite() & self.error.isinf()).any()
        allowed = self.error[place] - self.excess[place]
        limit = f"; {allowed:.3g} is allowed" if allowed.isfinite() else ""
        return Outcome(
            Cause.NONFINITE if nonfinite else Cause.ACCURACY,
            f"{self._describe(self.unexplained)}. At x = {self.x[place]:.6g} it gives "
            f"{self.found[place]:.6g}, not {self.exact[place]:.6g}{limit}.",
        )

    def worst(self) -> Worst:
        """Among the finite results, known faults included."""
        ulps = (self.error / self.ulp).nan_to_num(0.0, posinf=0.0)
        return Worst(float(ulps.max()), f"x = {self.x[ulps.argmax()]:.6g}", len(ulps))

    def special_values(self) -> str:
        def result(inputs: Tensor) -> str:
            values = self.found[inputs].double()
            if self.direction == "backward" and values.isfinite().all() and values.any():
                return "finite"  # its value depends on the upstream gradient
            return "/".join(dict.fromkeys(f"{value + 0:g}" for value in values[:64].tolist()))

        inputs = {"NaN": self.x.isnan(), "inf": self.x == math.inf, "-inf": self.x == -math.inf}
        wrong = int((self.subnormal & (self.excess > 0)).sum())
        subnormals = f"{wrong} subnormals wrong" if wrong else "subnormals right"
        return ", ".join([*(f"{k} -> {result(v)}" for k, v in inputs.items()), subnormals])

    def _describe(self, inputs: Tensor) -> str:
        x, errors = self.x[inputs], self.error[inputs]
        sides = [side for side in (x[x < 0], x[x >= 0]) if len(side)]
        ranges = [
            " to ".join(dict.fromkeys(f"{end:.4g}" for end in side.aminmax())) for side in sides
        ]
        where = " and ".join(ranges + ["NaN"] * bool(x.isnan().any()))
        finite, undefined = errors[errors.isfinite()], self.exact[inputs].isnan()
        sizes = [f"off by up to {finite.max():.2g}"] if len(finite) else []
        sizes += ["not finite"] * bool((errors.isinf() & ~undefined).any())
        size = " or ".join(sizes + ["not NaN"] * bool(undefined.any()))
        return f"{self.direction} is {size} on {len(x):,} of the inputs, x = {where}"

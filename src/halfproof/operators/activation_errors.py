"""How far an activation's results are from the exact ones, and how far they may be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfproof.operators.activation import Finding
from halfproof.operators.tolerance import FP32_ERROR, ulp
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome


class DirectionErrors:
    """The errors of an activation's forward or backward results, against the exact ones."""

    def __init__(self, direction: str, x: Tensor, found: Tensor, exact: Tensor) -> None:
        self.direction = direction
        self.x = x.double()
        self.found = found
        self.exact = exact
        limits = torch.finfo(x.dtype)
        self.subnormal = (self.x != 0) & (self.x.abs() < limits.tiny)
        self.ulp = ulp(exact, x.dtype)

        # Infinity counts as the value after the largest, so that a true overflow is no error.
        top = 2.0 ** math.ceil(math.log2(limits.max))
        bounded = exact.clamp(-top, top)
        overflows = exact.abs() > limits.max
        error = (found.double().clamp(-top, top) - bounded).abs()
        overflows_rightly = found.isinf() & overflows
        error[~found.isfinite() & ~overflows_rightly] = math.inf
        # Where the exact result is NaN, only NaN is right.
        error[exact.isnan() & found.isnan()] = 0
        error[exact.isnan() & ~found.isnan()] = math.inf
        if direction == "backward":
            error[x.isnan()] = 0  # libraries differ on the gradient at NaN, so it is only reported
        self.error = error
        tolerance = (self.ulp / 2 + FP32_ERROR * bounded.abs()).nan_to_num(0.0)
        self.excess = error - tolerance
        self.unexplained = self.excess > 0
        self.could_fail = exact.isfinite()

    def excuse(self, known: Sequence[Finding]) -> list[str]:
        """Takes what the findings cover out of `unexplained`, and describes it."""
        described = []
        for finding in known:
            if finding.direction != self.direction:
                continue
            picked = finding.where(self.x)
            if finding.max_error == math.inf:
                self.could_fail &= ~picked
            covered = self.unexplained & picked & (self.excess <= finding.max_error)
            if covered.any():
                self.unexplained &= ~covered
                described.append(f"{self._describe(covered)}: {finding.reason}")
        return described

    def fault(self) -> Outcome | None:
        """A failure if any error is still unexplained, which quotes the one furthest over."""
        if not self.unexplained.any():
            return None
        index = int(torch.where(self.unexplained, self.excess, -1).argmax())
        nonfinite = (self.unexplained & ~self.found.isfinite() & self.error.isinf()).any()
        allowed = self.error[index] - self.excess[index]
        limit = f"; {allowed:.3g} is allowed" if allowed.isfinite() else ""
        return Outcome(
            Cause.NONFINITE if nonfinite else Cause.ACCURACY,
            f"{self._describe(self.unexplained)}. At x = {self.x[index]:.6g} it gives "
            f"{self.found[index]:.6g}, not {self.exact[index]:.6g}{limit}.",
        )

    def worst(self) -> Worst:
        """The largest finite error in ulps, known faults included."""
        ulps = (self.error / self.ulp).nan_to_num(0.0, posinf=0.0)
        return Worst(float(ulps.max()), f"x = {self.x[ulps.argmax()]:.6g}", len(ulps))

    def special_values(self) -> str:
        """What NaN, the infinities and the subnormals give, as a line of the report."""
        special = {"NaN": self.x.isnan(), "inf": self.x == math.inf, "-inf": self.x == -math.inf}
        parts = [f"{name} -> {self._results_at(inputs)}" for name, inputs in special.items()]
        wrong = int((self.subnormal & (self.excess > 0)).sum())
        parts.append(f"{wrong} subnormals wrong" if wrong else "subnormals right")
        return ", ".join(parts)

    def _results_at(self, inputs: Tensor) -> str:
        values = self.found[inputs].double()
        if self.direction == "backward" and values.isfinite().all() and values.any():
            return "finite"  # its value depends on the upstream gradient
        # Adding 0 turns -0 into 0.
        return "/".join(dict.fromkeys(f"{value + 0:g}" for value in values[:64].tolist()))

    def _describe(self, inputs: Tensor) -> str:
        """How wrong the results are at the inputs that this mask picks, and which those are."""
        x = self.x[inputs]
        ranges = []
        for side in (x[x < 0], x[x >= 0]):
            if len(side):
                ends = dict.fromkeys(f"{end:.4g}" for end in side.aminmax())  # one, if they agree
                ranges.append(" to ".join(ends))
        if x.isnan().any():
            ranges.append("NaN")

        errors = self.error[inputs]
        finite_errors = errors[errors.isfinite()]
        should_be_nan = self.exact[inputs].isnan()
        faults = []
        if len(finite_errors):
            faults.append(f"off by up to {finite_errors.max():.2g}")
        if (errors.isinf() & ~should_be_nan).any():
            faults.append("not finite")
        if should_be_nan.any():
            faults.append("not NaN")
        return (
            f"{self.direction} is {' or '.join(faults)} on {len(x):,} of the inputs, "
            f"x = {' and '.join(ranges)}"
        )

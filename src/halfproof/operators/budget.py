"""What one case may spend, and whether it would fit before anything of its size is allocated."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import torch

from halfproof.hardware.machine import DTYPES
from halfproof.operators.convolution import ConvolutionRun
from halfproof.operators.gemm import GemmRun
from halfproof.operators.peak import peak
from halfproof.operators.pinned import PinnedRun, is_pinned
from halfproof.operators.shapes import Gemm, Matmul
from halfproof.record.limits import require_positive
from halfproof.record.verdicts import Cause, Outcome
from halfproof.timing.benchmark import Stopwatch

DEFAULT_SECONDS = 20.0
DEFAULT_GIGABYTES = 2.0

# A case's time is estimated from a cut of it: a smaller batch, at first of this many FLOPs.
_FIRST_CUT_FLOPS = 1e8
_CUT_GROWTH = 8
# Before a cut that is larger than this runs, the peak may already show that the case cannot fit.
_LARGE_CUT_FLOPS = 1e9

MatmulRun = GemmRun | ConvolutionRun


def allocate(op: Matmul, precision: str, device: torch.device) -> MatmulRun:
    """The case with its operands made, ready to call."""
    if isinstance(op, Gemm):
        return GemmRun(op, DTYPES[precision], device)
    kind = PinnedRun if is_pinned(op, device.type) else ConvolutionRun
    return kind(op, DTYPES[precision], device)


def gigabytes_held(op: Matmul, precision: str) -> float:
    held = GemmRun.elements_held(op) if isinstance(op, Gemm) else ConvolutionRun.elements_held(op)
    return held * DTYPES[precision].itemsize / 1e9


def _reference_gigabytes(op: Matmul) -> float:
    """The reference's memory: each sampled operand in float64, its square, and a working copy."""
    if isinstance(op, Gemm):
        return 3 * 8 * GemmRun.reference_elements(op) / 1e9
    return 3 * 8 * ConvolutionRun.reference_elements(op) / 1e9


@dataclass
class Budget:
    """The time and memory that one case may use. Its clock starts when it is made."""

    seconds: float = DEFAULT_SECONDS
    gigabytes: float = DEFAULT_GIGABYTES

    def __post_init__(self) -> None:
        require_positive("budget", self.seconds)
        require_positive("memory", self.gigabytes)
        self._start = perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self._start += perf_counter() - began

    @property
    def left(self) -> float:
        return self.seconds - (perf_counter() - self._start)

    def refusal(
        self, op: Matmul, precision: str, device: torch.device, runs: int = 1, extra_bytes: int = 0
    ) -> Outcome | None:
        """Why this many runs of the case would not fit, or None if they would."""
        gigabytes = gigabytes_held(op, precision) + _reference_gigabytes(op) + extra_bytes / 1e9
        if refusal := self.memory_refusal(gigabytes):
            return refusal
        return self.time_refusal(
            runs * estimate_seconds(op, precision, device, self.seconds / runs)
        )

    def memory_refusal(self, gigabytes: float) -> Outcome | None:
        if gigabytes > self.gigabytes:
            reason = f"it needs about {gigabytes:.3g} GB; the budget is {self.gigabytes:g} GB."
            return Outcome(Cause.OVER_BUDGET, reason)
        return None

    def time_refusal(self, seconds: float) -> Outcome | None:
        if seconds > self.seconds:
            reason = f"it would take about {seconds:,.1f} s; the budget is {self.seconds:g} s."
            return Outcome(Cause.OVER_BUDGET, reason)
        return None


def estimate_seconds(op: Matmul, precision: str, device: torch.device, limit: float) -> float:
    """Estimates one call's time by scaling up that of a smaller batch.

    The peak alone would not do, since a kernel may run 100 times under it. Small batches are
    inefficient, so while the estimate is over `limit` it tries larger ones.
    """
    op = op.unpinned  # cuDNN may support an algorithm at one batch size and not at another
    smaller = op.cut_to(_FIRST_CUT_FLOPS)  # which is `op` itself, if that needs or takes no cut
    while True:
        if smaller.flops > _LARGE_CUT_FLOPS:
            at_peak = op.flops / peak(precision, device).rate
            if at_peak > limit or smaller is op:
                return at_peak
        elif smaller is op:
            return 0.0
        stopwatch = Stopwatch(allocate(smaller, precision, device), device)
        if device.type != "cpu":
            stopwatch.sample()  # loading a GPU's libraries takes seconds, and must not be scaled up
        seconds = stopwatch.warm_up()
        del stopwatch  # and with it the operands
        estimate = seconds * op.flops / smaller.flops
        smaller = op.cut_to(smaller.flops * _CUT_GROWTH)
        next_is_too_slow = seconds * _CUT_GROWTH > limit / 20
        if estimate <= limit or next_is_too_slow or smaller is op:
            return estimate

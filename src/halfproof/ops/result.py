"""What an operator check returns."""

from dataclasses import dataclass, field
from typing import Any

from halfproof.judge.speed import Speedup
from halfproof.results import Result


@dataclass(frozen=True)
class Worst:
    """The largest error among the outputs checked, in units in the last place."""

    ulps: float
    where: str
    checked: int


@dataclass(frozen=True, kw_only=True)
class OpResult(Result):
    """`mode` is "accuracy", or "speed" where the check went on to time the operator."""

    kind = "op"

    op: str
    shape: dict[str, Any] | None = None  # as `halfproof ops --list` gives it
    kernel: str | None = None  # what ran

    errors: dict[str, Worst] = field(default_factory=dict)  # by direction
    findings: tuple[str, ...] = ()  # known faults that showed, and did not fail it
    special_values: dict[str, str] = field(default_factory=dict)

    gflops: float | None = None
    peak_gflops: float | None = None
    efficiency: float | None = None
    bound: str | None = None  # "memory" or "arithmetic"
    speedup: Speedup | None = None  # over FP32
    nhwc_speedup: Speedup | None = None  # over NCHW
    rivals: dict[str, float | None] = field(default_factory=dict)  # seconds a call, its own first
    samples: tuple[float, ...] = field(default=(), repr=False)  # seconds a call
    baseline_samples: tuple[float, ...] = field(default=(), repr=False)

    def _details(self) -> list[str]:
        return [f"Known: {finding}" for finding in self.findings]

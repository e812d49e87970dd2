"""What a check returns. `to_dict()` is its row in results.json."""

import math
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, ClassVar

from halfproof.record.verdicts import DIAGNOSABLE, Cause, Verdict
from halfproof.text import printable_lines

# The modes of rows for which none was chosen: a backend's own, and a user's candidate.
PACKED, BROUGHT = "packed", "candidate"


@dataclass(frozen=True)
class Score:
    """`drop` is FP32 minus the low precision, and `lower` and `upper` bound it.

    `limit` is how much worse the score may get. It is None for a score that is only reported.
    An error is itself the distance from FP32, so it has no `drop`.
    """

    fp32: float
    value: float
    drop: float | None
    lower: float | None = None
    upper: float | None = None
    limit: float | None = None
    higher_is_better: bool = True


@dataclass(frozen=True)
class ClassScore:
    gold: int
    metrics: dict[str, Score]
    shown: bool


@dataclass(frozen=True)
class Speedup:
    value: float
    lower: float | None = None
    upper: float | None = None
    limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    kind: ClassVar[str]

    case: str
    precision: str
    mode: str
    backend: str
    device: str
    threads: int | None = None
    plan: dict[str, Any] | None = None

    verdict: Verdict
    cause: Cause | None
    reason: str
    module: str | None = None  # where an `error` was raised; "" is the model itself
    reproduce: str | None = None
    waiver: str | None = None  # why the settings accept this failure

    low_precision_share: float | None = None
    stored_share: float | None = None  # of the work, whose weights are stored in the precision
    audit: dict[str, Any] | None = None
    fallbacks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return strict_json({"kind": self.kind, **asdict(self)})

    def __bool__(self) -> bool:
        """So that `assert hp.check_accuracy(...)` cannot be green by accident."""
        return self.verdict == Verdict.PASS

    def __str__(self) -> str:
        how = [self.mode, self.backend, self.device]
        if self.threads:
            how.append(f"{self.threads} thread{'s' * (self.threads > 1)}")
        if self.plan:
            how.append("with a plan")
        outcome = f"{self.verdict}, {self.cause}" if self.cause else self.verdict
        lines = [f"{self.case} at {self.precision} ({', '.join(how)}): {outcome}: {self.reason}"]
        lines += [f"Known failure: {self.waiver}"] * bool(self.waiver) + self._details()
        lines += [f"Note: {note}" for note in self.fallbacks + self.warnings]
        if self.reproduce and self.verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE):
            lines.append(f"Reproduce:  {self.reproduce}")
            curable = self.kind == "accuracy" and self.cause in DIAGNOSABLE
            if (
                curable
                and self.precision in ("bf16", "fp16")
                and self.mode != BROUGHT
                and not getattr(self, "diagnosis", None)
            ):
                is_command = self.reproduce.startswith("halfproof ")
                how_to = "add --diagnose to that command" if is_command else "call hp.diagnose"
                lines.append(f"Find the cause:  {how_to}")
        return printable_lines("\n".join(lines))

    def _details(self) -> list[str]:
        return []


@dataclass(frozen=True)
class ChangedExample:
    index: int  # its position in the data, from 0
    change: str
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class AccuracyResult(Result):
    kind = "accuracy"

    examples: int = 0
    data_fingerprint: str | None = None
    changed: int = 0
    metrics: dict[str, Score] = field(default_factory=dict)
    classes: dict[str, ClassScore] = field(default_factory=dict, repr=False)
    changed_examples: tuple[ChangedExample, ...] = ()
    diagnosis: dict[str, Any] | None = field(default=None, repr=False)

    def _details(self) -> list[str]:
        lines = [f"{self.changed:,} of {self.examples:,} examples changed."] * bool(self.changed)
        if self.verdict != Verdict.PASS:
            for example in self.changed_examples:
                text = f" {example.text!r}" if example.text else ""
                lines.append(f"  example {example.index}{text}: {example.change}")
        if self.diagnosis:
            lines.append(f"Diagnosis: {self.diagnosis['summary']}")
        return lines


@dataclass(frozen=True)
class Throughput:
    """Examples a second. `fp32` is the same backend's."""

    native_fp32: float
    fp32: float
    value: float


@dataclass(frozen=True, kw_only=True)
class SpeedResult(Result):
    kind = "speed"

    examples: int = 0  # in one timed pass
    throughput: Throughput | None = None
    speedup: Speedup | None = None
    stock_speedup: Speedup | None = None  # for a candidate that has a baseline of its own
    samples: tuple[float, ...] = field(default=(), repr=False)  # seconds a pass
    baseline_samples: tuple[float, ...] = field(default=(), repr=False)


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


def strict_json(value: Any) -> Any:
    """Plain JSON types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [strict_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value.value if isinstance(value, Enum) else value

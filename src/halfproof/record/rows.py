"""What a check returns, which is also a row of results.json. `to_dict()` gives it as stored."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from halfproof.record.fields import (
    About,
    Boolean,
    Checked,
    Count,
    Default,
    Finite,
    Number,
    Positive,
    Stored,
)
from halfproof.record.row_types import AuditRecord, DiagnosisRecord, PlanRecord
from halfproof.record.sketch import Sketch
from halfproof.record.sources import Sources, Workload
from halfproof.record.verdicts import Cause, Verdict

PACKED = "packed"  # the mode of a row whose backend converts the model in its own manner
EXPORTED = "exported"  # the mode of a row whose backend runs the model as a file
DYNAMIC = "dynamic"  # the mode of INT8 that scales activations as it meets them
STATIC = "static"  # the mode of INT8 whose activations' scales were calibrated
USER_SUPPLIED = "candidate"  # the mode of a row for a user's own candidate
TRAINING = "training"  # the kind of a training row, and its mode
ERROR = "relative_error"  # the name of `hp.Outputs`' score
FP16_MAX = 65504.0
NEXT_KERNEL = "; "  # between the names in an operator's `kernel`, the main one first


@dataclass(frozen=True)
class Score:
    """`drop` is FP32 minus the low precision, and `lower` and `upper` bound it.

    `limit` is how much worse the score may get. It is None for a score that is only reported.
    An error is itself the distance from FP32, so it has no `drop`.
    """

    fp32: Number
    value: Number
    drop: Annotated[Finite | None, Default(None)]
    lower: Finite | None = None
    upper: Finite | None = None
    limit: Finite | None = None
    higher_is_better: Boolean = True


@dataclass(frozen=True)
class ClassScore:
    gold: Count
    metrics: dict[str, Score]
    shown: Boolean = True


@dataclass(frozen=True)
class SliceScore:
    """A part of the data, such as one language, by the metric in which it did worst."""

    name: str
    examples: Count
    metric: str
    score: Score
    cause: Annotated[Cause | None, About("Null unless it is over its limit.")] = None


@dataclass(frozen=True)
class Speedup:
    value: Positive
    lower: Positive | None = None
    upper: Positive | None = None
    limit: Positive | None = None


class Key(NamedTuple):
    """What tells a row from the others of its run, and finds it in another run."""

    kind: str
    case: str
    precision: str
    mode: str
    backend: str
    device: str
    threads: int | None
    plan: str


@dataclass(frozen=True, kw_only=True)
class Keyed(Stored):
    """The fields that identify a row, which a baseline's measurement of it has too."""

    kind: str
    case: str
    precision: str
    mode: Annotated[
        str,
        About(
            "How the model was cast, or candidate for a user's own. "
            "For an operator, accuracy or speed. For a training loop, training."
        ),
        Default(""),
    ]
    backend: Annotated[str, About("Or the candidate's name.")]
    device: str
    threads: Count | None = None
    plan: PlanRecord | None = None

    @property
    def key(self) -> Key:
        return Key(
            self.kind,
            self.case,
            self.precision,
            self.mode,
            self.backend,
            self.device,
            self.threads,
            json.dumps(self.plan, sort_keys=True),
        )

    @property
    def names(self) -> dict[str, str]:
        """The names by which a rule in the settings can select this row."""
        return {
            "case": self.case,
            "precision": self.precision,
            "backend": self.backend,
            "device": self.device,
        }

    @property
    def is_timed(self) -> bool:
        return "speed" in (self.kind, self.mode)


@dataclass(frozen=True, kw_only=True)
class Result(Keyed):
    verdict: Verdict
    cause: Annotated[Cause | None, Default(None)]
    reason: Annotated[str, Default("")]
    module: Annotated[str | None, About('Where an error was raised. "" is the model.')] = None
    code: Annotated[str | None, About("The line that runs a model as it was judged.")] = None
    reproduce: str | None = None
    waiver: Annotated[str | None, About("Why the settings accept this failure.")] = None

    low_precision_share: Annotated[
        Finite | None, About("Of the work, what was computed in it. Null if that is not known.")
    ] = None
    stored_share: Annotated[
        Finite | None, About("Of the work, what has its weights stored in the precision.")
    ] = None
    audit: AuditRecord | None = None
    workload: Workload | None = field(default=None, repr=False)
    sources: Annotated[Sources | None, About("What was judged.")] = field(default=None, repr=False)
    fallbacks: Annotated[
        tuple[str, ...], About("Where a stock operator ran in place of a tuned one, and why.")
    ] = ()
    warnings: tuple[str, ...] = ()

    @property
    def is_unverified(self) -> bool:
        """Whether it ran where the audit could not see its precision."""
        return self.audit is not None and self.low_precision_share is None

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert hp.check_accuracy(...)` means what it says."""
        return self.verdict == Verdict.PASS

    def __str__(self) -> str:
        return self.as_text()

    def as_text(self, width: int | None = None) -> str:
        """The row as a message. With a `width`, its sentences are wrapped, but not its code."""
        from halfproof.report.rows import row_text  # report/ imports this module

        return row_text(self, width)


@dataclass(frozen=True)
class ChangedExample:
    index: Annotated[Count, About("Its position in the data, from 0.")]
    change: str
    text: str | None = None


@dataclass(frozen=True)
class Overflow:
    module: Annotated[str, About('"" is the model.')]
    peak: Positive


@dataclass(frozen=True, kw_only=True)
class AccuracyResult(Result):
    kind: Literal["accuracy"] = "accuracy"

    examples: Count = 0
    data_fingerprint: Annotated[
        str | None,
        About("A digest of the examples. Their padding changes it, but not their order."),
    ] = None
    changed: Count = 0
    metrics: dict[str, Score] = field(default_factory=dict)
    classes: dict[str, ClassScore] = field(default_factory=dict, repr=False)
    slices: Annotated[tuple[SliceScore, ...], About("The worst 10, in order.")] = field(
        default=(), repr=False
    )
    changed_examples: tuple[ChangedExample, ...] = ()
    labelled: Annotated[
        Count | None, About("How many of the examples have labels, if only some do.")
    ] = None
    to_label: Annotated[
        tuple[Count, ...], About("The positions of unlabelled examples whose two answers differ.")
    ] = field(default=(), repr=False)
    fp16_overflow: Annotated[
        Overflow | None, About("At fp16: the first module whose FP32 output is past 65,504.")
    ] = None
    diagnosis: DiagnosisRecord | None = field(default=None, repr=False)
    sketch: Sketch | None = field(default=None, repr=False)

    @property
    def deciding_metrics(self) -> dict[str, Score]:
        """The metrics that have a limit, or all of them if none has."""
        gated = {name: score for name, score in self.metrics.items() if score.limit is not None}
        return gated or self.metrics

    def is_distance(self, metric: str) -> bool:
        """Whether it is the error from FP32's outputs, and not a user's metric of that name."""
        score = self.metrics.get(metric)
        return metric == ERROR and score is not None and score.fp32 == 0 and score.lower is None


@dataclass(frozen=True)
class Throughput:
    """Units a second. `fp32` is that of the same backend, or of the candidate's baseline."""

    native_fp32: Annotated[Number, Default(None)]
    fp32: Annotated[Number, Default(None)]
    value: Annotated[Number, Default(None)]


@dataclass(frozen=True)
class Memory:
    """Null is for what cannot be measured, such as the allocations of another runtime."""

    weights_bytes: Annotated[Count | None, About("What the model holds between calls.")] = None
    peak_bytes: Annotated[Count | None, About("The most that a pass holds, weights included.")] = (
        None
    )


_Seconds = Annotated[tuple[Positive, ...], About("Seconds for each pass or call.")]


@dataclass(frozen=True, kw_only=True)
class SpeedResult(Result):
    kind: Literal["speed"] = "speed"

    examples: Annotated[Count, About("In one timed pass.")] = 0
    cut_short: Annotated[Boolean, About("Whether a pass did less, to fit the budget.")] = False
    unit: Annotated[str, About("What the throughput counts: examples, or tokens.")] = "examples"
    throughput: Annotated[
        Throughput | None, About("Units a second, for stock FP32, the backend's FP32 and this row.")
    ] = None
    speedup: Annotated[
        Speedup | None, About("Over the same backend's FP32, or the candidate's baseline.")
    ] = None
    stock_speedup: Annotated[
        Speedup | None, About("Over stock FP32, where `speedup` is over another FP32.")
    ] = None
    memory: Memory | None = None
    fp32_memory: Annotated[Memory | None, About("Stock FP32's, on the same batches.")] = None
    memory_limit: Annotated[Count | None, About("The most that peak_bytes may be.")] = None
    samples: _Seconds = field(default=(), repr=False)
    baseline_samples: _Seconds = field(default=(), repr=False)

    @property
    def over_stock(self) -> Speedup | None:
        """The speed-up over stock FP32, or None where it was not timed against that."""
        is_over_stock = (
            self.backend == "native" or self.precision == "fp32" or self.mode == USER_SUPPLIED
        )
        return self.stock_speedup or (self.speedup if is_over_stock else None)


@dataclass(frozen=True)
class TensorError:
    """How far one parameter's update, and its first gradient, are from FP32's."""

    name: str
    update_error: Number
    gradient_error: Number


@dataclass(frozen=True)
class Loss:
    backward_pass: Annotated[Count, About("From 1.")]
    fp32: Number
    value: Number


@dataclass(frozen=True)
class StepTime:
    """Median seconds. The two loops run one after the other, so the ratio has no interval."""

    fp32: Positive
    value: Positive

    @property
    def speedup(self) -> float:
        return self.fp32 / self.value


@dataclass(frozen=True, kw_only=True)
class TrainingResult(Result):
    kind: Literal["training"] = "training"

    steps: Annotated[Count, About("With those that were skipped.")] = 0
    skipped_steps: Count = 0
    metrics: Annotated[
        dict[str, Score], About("update_error, tensor_error and gradient_error, as relative L2.")
    ] = field(default_factory=dict)
    tensors: Annotated[tuple[TensorError, ...], About("The worst 200, in order.")] = field(
        default=(), repr=False
    )
    left_out: Annotated[tuple[str, ...], About("The tensors with no true gradient.")] = ()
    losses: Annotated[tuple[Loss, ...], About("At most 200.")] = field(default=(), repr=False)
    step_time: Annotated[StepTime | None, About("Where the hardware has the precision.")] = None


@dataclass(frozen=True)
class Worst:
    """The largest error among the outputs checked, in units in the last place.

    A kernel's has a `ratio` instead.
    """

    ulps: Annotated[Number, Default(None)]
    where: Annotated[str, Default("")]
    checked: Annotated[Count, Default(0)]
    ratio: Annotated[Finite | None, About("Over the reference's own error.")] = None


@dataclass(frozen=True, kw_only=True)
class OpResult(Result):
    """`mode` is "accuracy", or "speed" where the check went on to time the operator."""

    kind: Literal["op"] = "op"

    op: Literal["activation", "convolution", "gemm", "kernel"]
    shape: Annotated[
        dict[str, Any] | None, About("As `halfproof ops --list` gives it, or a kernel's sizes.")
    ] = None
    kernel: Annotated[str | None, About("What ran.")] = None
    algorithm: Annotated[str | None, About("The cuDNN algorithm that was pinned and ran.")] = None
    unpinned_kernel: Annotated[str | None, About("What PyTorch runs in place of that.")] = None
    unpinned_gflops: Annotated[Finite | None, About("The rate of PyTorch's own choice.")] = None

    errors: Annotated[
        dict[str, Worst], About("By direction, or for a kernel by output and gradient.")
    ] = field(default_factory=dict)
    declined: Annotated[tuple[str, ...], About("Where a kernel raised, and with what.")] = ()
    findings: Annotated[tuple[str, ...], About("Known faults that showed, and passed.")] = ()
    special_values: dict[str, str] = field(default_factory=dict)

    gflops: Finite | None = None
    peak_gflops: Annotated[
        Finite | None, About("The fastest seen here, at this precision and thread count.")
    ] = None
    efficiency: Finite | None = None
    bound: Annotated[str | None, About("memory or arithmetic.")] = None
    speedup: Annotated[
        Speedup | None, About("Over FP32. A kernel's is the lowest of its `speedups`.")
    ] = None
    speedups: Annotated[
        dict[str, Speedup], About("A kernel's, over its reference in the same precision.")
    ] = field(default_factory=dict)
    nhwc_speedup: Annotated[Speedup | None, About("Over NCHW.")] = None
    rivals: Annotated[dict[str, Finite | None], About("Seconds a call, its own first.")] = field(
        default_factory=dict
    )
    samples: _Seconds = field(default=(), repr=False)
    baseline_samples: _Seconds = field(default=(), repr=False)


ModelRow = AccuracyResult | SpeedResult | TrainingResult
Row = Annotated[ModelRow | OpResult, Checked(discriminator="kind")]
AnyRow = TypeVar("AnyRow", bound=Result)


def device_kind(device: str) -> str:
    """The device without its index: "cuda" for "cuda:1"."""
    return device.partition(":")[0]


def judged(rows: Iterable[AnyRow]) -> list[AnyRow]:
    return [row for row in rows if row.verdict != Verdict.SKIPPED]


def open_verdicts(rows: Iterable[Result]) -> set[Verdict]:
    """The verdicts of the rows that are not known failures."""
    return {row.verdict for row in rows if not row.waiver}


def of_kind(kind: type[AnyRow], rows: Iterable[Result]) -> list[AnyRow]:
    return [row for row in rows if isinstance(row, kind)]


def of_models(rows: Iterable[Result]) -> list[ModelRow]:
    return [row for row in rows if isinstance(row, ModelRow)]

"""The entry points of the checks, which pytest, the command and the library all go through.

A gate picks the limit that applies, runs the check, and adds to its result the command that
reproduces it and any waiver. The checks themselves are in accuracy.py and speed.py.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from halfproof.candidates.configuration import Configuration, Subject
from halfproof.casting.plan import Plan
from halfproof.check.accuracy import run_accuracy
from halfproof.check.enough_data import warn_if_too_small
from halfproof.check.fp32_cache import Fp32Cache
from halfproof.check.reproduce import reproduction
from halfproof.check.settings import Settings
from halfproof.check.shards import WHOLE, Shard
from halfproof.check.speed import DEFAULT_BUDGET, run_speed
from halfproof.record.limits import Limit, MemoryLimit, memory_limit
from halfproof.record.row_types import DiagnosisRecord
from halfproof.record.rows import AccuracyResult, Result, SpeedResult
from halfproof.record.verdicts import DIAGNOSABLE
from halfproof.tasks.case import Case

DEFAULT_MAX_DROP = 0.01
DEFAULT_MIN_SPEEDUP = 1.0

AnyResult = TypeVar("AnyResult", bound=Result)


def check_accuracy(
    case: Case,
    precision: Subject,
    *,
    mode: str | None = None,
    backend: str = "native",
    device: str = "cpu",
    max_drop: Limit = DEFAULT_MAX_DROP,
    plan: Plan | None = None,
) -> AccuracyResult:
    """Scores the case at a precision, or as a candidate, against stock FP32 on the same examples.

    `mode` defaults to the plan's mode, or to "autocast" if there is no plan.
    """
    configuration = Configuration.of(precision, mode, backend, device, plan=plan)
    return gate_accuracy(case, configuration, Policy(), max_drop)


def check_speed(
    case: Case,
    precision: Subject,
    *,
    mode: str | None = None,
    backend: str = "native",
    device: str = "cpu",
    min_speedup: float = DEFAULT_MIN_SPEEDUP,
    threads: int | None = None,
    plan: Plan | None = None,
    budget: float = DEFAULT_BUDGET,
    max_memory: MemoryLimit | str | None = None,
) -> SpeedResult:
    """Times `precision` against the same backend's FP32, for at most about `budget` seconds.

    At "fp32", a tuned backend is timed against stock FP32, and stock FP32 only reports its
    throughput. A candidate is timed against stock FP32, and against its own baseline if it has one.
    `max_memory` limits a pass's peak: bytes, "500MB", or a share of stock FP32's, as in "60%".
    """
    configuration = Configuration.of(precision, mode, backend, device, threads, plan)
    return gate_speed(
        case, configuration, Policy(), min_speedup, budget=budget, max_memory=max_memory
    )


class Diagnosed(Protocol):
    """What a gate needs of a `Diagnosis`, which it cannot import because that is a layer above."""

    @property
    def result(self) -> AccuracyResult: ...
    @property
    def confirmation(self) -> AccuracyResult | None: ...
    def to_dict(self) -> DiagnosisRecord: ...


@dataclass(frozen=True)
class Policy:
    """The options of a whole pytest run or command, which apply to each of its checks.

    A limit that is set here overrides pyproject.toml, which overrides the check's own argument.
    """

    settings: Settings = field(default_factory=Settings)
    max_drop: Limit | None = None
    min_speedup: float | None = None
    max_memory: MemoryLimit | None = None
    training_limits: Mapping[str, float] = field(default_factory=dict)

    diagnose: Callable[[Case, Configuration, Limit], Diagnosed] | None = None
    always_diagnose: bool = False  # by default, only a failure that a plan might fix is diagnosed

    # For the command that reproduces a result.
    model_arguments: Sequence[str] = ()  # the arguments that named the case
    candidate_address: str | None = None  # the argument of --candidate
    rerun: str | None = None  # a command to give where `halfproof check` cannot reproduce it

    progress: bool = False
    shard: Shard = WHOLE
    fp32_cache: Fp32Cache | None = None

    def apply_to(self, result: AnyResult) -> AnyResult:
        """Adds the rerun command if it is needed, and the waiver if this is a known failure."""
        if self.rerun and not (result.reproduce or "").startswith("halfproof "):
            result = replace(result, reproduce=self.rerun)
        return replace(result, waiver=self.settings.waiver(result))


def gate_accuracy(
    case: Case, configuration: Configuration, policy: Policy, max_drop: Limit = DEFAULT_MAX_DROP
) -> AccuracyResult:
    warn_if_too_small(case, max_drop_for(case, configuration, policy, max_drop))
    return _accuracy_and_diagnosis(case, configuration, policy, max_drop).result


def gate_speed(
    case: Case,
    configuration: Configuration,
    policy: Policy,
    min_speedup: float = DEFAULT_MIN_SPEEDUP,
    *,
    budget: float = DEFAULT_BUDGET,
    timed: bool = True,
    max_memory: MemoryLimit | str | None = None,
) -> SpeedResult:
    """If it is not `timed`, the model still runs once, and its audit and memory are judged."""
    names = _names(case, configuration)
    min_speedup = policy.min_speedup or policy.settings.limit("min-speedup", names) or min_speedup
    memory = None if max_memory is None else memory_limit(max_memory)
    memory = policy.max_memory or policy.settings.limit("max-memory", names) or memory

    result = run_speed(case, configuration, min_speedup, budget if timed else None, memory)

    limits: dict[str, object] = {}
    if not configuration.candidate.is_reference:  # the command refuses it for stock FP32
        limits["min_speedup"] = min_speedup
    limits["budget"] = budget
    if memory:
        limits["max_memory"] = memory
    return _completed(result, case, configuration, policy, limits)


@dataclass(frozen=True)
class JobResult:
    """A result, with the diagnosis that the command and `recommend` go on to use."""

    result: Any
    diagnosis: Any = None
    confirmation: AccuracyResult | None = None  # the check of the plan that the diagnosis found


def gate_jobs(
    configuration: Configuration, jobs: Mapping[Case, Policy]
) -> Iterator[tuple[Configuration, JobResult]]:
    """Checks the accuracy of several cases that share one model, such as an embedder's two jobs.

    Each result comes with the configuration as it then stands, including any plan found so far.
    """
    waiting = list(jobs)
    while waiting:
        case = waiting.pop(0)
        on_default_threads = replace(configuration, threads=None)
        job = _accuracy_and_diagnosis(case, on_default_threads, jobs[case], DEFAULT_MAX_DROP)
        if job.confirmation is not None and job.diagnosis.plan != configuration.candidate.plan:
            # Only one model ships, so every other job must be checked with this plan too.
            configuration = configuration.with_plan(job.diagnosis.plan)
            waiting = [other for other in jobs if other is not case]
        yield configuration, job


def max_drop_for(
    case: Case, configuration: Configuration, policy: Policy, max_drop: Limit = DEFAULT_MAX_DROP
) -> Limit:
    """The run's own limit, or else the one in the settings, or else `max_drop`."""
    names = _names(case, configuration)
    return policy.max_drop or policy.settings.limit("max-drop", names) or max_drop


def _accuracy_and_diagnosis(
    case: Case, configuration: Configuration, policy: Policy, max_drop: Limit
) -> JobResult:
    max_drop = max_drop_for(case, configuration, policy, max_drop)

    def completed(result: AccuracyResult) -> AccuracyResult:
        # The command refuses --max-drop for a task that has its own limit.
        limits: dict[str, object] = {"max_drop": max_drop} if case.task.takes_max_drop else {}
        return _completed(result, case, configuration, policy, limits)

    # A diagnosis starts by running the check, so there is no need to run it before one.
    if policy.diagnose is None or not policy.always_diagnose:
        result = run_accuracy(
            case,
            configuration,
            max_drop,
            progress=policy.progress,
            shard=policy.shard,
            cache=policy.fp32_cache,
        )
        plan_might_help = result.cause in DIAGNOSABLE and configuration.can_be_diagnosed
        if policy.diagnose is None or not plan_might_help:
            return JobResult(completed(result))

    diagnosis = policy.diagnose(case, configuration, max_drop)
    result = completed(replace(diagnosis.result, diagnosis=diagnosis.to_dict()))
    if diagnosis.confirmation is None:
        return JobResult(result, diagnosis)
    return JobResult(result, diagnosis, completed(diagnosis.confirmation))


def _names(case: Case, configuration: Configuration) -> dict[str, str]:
    # If `case` is not a Case, the check that follows says so.
    return configuration.names(getattr(case, "name", ""))


def _completed(
    result: AnyResult,
    case: Case,
    configuration: Configuration,
    policy: Policy,
    limits: dict[str, object],
) -> AnyResult:
    """Adds the command that reproduces the result, the case's notes, and any waiver."""
    command = reproduction(
        result,
        case,
        configuration.candidate,
        limits,
        policy.model_arguments,
        policy.candidate_address,
    )
    warnings = (*result.warnings, *case.task.caveats, *case.notes)
    return policy.apply_to(replace(result, reproduce=command, warnings=warnings))

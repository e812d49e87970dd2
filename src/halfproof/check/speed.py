"""The speed check: is this precision faster, and how much memory does it take?

It audits one batch to prove that the precision really runs, times the candidate against its
baseline in alternation, and then measures the memory of both.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import torch

from halfproof.audit.coverage import judge_share
from halfproof.candidates.audit import Audit
from halfproof.candidates.configuration import Configuration
from halfproof.check.rows import result_fields
from halfproof.check.session import Session, open_session
from halfproof.check.sketch import workload_of
from halfproof.check.skips import built_or_skipped
from halfproof.errors import UsageError
from halfproof.hardware import machine
from halfproof.hardware.precision import FP32
from halfproof.isolation.own_process import in_own_process_if_needed
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.record.limits import MemoryLimit, require_positive
from halfproof.record.recommendation import MIN_SPEEDUP
from halfproof.record.rows import Memory, SpeedResult, Speedup, Throughput
from halfproof.record.verdicts import Cause, Outcome, worst
from halfproof.stats.speed import judge_speed, median_ratio
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.timing.benchmark import Pass, Stopwatch, benchmark_pair, time_alone
from halfproof.timing.memory import judge_memory, largest, measure_memory

DEFAULT_BUDGET = 60.0
# Wider intervals from two nights would overlap across a 20% slowdown.
WIDEST_INTERVAL = 1.12
_STOCK_FP32_ROUNDS = 10
# Emulation can be 30 times slower than FP32. It is timed briefly, and only to show that.
_EMULATED_EXAMPLES = 2
_EMULATED_ROUNDS = 5
_EMULATED_BUDGET = 1.0


def run_speed(
    case: Case,
    configuration: Configuration,
    min_speedup: float,
    budget: float | None,
    max_memory: MemoryLimit | None = None,
) -> SpeedResult:
    """Times the configuration for at most about `budget` seconds.

    With no budget nothing is timed, but the model still runs, and its audit and memory are judged.
    """
    require_positive("min_speedup", min_speedup)
    if budget is not None:
        require_positive("budget", budget)
    built = built_or_skipped(case, configuration)
    if isinstance(built, Outcome):
        return SpeedResult(**result_fields(case, configuration, built))
    configuration = built
    candidate = configuration.candidate
    baseline = None if candidate.is_timed_as_shipped else candidate.baseline
    if baseline and (reason := baseline.why_unavailable()):
        return SpeedResult(**result_fields(case, configuration, Outcome(Cause.UNAVAILABLE, reason)))

    def check() -> SpeedResult:
        with open_session(case, configuration) as session:
            return _SpeedCheck(case, session, min_speedup).run(budget, max_memory)

    return in_own_process_if_needed(configuration, check)


def timed_pass(case: Case, batches: Sequence[Batch], runner: Runner) -> Pass:
    """The work that one timing covers: the task's timed call on each of the batches."""
    call = case.task.timed_call(case.call)
    return Pass([partial(runner.ready, batch, call) for batch in batches], runner.running)


class _SpeedCheck:
    def __init__(self, case: Case, session: Session, min_speedup: float) -> None:
        self._case = case
        self._session = session
        self._min_speedup = min_speedup
        self._configuration = replace(session.configuration, threads=torch.get_num_threads())
        self._candidate = session.configuration.candidate
        as_shipped = self._candidate.is_timed_as_shipped
        self._baseline = None if as_shipped else self._candidate.baseline

        self._whole_batches = list(islice(case.batches(), case.timed_batches))
        first = self._whole_batches[0]
        self._stock = session.reference(first)
        is_native = machine.is_native(self._configuration.precision, self._stock.device)
        self._is_emulated = not (is_native or as_shipped)
        if not self._is_emulated:
            self._batches = self._whole_batches
        elif self._candidate.is_user_supplied:  # it may take only whole batches
            self._batches = [first]
        else:
            self._batches = [first_examples(first, self._stock)]

    def run(self, budget: float | None, max_memory: MemoryLimit | None) -> SpeedResult:
        try:
            result = self._judge(budget, max_memory)
        except CandidateError as error:
            result = self._result(Outcome(Cause.ERROR, str(error)), module=error.module)
        return replace(result, fallbacks=tuple(self._session.fallbacks))

    def _judge(self, budget: float | None, max_memory: MemoryLimit | None) -> SpeedResult:
        # Without the audit, FP32 could be timed against itself, and pass as "no slower".
        audit = self._audit()
        if unproven := judge_share(self._candidate, audit):
            return self._result(unproven, audit)

        stock = self._stock
        runner = stock if self._candidate.is_reference else self._session.runner(self._candidate)
        call = self._case.task.timed_call(self._case.call)
        if budget is None:
            stock.outputs(self._batches[0], call)
            runner.outputs(self._batches[0], call)
            reason = "timing is off, as under xdist or --benchmark-disable."
            result = self._result(Outcome(Cause.NOT_TIMED, reason), audit)
        elif runner is stock:
            result = self._time_stock_alone(audit, budget)
        else:
            result = self._time_candidate(runner, audit, budget)

        batches = self._whole_batches if max_memory else [largest(self._whole_batches)]
        memory = measure_memory(runner, batches, call, audit)
        fp32_memory = memory
        if runner is not stock:
            fp32_memory = measure_memory(stock, batches, call, self._session.fp32_audit)
        result = replace(result, memory=memory, fp32_memory=fp32_memory)
        if max_memory:
            result = _with_memory_verdict(result, max_memory, memory, fp32_memory)
        return result

    def _audit(self) -> Audit:
        auditor = self._session.auditor(self._candidate)
        audit = auditor.audit(self._batches[0])
        auditor.compare_outputs(self._case.batches(), audit)
        return audit

    def _time_stock_alone(self, audit: Audit, budget: float) -> SpeedResult:
        stopwatch = Stopwatch(self._pass(self._stock), self._stock.device)
        samples = time_alone(stopwatch, _STOCK_FP32_ROUNDS, budget)
        rate = self._rate(samples)
        unit = self._case.task.unit
        return self._result(
            Outcome(None, f"the baseline runs {rate:,.1f} {unit} a second."),
            audit,
            examples=self._examples,
            unit=unit,
            throughput=Throughput(rate, rate, rate),
            samples=tuple(samples),
        )

    def _time_candidate(self, runner: Runner, audit: Audit, budget: float) -> SpeedResult:
        """Times it against its baseline, and against stock FP32 too if that is another model."""
        candidate = self._candidate
        stock = self._stock
        own_pass = self._pass(runner)
        baseline = self._session.runner(self._baseline) if self._baseline else stock

        # A backend's FP32 is judged against stock FP32 in a row of its own. A user-supplied
        # baseline has no such row, so the candidate must beat both.
        must_beat_both = (
            candidate.is_user_supplied and baseline is not stock and not self._is_emulated
        )
        if self._is_emulated:
            budget = _EMULATED_BUDGET
        elif must_beat_both:
            budget /= 2

        outcome, speedup, pairs = self._compare(baseline, own_pass, budget)
        baseline_samples, own_samples = zip(*pairs, strict=True)
        stock_speedup = None
        stock_pairs = pairs
        if must_beat_both:
            over_stock, stock_speedup, stock_pairs = self._compare(stock, own_pass, budget)
            outcome = _combined(outcome, baseline.candidate.name, over_stock)
        elif baseline is not stock:
            seconds_left = max(budget - sum(map(sum, pairs)), budget / 5)
            timings = benchmark_pair(self._pass(stock), own_pass, stock.device, seconds_left)
            # It goes on until it settles whether the report may say to ship this.
            _, stock_speedup, stock_pairs = judge_speed(timings, MIN_SPEEDUP)
            stock_speedup = replace(stock_speedup, limit=None)
        elif candidate.baseline:  # which was passed over
            stock_speedup = speedup

        stock_samples = [seconds for seconds, _ in stock_pairs]
        fp32_samples = own_samples if candidate.precision == FP32 else baseline_samples
        return self._result(
            outcome,
            audit,
            examples=self._examples,
            unit=self._case.task.unit,
            throughput=Throughput(
                self._rate(stock_samples), self._rate(fp32_samples), self._rate(own_samples)
            ),
            speedup=speedup,
            stock_speedup=stock_speedup,
            samples=own_samples,
            baseline_samples=baseline_samples,
        )

    def _compare(
        self, baseline: Runner, own_pass: Pass, seconds: float
    ) -> tuple[Outcome, Speedup, list[tuple[float, float]]]:
        """The verdict, the speed-up, and the baseline's and the candidate's time in each round."""
        timings = benchmark_pair(self._pass(baseline), own_pass, self._stock.device, seconds)
        if not self._is_emulated:
            return judge_speed(timings, self._min_speedup, WIDEST_INTERVAL)
        pairs = list(islice(timings, _EMULATED_ROUNDS))
        speedup = Speedup(median_ratio(pairs))
        reason = (
            f"this {self._configuration.device_type} only emulates "
            f"{self._configuration.precision}, at {speedup.value:.2f}x FP32's speed on "
            f"{self._examples} examples."
        )
        return Outcome(Cause.NO_HARDWARE, reason), speedup, pairs

    def _pass(self, runner: Runner) -> Pass:
        return timed_pass(self._case, self._batches, runner)

    @property
    def _examples(self) -> int:
        return sum(batch.size for batch in self._batches)

    def _rate(self, samples: Sequence[float]) -> float:
        """The task's units, such as examples or tokens, in a second."""
        units = sum(self._case.task.units_in(batch) for batch in self._batches)
        return units / median(samples)

    def _result(self, outcome: Outcome, audit: Audit | None = None, **fields: Any) -> SpeedResult:
        common = result_fields(self._case, self._configuration, outcome, audit)
        workload = workload_of(self._batches[0], self._whole_batches) if audit else None
        return SpeedResult(**common, workload=workload, **fields)


def first_examples(batch: Batch, stock: Runner) -> Batch:
    """The batch's first few examples, or all of it if the model cannot take a part."""
    small = batch.take(range(min(batch.size, _EMULATED_EXAMPLES)))
    try:
        stock.outputs(small)
    except UsageError:
        return batch
    return small


def _combined(over_baseline: Outcome, baseline_name: str, over_stock: Outcome) -> Outcome:
    """The worse of the two verdicts, with both reasons."""
    verdict = worst([over_baseline.verdict, over_stock.verdict])
    cause = over_baseline.cause if over_baseline.verdict == verdict else over_stock.cause
    reason = f"over {baseline_name}, {over_baseline.reason}\nOver stock FP32, {over_stock.reason}"
    return Outcome(cause, reason)


def _with_memory_verdict(
    result: SpeedResult, limit: MemoryLimit, memory: Memory, fp32_memory: Memory
) -> SpeedResult:
    """Memory can only make the verdict worse: it never turns unjudged speed into a pass."""
    outcome, allowed_bytes = judge_memory(memory, fp32_memory, limit)
    if outcome.cause and worst([outcome.verdict, result.verdict]) == outcome.verdict:
        result = replace(result, verdict=outcome.verdict, cause=outcome.cause)
    return replace(result, reason=f"{result.reason}\n{outcome.reason}", memory_limit=allowed_bytes)

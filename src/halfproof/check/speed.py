"""The speed check: is this precision faster, and how much memory does it take?

It audits one batch to prove that the precision really runs, times the candidate against its
baseline in alternation, and then measures the memory of both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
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
from halfproof.check.timed_work import EMULATED_EXAMPLES, TimedWork, first_examples
from halfproof.hardware import machine
from halfproof.hardware.precision import FP32
from halfproof.isolation.own_process import in_own_process_if_needed
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.record.limits import MemoryLimit, require_positive
from halfproof.record.median import ROUNDS
from halfproof.record.recommendation import MIN_SPEEDUP
from halfproof.record.rows import Memory, SpeedResult, Speedup, Throughput
from halfproof.record.verdicts import Cause, Outcome, worst
from halfproof.stats.speed import Timings, judge_speed, median_ratio
from halfproof.tasks.case import Case
from halfproof.timing.benchmark import Pass, Stopwatch, benchmark_pair, time_alone
from halfproof.timing.memory import judge_memory, largest, measure_memory

DEFAULT_BUDGET = 60.0
# Wider intervals from two nights would overlap across a 20% slowdown.
WIDEST_INTERVAL = 1.12
_STOCK_FP32_ROUNDS = 10
# Emulation can be 30 times slower than FP32. It is timed briefly, and only to show that.
_EMULATED_ROUNDS = 5
_EMULATED_BUDGET = 1.0
_PAIRS_TO_FIT = min(ROUNDS) + 1  # with one to spare
# Under this it is the budget that is too small, and less work would only add noise.
_LEAST_BUDGET_TO_CUT = 2.0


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
        batches = self._whole_batches
        if self._is_emulated:
            batches = [first]
            if not self._candidate.is_user_supplied:  # which may take only whole batches
                batches = [first_examples(first, EMULATED_EXAMPLES, self._stock)]
        self._audited = batches[0]
        self._whole_work = self._work = TimedWork(case, batches)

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
            stock.outputs(self._audited, call)
            runner.outputs(self._audited, call)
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
        audit = auditor.audit(self._audited)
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
            examples=self._work.examples,
            unit=unit,
            throughput=Throughput(rate, rate, rate),
            samples=tuple(samples),
        )

    def _time_candidate(self, runner: Runner, audit: Audit, budget: float) -> SpeedResult:
        """Times it against its baseline, and against stock FP32 too if that is another model."""
        candidate = self._candidate
        stock = self._stock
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

        outcome, speedup, pairs = self._compare(baseline, runner, budget, may_cut=True)
        baseline_samples, own_samples = zip(*pairs, strict=True)
        stock_speedup = None
        stock_pairs = pairs
        if must_beat_both:
            over_stock, stock_speedup, stock_pairs = self._compare(stock, runner, budget)
            outcome = _combined(outcome, baseline.candidate.name, over_stock)
        elif baseline is not stock:
            seconds_left = max(budget - sum(map(sum, pairs)), budget / 5)
            timings = self._timings(stock, runner, seconds_left)
            # It goes on until it settles whether the report may say to ship this.
            _, stock_speedup, stock_pairs = judge_speed(timings, MIN_SPEEDUP)
            stock_speedup = replace(stock_speedup, limit=None)
        elif candidate.baseline:  # which was passed over
            stock_speedup = speedup

        stock_samples = [seconds for seconds, _ in stock_pairs]
        fp32_samples = own_samples if candidate.precision == FP32 else baseline_samples
        result = self._result(
            outcome,
            audit,
            examples=self._work.examples,
            unit=self._case.task.unit,
            throughput=Throughput(
                self._rate(stock_samples), self._rate(fp32_samples), self._rate(own_samples)
            ),
            speedup=speedup,
            stock_speedup=stock_speedup,
            samples=own_samples,
            baseline_samples=baseline_samples,
        )
        if self._work is self._whole_work:
            return result
        note = f"to fit the budget, a timed pass was cut from {self._whole_work} to {self._work}."
        return replace(result, cut_short=True, warnings=(*result.warnings, note))

    def _compare(
        self, baseline: Runner, runner: Runner, seconds: float, may_cut: bool = False
    ) -> tuple[Outcome, Speedup, list[Timings]]:
        """The verdict, the speed-up, and the baseline's and the candidate's time in each round."""
        timings = self._timings(baseline, runner, seconds)
        if self._is_emulated:
            return self._show_emulation(timings)

        whole = first = next(timings)
        may_cut = may_cut and seconds >= _LEAST_BUDGET_TO_CUT
        while may_cut and self._cut_to_fit(sum(first), seconds):
            seconds = max(seconds - sum(first), seconds / 2)
            timings = self._timings(baseline, runner, seconds)
            first = next(timings)
        timings = chain([first], timings)
        outcome, speedup, pairs = judge_speed(timings, self._min_speedup, WIDEST_INTERVAL)
        if first is not whole:
            outcome = _unless_contradicted(outcome, whole, self._min_speedup)
        return outcome, speedup, pairs

    def _timings(self, baseline: Runner, runner: Runner, seconds: float) -> Iterator[Timings]:
        return benchmark_pair(self._pass(baseline), self._pass(runner), runner.device, seconds)

    def _cut_to_fit(self, pair_seconds: float, budget: float) -> bool:
        """Halves the work until the pairs that a verdict needs should fit. False if it did not."""
        before = self._work
        while pair_seconds > budget / _PAIRS_TO_FIT:
            half = self._work.halved(self._stock, may_split=not self._candidate.is_user_supplied)
            if half is None:
                break
            pair_seconds *= half.units / self._work.units
            self._work = half
        return self._work is not before

    def _show_emulation(self, timings: Iterator[Timings]) -> tuple[Outcome, Speedup, list[Timings]]:
        pairs = list(islice(timings, _EMULATED_ROUNDS))
        speedup = Speedup(median_ratio(pairs))
        reason = (
            f"this {self._configuration.device_type} only emulates "
            f"{self._configuration.precision}, at {speedup.value:.2f}x FP32's speed on "
            f"{self._work.examples} examples."
        )
        return Outcome(Cause.NO_HARDWARE, reason), speedup, pairs

    def _pass(self, runner: Runner) -> Pass:
        return self._work.pass_of(runner)

    def _rate(self, samples: Sequence[float]) -> float:
        """The task's units, such as examples or tokens, in a second."""
        return self._work.units / median(samples)

    def _result(self, outcome: Outcome, audit: Audit | None = None, **fields: Any) -> SpeedResult:
        common = result_fields(self._case, self._configuration, outcome, audit)
        workload = workload_of(self._audited, self._whole_batches) if audit else None
        return SpeedResult(**common, workload=workload, **fields)


def _unless_contradicted(outcome: Outcome, whole: Timings, min_speedup: float) -> Outcome:
    """A verdict on a part of the work stands only if one timing of all of it agrees."""
    ratio = median_ratio([whole])
    if outcome.cause == Cause.NOISY or (ratio > min_speedup) == (outcome.cause is None):
        return outcome
    return Outcome(
        Cause.NOISY,
        f"{outcome.reason}\nBut that is on a part of the work, and one timing of all of it gave "
        f"{ratio:.2f}x. To settle it, use a larger budget.",
    )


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

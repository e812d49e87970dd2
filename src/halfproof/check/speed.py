"""Is this precision worth it?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import torch

from halfproof.candidates.variant import Variant
from halfproof.check.own_process import where_it_is_safe
from halfproof.check.race import Pass, Stopwatch, race, time_alone
from halfproof.check.runner import CandidateError, Runner
from halfproof.check.session import Session, open_session, reason_to_skip_case, result_fields
from halfproof.check.share import judge_share
from halfproof.errors import UsageError
from halfproof.hardware import machine
from halfproof.hardware.precision import FP32
from halfproof.record.limits import require_positive
from halfproof.record.rows import SpeedResult, Speedup, Throughput
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.stats.speed import Timings, judge_speed, median_ratio
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case

DEFAULT_BUDGET = 60.0
_UNJUDGED_ROUNDS = 5
# Wider intervals from two nights would overlap across a 20% slowdown.
_WIDEST_INTERVAL = 1.12
# Emulation can be 30 times slower than FP32, and is shown only to say so.
_EMULATED_EXAMPLES, _EMULATED_BUDGET = 2, 1.0


def run_speed(
    case: Case, variant: Variant, min_speedup: float, budget: float | None
) -> SpeedResult:
    """With no budget, the model still runs once and is audited."""
    require_positive("min_speedup", min_speedup)
    if budget is not None:
        require_positive("budget", budget)
    if skipped := reason_to_skip_case(case, variant):
        return SpeedResult(**result_fields(case, variant, skipped))
    if (baseline := variant.candidate.baseline) and (why := baseline.why_unavailable()):
        return SpeedResult(**result_fields(case, variant, Outcome(Cause.UNAVAILABLE, why)))
    return where_it_is_safe(variant, partial(_measure, case, variant, min_speedup, budget))


def _measure(case: Case, variant: Variant, min_speedup: float, budget: float | None) -> SpeedResult:
    with open_session(case, variant) as session:
        variant = replace(variant, threads=torch.get_num_threads())
        try:
            result = _time(case, variant, session, min_speedup, budget)
        except CandidateError as error:
            fields = result_fields(case, variant, Outcome(Cause.ERROR, str(error)))
            result = SpeedResult(**fields, module=error.module)
    return replace(result, fallbacks=tuple(session.fallbacks))


def _time(
    case: Case, variant: Variant, session: Session, min_speedup: float, budget: float | None
) -> SpeedResult:
    candidate, batches = variant.candidate, list(islice(case.batches(), case.timed_batches))
    stock = session.reference(batches[0])
    emulated = not machine.is_native(variant.precision, stock.device)
    if emulated:  # what a user brings may take only whole batches
        batches = [batches[0] if candidate.is_brought else _small(batches[0], stock)]

    # FP32 raced against itself would pass as "no slower".
    audit = session.auditor(candidate).audit(batches[0])
    if unproven := judge_share(candidate, audit):
        return SpeedResult(**result_fields(case, variant, unproven, audit))
    if budget is None:
        untimed = Outcome(Cause.NOT_TIMED, "timing is off, as under xdist or --benchmark-disable.")
        return SpeedResult(**result_fields(case, variant, untimed, audit))

    examples, units = sum(batch.size for batch in batches), sum(map(case.task.units_in, batches))
    size: dict[str, Any] = {"examples": examples, "unit": case.task.unit}
    call = case.task.timed_call(case.call)

    def pass_of(runner: Runner) -> Pass:
        return Pass([partial(runner.ready, batch, call) for batch in batches], runner.running)

    if candidate.is_reference:
        samples = time_alone(Stopwatch(pass_of(stock), stock.device), 2 * _UNJUDGED_ROUNDS, budget)
        rate = units / median(samples)
        outcome = Outcome(None, f"the baseline runs {rate:,.1f} {case.task.unit} a second.")
        return SpeedResult(
            **result_fields(case, variant, outcome, audit),
            **size,
            throughput=Throughput(rate, rate, rate),
            samples=tuple(samples),
        )

    own = pass_of(session.runner(candidate))
    baseline = session.runner(candidate.baseline) if candidate.baseline else stock

    def against(rival: Runner, seconds: float) -> tuple[Outcome, Speedup, list[Timings]]:
        pairs = race(pass_of(rival), own, stock.device, seconds)
        if not emulated:
            return judge_speed(pairs, min_speedup, _WIDEST_INTERVAL)
        speedup = Speedup(median_ratio(drawn := list(islice(pairs, _UNJUDGED_ROUNDS))))
        reason = (
            f"this {variant.device_type} only emulates {variant.precision}, at "
            f"{speedup.value:.2f}x FP32's speed on {examples} examples."
        )
        return Outcome(Cause.NO_HARDWARE, reason), speedup, drawn

    # A backend's tuning is judged in its FP32 row. What a user brings has no such row.
    races_both = candidate.is_brought and baseline is not stock and not emulated
    budget = _EMULATED_BUDGET if emulated else budget / (1 + races_both)
    outcome, speedup, pairs = against(baseline, budget)
    baseline_samples, own_samples = zip(*pairs, strict=True)
    stock_samples: Sequence[float] = baseline_samples
    stock_speedup = None
    if races_both:
        over_stock, stock_speedup, pairs = against(stock, budget)
        outcome = _both(outcome, baseline.candidate.name, over_stock)
        stock_samples = [seconds for seconds, _ in pairs]
    elif baseline is not stock:
        alone = Stopwatch(pass_of(stock), stock.device)
        stock_samples = time_alone(alone, _UNJUDGED_ROUNDS, budget / 5)
    fp32_samples = own_samples if candidate.precision == FP32 else baseline_samples
    rates = (units / median(s) for s in (stock_samples, fp32_samples, own_samples))
    return SpeedResult(
        **result_fields(case, variant, outcome, audit),
        **size,
        throughput=Throughput(*rates),
        speedup=speedup,
        stock_speedup=stock_speedup,
        samples=own_samples,
        baseline_samples=baseline_samples,
    )


def _both(over_baseline: Outcome, baseline: str, over_stock: Outcome) -> Outcome:
    worse = min(over_baseline, over_stock, key=lambda outcome: list(Verdict).index(outcome.verdict))
    reason = f"over {baseline}, {over_baseline.reason}\nOver stock FP32, {over_stock.reason}"
    return Outcome(worse.cause, reason)


def _small(batch: Batch, stock: Runner) -> Batch:
    """The batch's first few examples, or all of it if the model cannot take a part."""
    small = batch.take(range(min(batch.size, _EMULATED_EXAMPLES)))
    try:
        stock.outputs(small)
    except UsageError:
        return batch
    return small

"""Is this precision worth it?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median

import torch

from halfproof.backends.plan import Plan
from halfproof.batch import Batch
from halfproof.case import Case
from halfproof.checks.bench import (
    Bench,
    judge_audit,
    open_bench,
    reason_to_skip_case,
    result_fields,
)
from halfproof.checks.own_process import where_it_is_safe
from halfproof.checks.reproduce import with_reproduction
from halfproof.errors import UsageError
from halfproof.judge.limits import require_positive
from halfproof.judge.speed import Speedup, judge_speed, median_ratio
from halfproof.judge.verdicts import Cause, Ruling
from halfproof.measure import machine
from halfproof.measure.runner import CandidateError, Runner
from halfproof.measure.timing import Stopwatch, interleave, time_alone, warm_up
from halfproof.results import SpeedResult, Throughput
from halfproof.variant import Variant

DEFAULT_BUDGET = 60.0
_UNJUDGED_ROUNDS = 5
# Wider intervals from two nights would overlap across a 20% slowdown.
_WIDEST_INTERVAL = 1.12
# Emulation can be 30 times slower than FP32, and is shown only to say so.
_EMULATED_EXAMPLES, _EMULATED_BUDGET = 2, 1.0


def check_speed(
    case: Case,
    precision: str,
    *,
    mode: str | None = None,
    backend: str = "native",
    device: str = "cpu",
    min_speedup: float = 1.0,
    threads: int | None = None,
    plan: Plan | None = None,
    budget: float = DEFAULT_BUDGET,
) -> SpeedResult:
    """Races `precision` against the same backend's FP32, for at most about `budget` seconds.

    At "fp32" a tuned backend races native FP32, and native FP32 only reports its throughput.
    """
    variant = Variant.of(precision, mode, backend, device, threads, plan)
    result = run_speed(case, variant, min_speedup, budget)
    return with_reproduction(result, case, min_speedup=min_speedup, budget=budget)


def run_speed(
    case: Case, variant: Variant, min_speedup: float, budget: float, *, timed: bool = True
) -> SpeedResult:
    """With `timed` false, the model still runs once and is audited."""
    require_positive("min_speedup", min_speedup)
    require_positive("budget", budget)
    if skipped := reason_to_skip_case(case, variant):
        return SpeedResult(**result_fields(case, variant, skipped))
    measure = partial(_measure, case, variant, min_speedup, budget if timed else None)
    return where_it_is_safe(variant, measure)


def _measure(case: Case, variant: Variant, min_speedup: float, budget: float | None) -> SpeedResult:
    with open_bench(case, variant) as bench:
        variant = replace(variant, threads=torch.get_num_threads())
        try:
            result = _race(case, variant, bench, min_speedup, budget)
        except CandidateError as error:
            fields = result_fields(case, variant, Ruling(Cause.ERROR, str(error)))
            result = SpeedResult(**fields, module=error.module)
    return replace(result, fallbacks=tuple(bench.fallbacks))


def _race(
    case: Case, variant: Variant, bench: Bench, min_speedup: float, budget: float | None
) -> SpeedResult:
    batches = list(islice(case.batches(), case.timed_batches))
    native = bench.reference(batches[0])
    emulated = not machine.is_native(variant.precision, native.device)
    if emulated:
        batches = [_small(batches[0], native)]
    is_low, is_tuned = variant.precision != "fp32", variant.backend != "native"

    # FP32 raced against itself would pass as "no slower".
    audit = bench.auditor(variant).audit(batches[0])
    if unproven := judge_audit(variant, audit):
        return SpeedResult(**result_fields(case, variant, unproven, audit))
    if budget is None:
        untimed = Ruling(Cause.NOT_TIMED, "timing is off, as under xdist or --benchmark-disable.")
        return SpeedResult(**result_fields(case, variant, untimed, audit))

    candidate = bench.runner(variant) if is_low or is_tuned else native
    examples = sum(batch.size for batch in batches)
    if candidate is native:
        samples = time_alone(Stopwatch(native, batches), 2 * _UNJUDGED_ROUNDS, budget)
        rate = examples / median(samples)
        ruling = Ruling(None, f"the baseline runs {rate:,.1f} examples a second.")
        return SpeedResult(
            **result_fields(case, variant, ruling, audit),
            examples=examples,
            throughput=Throughput(rate, rate, rate),
            samples=tuple(samples),
        )

    own_fp32 = Variant("fp32", backend=variant.backend, device=variant.device)
    baseline = bench.runner(own_fp32) if is_low and is_tuned else native
    stopwatches = Stopwatch(baseline, batches), Stopwatch(candidate, batches)
    warm_up(*stopwatches)
    if emulated:
        budget = _EMULATED_BUDGET
        pairs = list(islice(interleave(*stopwatches, budget), _UNJUDGED_ROUNDS))
        speedup = Speedup(median_ratio(pairs))
        ruling = Ruling(
            Cause.NO_HARDWARE,
            f"this {variant.device_type} only emulates {variant.precision}, at "
            f"{speedup.value:.2f}x FP32's speed on {examples} examples.",
        )
    else:
        race = interleave(*stopwatches, budget)
        ruling, speedup, pairs = judge_speed(race, min_speedup, _WIDEST_INTERVAL)

    baseline_samples, candidate_samples = zip(*pairs, strict=True)
    native_samples: Sequence[float] = baseline_samples
    if baseline is not native:
        native_samples = time_alone(Stopwatch(native, batches), _UNJUDGED_ROUNDS, budget / 5)
    fp32_samples = baseline_samples if is_low else candidate_samples
    rates = (examples / median(s) for s in (native_samples, fp32_samples, candidate_samples))
    return SpeedResult(
        **result_fields(case, variant, ruling, audit),
        examples=examples,
        throughput=Throughput(*rates),
        speedup=speedup,
        samples=candidate_samples,
        baseline_samples=baseline_samples,
    )


def _small(batch: Batch, native: Runner) -> Batch:
    """The batch's first few examples, or all of it if the model cannot take a part."""
    small = batch.take(range(min(batch.size, _EMULATED_EXAMPLES)))
    try:
        native.outputs(small)
    except UsageError:
        return batch
    return small

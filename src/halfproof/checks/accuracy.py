"""May the model ship at this precision?"""

import warnings
from collections.abc import Iterable
from functools import partial
from itertools import chain

from tqdm import tqdm

from halfproof.backends.plan import Plan
from halfproof.batch import Batch
from halfproof.case import Case
from halfproof.checks.bench import judge_audit, open_bench, reason_to_skip_case, result_fields
from halfproof.checks.own_process import where_it_is_safe
from halfproof.checks.reproduce import with_reproduction
from halfproof.errors import UsageError
from halfproof.judge.accuracy import judge_accuracy
from halfproof.judge.limits import Limit, as_share, require_fraction
from halfproof.judge.verdicts import Cause, Ruling, Verdict
from halfproof.measure.merge import merged
from halfproof.measure.predictions import Evidence, changes_in, gather_evidence
from halfproof.measure.shards import WHOLE, Shard
from halfproof.progress import progress_bar
from halfproof.results import AccuracyResult, ChangedExample
from halfproof.text import printable
from halfproof.variant import Variant

_TOKEN_SHARE = 0.05


def check_accuracy(
    case: Case,
    precision: str,
    *,
    mode: str | None = None,
    backend: str = "native",
    device: str = "cpu",
    max_drop: Limit = 0.01,
    plan: Plan | None = None,
) -> AccuracyResult:
    """Scores the case at `precision` against native FP32, on the same examples.

    `mode` is "autocast" unless it, or the plan, says "cast".
    """
    variant = Variant.of(precision, mode, backend, device, plan=plan)
    return with_reproduction(run_accuracy(case, variant, max_drop), case, max_drop=max_drop)


def run_accuracy(
    case: Case, variant: Variant, max_drop: Limit, *, progress: bool = False, shard: Shard = WHOLE
) -> AccuracyResult:
    """Under torchrun every rank must call it, and each gets the result for all the data."""
    require_fraction("max_drop", as_share(max_drop))
    measure = partial(_measure, case, variant, progress, shard)
    parts = shard.gather(reason_to_skip_case(case, variant) or where_it_is_safe(variant, measure))
    evidence, fallbacks = [], dict[str, None]()
    for part in parts:
        if isinstance(part, Ruling):
            return AccuracyResult(**result_fields(case, variant, part))
        evidence.append(part[0])
        fallbacks |= part[1]
    return accuracy_result(case, variant, merged(evidence), max_drop, tuple(fallbacks))


def _measure(
    case: Case, variant: Variant, progress: bool, shard: Shard
) -> tuple[Evidence, dict[str, None]]:
    with open_bench(case, variant) as bench:
        batches = case.batches()
        first = next(batches)
        fp32, candidate = bench.reference(first), bench.runner(variant)
        auditor = bench.auditor(variant)
        with scoring_progress(case, chain([first], batches), progress) as stream:
            evidence = gather_evidence(case.task, stream, fp32, candidate, auditor, shard=shard)
    return evidence, bench.fallbacks


def scoring_progress(case: Case, batches: Iterable[Batch], shown: bool) -> "tqdm[Batch]":
    total = len(case.data) if isinstance(case.data, list | tuple) else None
    return progress_bar("Scoring batches", shown, batches, total)


def accuracy_result(
    case: Case, variant: Variant, evidence: Evidence, max_drop: Limit, fallbacks: tuple[str, ...]
) -> AccuracyResult:
    if stopped := _reason_it_stopped(evidence):
        module = evidence.error.module if evidence.error and stopped.cause == Cause.ERROR else None
        fields = result_fields(case, variant, stopped)
        return AccuracyResult(**fields, module=module, fallbacks=fallbacks)
    if not evidence.examples:
        raise UsageError("No example has a target: they are all -100.")

    finding = judge_accuracy(evidence.tally, max_drop, case.reference)
    rulings = _nonfinite(evidence), judge_audit(variant, evidence.audit), finding.ruling
    ruling = min(filter(None, rulings), key=lambda each: each.verdict != Verdict.FAIL)
    changed, worst = changes_in(evidence)
    cautions = _cautions(evidence, variant)
    for caution in cautions:
        warnings.warn(printable(f"{case.name}: {caution}"), stacklevel=1)
    return AccuracyResult(
        **result_fields(case, variant, ruling, evidence.audit),
        examples=evidence.examples,
        data_fingerprint=str(evidence.fingerprint),
        changed=changed,
        metrics=finding.metrics,
        classes=finding.classes,
        changed_examples=tuple(
            ChangedExample(change.index, change.description, case.text_of(change.index))
            for change in worst
        ),
        fallbacks=fallbacks,
        warnings=cautions,
    )


def _reason_it_stopped(evidence: Evidence) -> Ruling | None:
    if evidence.unrepeatable_batch is not None:
        return Ruling(
            Cause.NONDETERMINISTIC,
            f"two FP32 runs of batch {evidence.unrepeatable_batch} disagree, so no change can be "
            "put down to precision.\nLook for dropout that ignores eval(), sampling, or state "
            "kept between calls.",
        )
    return Ruling(Cause.ERROR, str(evidence.error)) if evidence.error else None


def _nonfinite(evidence: Evidence) -> Ruling | None:
    if not evidence.nonfinite:
        return None
    reason = (
        f"{evidence.nonfinite:,} of {evidence.examples:,} examples have a NaN, or an infinity "
        "that FP32 lacks."
    )
    if evidence.nonfinite_in_fp32:
        reason += f" FP32 itself gives NaN on {evidence.nonfinite_in_fp32:,}: mend that first."
    return Ruling(Cause.NONFINITE, reason)


def _cautions(evidence: Evidence, variant: Variant) -> tuple[str, ...]:
    if variant.plan and 0 < (share := evidence.audit.share(variant.precision)) < _TOKEN_SHARE:
        return (f"the plan leaves only {share:.2%} of the work in {variant.precision}.",)
    return ()

"""The accuracy check: may the model ship at this precision?

`run_accuracy` is the whole check, and the functions below it are its steps, in order:

1. Skip the check if this machine cannot run the configuration. Export the model if it needs that.
2. Make the two sides, stock FP32 and the candidate, each with its own copy of the model.
3. Run both sides on every batch, and gather evidence of how their outputs differ.
4. Judge that evidence against the limit, and write the result.
"""

import warnings
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import chain

from tqdm import tqdm

from halfproof.audit.coverage import judge_share
from halfproof.candidates.configuration import Configuration
from halfproof.check.evidence import (
    LISTED_EXAMPLES,
    Change,
    Evidence,
    changes_in,
    gather_evidence,
    merged,
)
from halfproof.check.fp32_baseline import Fp32Itself
from halfproof.check.fp32_cache import Fp32Cache, StaleCacheError, outside_state
from halfproof.check.rows import result_fields
from halfproof.check.session import open_session
from halfproof.check.shards import WHOLE, Shard
from halfproof.check.skips import built_or_skipped
from halfproof.errors import UsageError
from halfproof.isolation.own_process import in_own_process_if_needed
from halfproof.progress import progress_bar
from halfproof.record.formatting import counted
from halfproof.record.limits import Limit, as_share, require_fraction
from halfproof.record.rows import AccuracyResult, ChangedExample
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.record.verdicts import worst as worst_verdict
from halfproof.stats.slices import FEWEST_EXAMPLES
from halfproof.tasks.accumulator import Judgement
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.judge_slices import judge_slices
from halfproof.tasks.judging import judge_accuracy
from halfproof.text import printable


def run_accuracy(
    case: Case,
    configuration: Configuration,
    max_drop: Limit,
    *,
    progress: bool = False,
    shard: Shard = WHOLE,
    cache: Fp32Cache | None = None,
) -> AccuracyResult:
    """Compares the configuration with stock FP32 on all of the case's data.

    Under torchrun, every rank must call this. Each runs its own shard of the batches, and each
    gets the result for the whole data set.
    """
    require_fraction("max_drop", as_share(max_drop))
    if configuration.candidate.needs_own_process:
        cache = None  # its file cannot be sent to another process

    this_rank: Outcome | tuple[Evidence, list[str]]
    built = built_or_skipped(case, configuration)
    if isinstance(built, Outcome):
        this_rank = built
    else:
        configuration = built
        run = partial(_run_shard, case, configuration, progress, shard, cache)
        this_rank = in_own_process_if_needed(configuration, run)

    # A rank that skipped takes part too, or the others would wait for it for ever.
    evidence: list[Evidence] = []
    fallbacks: list[str] = []
    for part in shard.gather(this_rank):
        if isinstance(part, Outcome):
            return AccuracyResult(**result_fields(case, configuration, part))
        rank_evidence, rank_fallbacks = part
        evidence.append(rank_evidence)
        fallbacks += [each for each in rank_fallbacks if each not in fallbacks]

    whole = merged(case.task, evidence)
    return accuracy_result(case, configuration, whole, max_drop, tuple(fallbacks))


def _run_shard(
    case: Case, configuration: Configuration, progress: bool, shard: Shard, cache: Fp32Cache | None
) -> tuple[Evidence, list[str]]:
    """The evidence from this shard's batches, and where a tuned operator fell back to stock."""
    with suppress(StaleCacheError):
        return _run_both_sides(case, configuration, progress, shard, cache)
    return _run_both_sides(case, configuration, progress, shard, cache=None)


def _run_both_sides(
    case: Case, configuration: Configuration, progress: bool, shard: Shard, cache: Fp32Cache | None
) -> tuple[Evidence, list[str]]:
    with open_session(case, configuration) as session:
        batches = case.batches()
        first = next(batches)
        fp32 = session.reference(first, cache)
        if isinstance(configuration.candidate, Fp32Itself):
            candidate = fp32
        else:
            candidate = session.runner(configuration.candidate)
        # Watching a model changes how it runs, so the audit has a third copy.
        auditor = session.auditor(configuration.candidate)

        entry = session.cache_entry
        with scoring_progress(case, chain([first], batches), progress) as stream:
            evidence = gather_evidence(
                case.task,
                stream,
                fp32,
                candidate,
                auditor,
                shard=shard,
                cache=entry,
                order=case.order,
                slices=case.slices,
            )
        if entry:
            # Taken last, so that the model's own writes, as to a counter, do not make it stale.
            entry.outside_state = outside_state(case.task, fp32.overlay.places)
    return evidence, list(session.fallbacks)


def scoring_progress(case: Case, batches: Iterable[Batch], shown: bool) -> "tqdm[Batch]":
    total = len(case.data) if isinstance(case.data, Sequence) else None
    return progress_bar("Scoring batches", shown, batches, total)


def accuracy_result(
    case: Case,
    configuration: Configuration,
    evidence: Evidence,
    max_drop: Limit,
    fallbacks: tuple[str, ...],
) -> AccuracyResult:
    """Judges the evidence from the whole data set."""
    if stopped := _reason_it_stopped(evidence):
        module = evidence.error.module if evidence.error and stopped.cause == Cause.ERROR else None
        fields = result_fields(case, configuration, stopped)
        return AccuracyResult(
            **fields, module=module, fp16_overflow=evidence.fp16_overflow, fallbacks=fallbacks
        )
    if not evidence.examples and evidence.calibration.examples:
        raise UsageError("Every example calibrated the quantiser, so none is left to judge it.")
    if not evidence.examples:
        raise UsageError("No example has a target: they are all -100, None or NaN.")

    if isinstance(case.slices, Sized) and len(case.slices) != evidence.examples_read:
        raise UsageError(
            f"slices has {len(case.slices):,} names, but the data has "
            f"{evidence.examples_read:,} examples."
        )

    judgement = _judge_score(case, evidence, max_drop)
    slices = judge_slices(
        judgement.slice_metrics, evidence.slices.positions, max_drop, case.max_slice_drop
    )
    on_slices = slices[0].outcome if slices else None
    outcome = _deciding_outcome(
        _judge_finiteness(evidence),  # Are the outputs finite?
        judge_share(configuration.candidate, evidence.audit),  # Did the precision really run?
        judgement.outcome,  # Is the score within the limit?
        on_slices,  # Does that hide a part of the data that broke?
    )

    changed, worst = changes_in(evidence)
    if outcome is on_slices:
        worst = [Change(*each) for each in slices[0].worst_examples(LISTED_EXAMPLES)]
    fields = result_fields(case, configuration, outcome, evidence.audit)
    for warning in fields["warnings"]:
        warnings.warn(printable(f"{case.name}: {warning}"), stacklevel=1)
    if judgement.labelled:
        note = (
            f"the drop in accuracy is over all {evidence.examples:,} examples. FP32's accuracy is "
            f"estimated from the {judgement.labelled:,} labelled."
        )
        if slices:
            note += " A slice's scores take FP32 to be right wherever there is no label."
        fields["warnings"] += (note,)
    if case.slices is not None and judgement.slice_metrics and not slices:
        note = (
            f"no slice was judged. A slice needs at least {FEWEST_EXAMPLES} examples, and must be "
            "only a part of the data."
        )
        fields["warnings"] += (note,)
    if left_out := evidence.calibration.examples:
        note = f"the verdict leaves out {counted(left_out, 'example')} that calibration used."
        fields["warnings"] += (note,)
    return AccuracyResult(
        **fields,
        examples=_examples_judged(evidence),
        data_fingerprint=str(evidence.fingerprint),
        workload=evidence.workload,
        sketch=evidence.sketcher.sketch(evidence.fingerprint),
        changed=changed,
        fp16_overflow=evidence.fp16_overflow,
        metrics=judgement.metrics,
        classes=judgement.classes,
        slices=tuple(each.as_stored() for each in slices),
        labelled=judgement.labelled,
        to_label=judgement.to_label,
        changed_examples=tuple(_changed_example(case, change, outcome) for change in worst),
        fallbacks=fallbacks,
    )


def _judge_score(case: Case, evidence: Evidence, max_drop: Limit) -> Judgement:
    whole = None
    if case.reference and evidence.calibration.examples:
        whole = case.task.new_accumulator()
        whole.merge(evidence.accumulator)
        whole.merge(evidence.calibration)
    return judge_accuracy(evidence.accumulator, max_drop, case.reference, whole)


def _reason_it_stopped(evidence: Evidence) -> Outcome | None:
    if evidence.unrepeatable_batch is not None:
        return Outcome(
            Cause.NONDETERMINISTIC,
            f"two FP32 runs of batch {evidence.unrepeatable_batch} disagree, so no change can be "
            "put down to precision.\nLook for dropout that ignores eval(), sampling, or state "
            "kept between calls.",
        )
    if evidence.error:
        return Outcome(Cause.ERROR, str(evidence.error))
    return None


def _judge_finiteness(evidence: Evidence) -> Outcome | None:
    if not evidence.nonfinite:
        return None
    reason = (
        f"{evidence.nonfinite:,} of {_examples_judged(evidence):,} examples have a NaN, or an "
        "infinity that FP32 lacks."
    )
    if evidence.nonfinite_in_fp32:
        reason += f" FP32 itself gives NaN on {evidence.nonfinite_in_fp32:,}: fix that first."
    return Outcome(Cause.NONFINITE, reason)


def _deciding_outcome(*outcomes: Outcome | None) -> Outcome:
    """The first of the most serious verdict. None is a test that found nothing wrong."""
    found = [outcome for outcome in outcomes if outcome is not None]
    verdict = worst_verdict(outcome.verdict for outcome in found)
    return next(outcome for outcome in found if outcome.verdict == verdict)


def _examples_judged(evidence: Evidence) -> int:
    """Examples with no target count only in a verdict about NaN, which any of them can cause."""
    if evidence.nonfinite:
        return evidence.examples + evidence.unscored
    return evidence.examples


def _changed_example(case: Case, change: Change, outcome: Outcome) -> ChangedExample:
    # Reports get uploaded, so they quote the user's text only when there is something to fix.
    if outcome.verdict != Verdict.PASS:
        return ChangedExample(change.index, change.description, case.text_of(change.index))
    return ChangedExample(change.index, "" if case.task.quotes_text else change.description)

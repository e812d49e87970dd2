"""The pass over the data that an accuracy check makes, and the evidence that it gathers.

Both sides run each batch in turn, so that no shuffle can unpair their examples.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from halfproof.audit.auditor import Auditor
from halfproof.candidates.audit import Audit
from halfproof.check.fp32_cache import CacheEntry
from halfproof.check.fp32_side import Fp32Outputs, Fp32Side
from halfproof.check.shards import WHOLE, Shard
from halfproof.check.sketch import Sketcher, workload_of
from halfproof.errors import UsageError
from halfproof.identity.inputs import input_keys
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.record.rows import Overflow
from halfproof.record.sources import Workload
from halfproof.stats.related import Origin, Origins
from halfproof.tasks.accumulator import Accumulator, Pair, Unscored
from halfproof.tasks.base import Task
from halfproof.tasks.batch import Batch
from halfproof.tasks.fingerprint import Fingerprint
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.slices import SliceMembers, Slices, named_slices

LISTED_EXAMPLES = 5
# Auditing a batch costs a pass over it, so audits thin out as the data goes on.
_AUDITED_BATCHES = (0, 32, 512)


@dataclass(frozen=True, order=True)
class Change:
    """An example that changed, for the list of the worst."""

    harm: float
    index: int  # the example's position in the data, from 0
    description: str


@dataclass
class Evidence:
    """What one pass found. It stopped early if `error` or `unrepeatable_batch` is set."""

    accumulator: Accumulator[Any]
    calibration: Accumulator[Any]  # the examples that a quantiser saw, which are not judged
    audit: Audit = field(default_factory=Audit)
    workload: Workload = field(default_factory=Workload)  # of the audit
    sketcher: Sketcher = field(default_factory=Sketcher)
    examples: int = 0
    unscored: int = 0  # further examples, which were run only to look for NaN
    changed: int = 0
    nonfinite: int = 0
    nonfinite_in_fp32: int = 0
    worst_changes: list[Change] = field(default_factory=list)
    slices: SliceMembers = field(default_factory=SliceMembers)
    fp16_overflow: Overflow | None = None
    unrepeatable_batch: int | None = None
    error: CandidateError | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)  # of every shard's data
    batches: int = 0  # that this shard has finished
    examples_read: int = 0  # by every shard, with those that are left out


@dataclass(frozen=True)
class Compared:
    """A task's pair for one example, and whether that example's outputs were finite."""

    pair: Pair
    nonfinite: bool
    nonfinite_cause: str = ""
    slices: Collection[str | None] = ()

    @property
    def changed(self) -> bool:
        return self.nonfinite or self.pair.changed

    @property
    def harm(self) -> float:
        return torch.inf if self.nonfinite else self.pair.harm

    def describe(self) -> str:
        if self.nonfinite:
            return self.nonfinite_cause or "the output is not finite"
        return self.pair.describe()


class _Suspect(NamedTuple):
    """A batch to run again in FP32, since randomness there would look like harm."""

    harm: tuple[float, float]  # the worst example's, and then all of theirs
    number: int
    batch: Batch
    fp32: Fp32Outputs


def gather_evidence(
    task: Task,
    batches: Iterable[Batch],
    fp32: Runner,
    candidate: Runner,
    auditor: Auditor,
    observe: Callable[[Batch, Sequence[Compared | None] | None], None] | None = None,
    shard: Shard = WHOLE,
    cache: CacheEntry | None = None,
    order: Sequence[int] = (),
    slices: Slices | None = None,
) -> Evidence:
    """Runs both sides on every batch. It stops if the candidate raises or FP32 does not repeat.

    `observe` is shown each batch with its examples, or with None if the candidate raised.
    `order` and `slices` are the case's.
    """
    evidence = Evidence(task.new_accumulator(), task.new_accumulator())
    origins = Origins(order)
    fp32_side = Fp32Side(task, fp32, cache)
    is_fp16 = candidate.candidate.precision.name == "fp16"
    # The batch that changed the most, among the cache's hits and among the others.
    suspects: dict[bool, _Suspect] = {}
    first_other_batch = _fingerprint_other_batches(task, evidence.fingerprint)
    evidence.sketcher = Sketcher(other_batches=evidence.fingerprint)

    for number, batch in enumerate(_labelled_alike(task, batches)):
        evidence.fingerprint.add(batch)
        keys = input_keys(batch)
        if not shard.owns(number):
            for key in keys:  # one of this shard's examples may repeat it
                origins.next(key)
            continue
        as_given = batch

        # Run FP32, and then the candidate.
        outputs = fp32_side.outputs(batch)
        before = outputs.predictions
        batch = task.labelled(batch, before)
        examples: list[Compared | None] = []
        try:
            # The audit comes first, since it stops a copy that would reach the original model.
            if number in _AUDITED_BATCHES:
                evidence.audit.merge(auditor.audit(batch))
                evidence.workload += workload_of(as_given)
            if number == 0 and first_other_batch is not None:
                evidence.audit.merge(auditor.audit_by_sample(first_other_batch))
                evidence.workload += workload_of(first_other_batch)
            after = _predict(task, batch, before, candidate)
            examples = _paired(task, batch, before, after)
            auditor.compare_outputs([batch], evidence.audit)
        except CandidateError as error:
            evidence.error = error
        if is_fp16 and number in _AUDITED_BATCHES and not evidence.fp16_overflow:
            evidence.fp16_overflow = fp32_side.fp16_overflow(batch)

        calibrated = [key in candidate.candidate.calibration_keys for key in keys]
        if len(keys) != len(examples):  # the inputs' first dimension is not the batch
            keys = [None] * len(examples)
            calibrated = [any(calibrated)] * len(examples)
        batch_origins = [origins.next(key) for key in keys]
        examples = _with_slices(examples, task, slices, as_given, batch_origins)
        if observe:
            observe(batch, None if evidence.error else examples)

        # Precision is to blame only if FP32 repeats itself. That is tested now for an error, the
        # first batch and the first change, and at the end for the largest change.
        harms = [example.harm for example in examples if example and example.changed]
        is_first = number == 0 or (harms and not evidence.changed)
        if evidence.error or (is_first and not outputs.is_cache_hit):
            if not fp32_side.repeats(outputs, batch):
                evidence.unrepeatable_batch = number
        elif harms or outputs.is_cache_hit:
            harm = max(harms, default=-torch.inf), sum(map(abs, harms))
            worst = suspects.get(outputs.is_cache_hit)
            if worst is None or harm > worst.harm:
                suspects[outputs.is_cache_hit] = _Suspect(harm, number, batch, outputs)
        if evidence.error or evidence.unrepeatable_batch is not None:
            return evidence

        _add_examples(evidence, examples, batch_origins, calibrated)
        evidence.sketcher.add(as_given, keys, _scored(examples, batch_origins), before, after)
        evidence.nonfinite_in_fp32 += int(before.nonfinite(before, len(examples)).sum())
        evidence.batches += 1

    for suspect in suspects.values():
        if not fp32_side.repeats(suspect.fp32, suspect.batch):
            evidence.unrepeatable_batch = suspect.number
            return evidence
    evidence.examples_read = origins.count
    fp32_side.commit_to_cache()
    return evidence


def _fingerprint_other_batches(task: Task, fingerprint: Fingerprint) -> Batch | None:
    """Adds the task's own batches, such as documents, to the fingerprint.

    Returns the first that the candidate runs.
    """
    for batch in task.fp32_batches():
        fingerprint.add(batch)
    first = None
    for batch in task.other_batches():
        fingerprint.add(batch)
        if first is None:
            first = batch
    return first


def _labelled_alike(task: Task, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Refuses data of which only part has targets, since one score cannot cover both parts."""
    firsts: dict[bool | None, int] = {}
    for number, batch in enumerate(batches):
        firsts.setdefault(task.has_targets(batch), number)
        if True in firsts and False in firsts and not task.mixes_unlabelled:
            raise UsageError(
                f"Batch {firsts[True]} has targets, and batch {firsts[False]} has none. Give "
                "targets for every batch or for none, or make a case of each part."
            )
        yield batch


def compare(
    task: Task, batch: Batch, before: Predictions, candidate: Runner
) -> list[Compared | None]:
    """Runs the candidate on a batch, and pairs each example with FP32's predictions, `before`."""
    return _paired(task, batch, before, _predict(task, batch, before, candidate))


def _predict(task: Task, batch: Batch, before: Predictions, candidate: Runner) -> Predictions:
    # `Fp32Itself` is given the FP32 side as its runner, which has just run this batch.
    is_fp32_side = candidate.reference is None and candidate.candidate.is_reference
    return before if is_fp32_side else candidate.predict(task, batch)


def _paired(
    task: Task, batch: Batch, before: Predictions, after: Predictions
) -> list[Compared | None]:
    mismatch = before.mismatch(after)
    if mismatch:
        raise CandidateError(f"its outputs do not pair with FP32's: {mismatch}.")
    pairs = task.compare(before, after, batch)
    nonfinite = before.nonfinite(after, len(pairs)).tolist()
    cause = before.nonfinite_cause or after.nonfinite_cause
    return [
        None if pair is None else Compared(pair, is_nonfinite, cause)
        for pair, is_nonfinite in zip(pairs, nonfinite, strict=True)
    ]


def _with_slices(
    examples: list[Compared | None],
    task: Task,
    slices: Slices | None,
    batch: Batch,
    origins: Sequence[Origin],
) -> list[Compared | None]:
    """Gives each example the task's own slices and the user's."""
    columns = task.slices(batch) if len(examples) == batch.size else []
    if examples and slices is not None:
        columns.append(named_slices(slices, batch, [origin.position for origin in origins]))
    return [
        example and replace(example, slices={names[row] for names in columns})
        for row, example in enumerate(examples)
    ]


def _scored(examples: Iterable[Compared | None], origins: Iterable[Origin]) -> list[int | None]:
    """Each example's position in the data, or None if the task does not score it."""
    return [
        None if example is None or isinstance(example.pair, Unscored) else origin.position
        for example, origin in zip(examples, origins, strict=True)
    ]


def _add_examples(
    evidence: Evidence,
    examples: Iterable[Compared | None],
    origins: Iterable[Origin],
    calibrated: Iterable[bool],
) -> None:
    changed = []
    for example, origin, was_calibrated in zip(examples, origins, calibrated, strict=True):
        if example is None:
            continue
        if was_calibrated and not isinstance(example.pair, Unscored):
            evidence.calibration.add(example.pair, origin)
            example = replace(example, pair=Unscored())  # a NaN there still counts
        if isinstance(example.pair, Unscored):
            evidence.unscored += 1
        else:
            evidence.accumulator.add(example.pair, origin)
            evidence.slices.add(example.slices, origin.position)
            evidence.examples += 1
        evidence.nonfinite += example.nonfinite
        if example.changed:
            changed.append((origin.position, example))
    evidence.changed += len(changed)
    worst = heapq.nlargest(LISTED_EXAMPLES, changed, key=lambda each: (each[1].harm, -each[0]))
    changes = (Change(example.harm, index, example.describe()) for index, example in worst)
    evidence.worst_changes = _worst_of([*evidence.worst_changes, *changes])


def _worst_of(changes: Iterable[Change]) -> list[Change]:
    return heapq.nlargest(LISTED_EXAMPLES, changes, key=lambda change: (change.harm, -change.index))


def changes_in(evidence: Evidence) -> tuple[int, list[Change]]:
    """How many examples changed, and the worst of them."""
    ranked = evidence.accumulator.ranked(LISTED_EXAMPLES)
    if ranked is None:
        return evidence.changed, evidence.worst_changes
    changed, worst = ranked
    return changed, [Change(*each) for each in worst[:changed]]


def merged(task: Task, parts: Sequence[Evidence]) -> Evidence:
    """Joins each rank's evidence into what one process would have gathered. It reuses the first."""
    stopped = [part for part in parts if part.error or part.unrepeatable_batch is not None]
    if stopped:
        return min(stopped, key=lambda part: part.batches)
    whole, *others = parts
    if any(part.fingerprint.order != whole.fingerprint.order for part in others):
        raise UsageError(
            "The ranks read different data, or read it in a different order. Give every rank the "
            "whole data set, with no DistributedSampler, and seed any shuffle: halfproof shards it."
        )

    whole.worst_changes = _worst_of(change for part in parts for change in part.worst_changes)
    # An accumulator that came from another process has lost its metrics, and cannot judge.
    accumulator, calibration = task.new_accumulator(), task.new_accumulator()
    for part in parts:
        accumulator.merge(part.accumulator)
        calibration.merge(part.calibration)
    whole.accumulator, whole.calibration = accumulator, calibration
    for part in others:
        whole.audit.merge(part.audit)
        whole.workload += part.workload
        whole.sketcher.merge(part.sketcher)
        whole.slices.merge(part.slices)
        whole.fp16_overflow = whole.fp16_overflow or part.fp16_overflow
        whole.examples += part.examples
        whole.unscored += part.unscored
        whole.changed += part.changed
        whole.nonfinite += part.nonfinite
        whole.nonfinite_in_fp32 += part.nonfinite_in_fp32
    return whole

"""Turns a finished search into a `Recommendation`."""

from collections.abc import Sequence

import torch

from halfproof.recommendation.attempt import Attempt
from halfproof.recommendation.search import Search
from halfproof.record.recommendation import Recommendation, TriedConfiguration
from halfproof.record.rows import Memory, Result
from halfproof.record.verdicts import Cause, Outcome, Verdict
from halfproof.tasks.case import Case


def answer_of(search: Search, cases: Sequence[Case]) -> Recommendation:
    timed_case = cases[-1]
    chosen = search.winner or search.fp32
    losers = [each for each in search.attempts if each is not chosen]
    others = tuple(each.record(timed_case, _why_it_lost(each, search)) for each in losers)
    outcome = _outcome(search, others)

    smallest = None
    if chosen.configuration.precision == "fp32":
        pairs = zip(others, losers, strict=True)
        safe = [other for other, each in pairs if each.is_safe and each.is_only_slow]
        smallest = _smallest(safe, search.fp32.memory)
    threads = None
    if chosen.configuration.device_type == "cpu":
        threads = chosen.configuration.threads or torch.get_num_threads()
    rows: list[Result] = list(chosen.proof.rows) if chosen.proof else []
    if chosen.speed_row is not None:
        rows.append(chosen.speed_row)
    ran_out_of_time = outcome.verdict == Verdict.SKIPPED
    return Recommendation(
        **vars(chosen.record(timed_case, outcome)),
        verdict=Verdict.INCONCLUSIVE if ran_out_of_time else outcome.verdict,
        cases=tuple(case.name for case in cases),
        device=chosen.configuration.device,
        threads=threads,
        serving=chosen.serving,
        notes=tuple(dict.fromkeys(note for row in rows for note in row.warnings)),
        fp32_memory=search.fp32.memory,
        smallest=smallest,
        others=others,
    )


def _outcome(search: Search, others: Sequence[TriedConfiguration]) -> Outcome:
    """FP32 is the answer only if every other configuration was ruled out."""
    if search.winner:
        return Outcome(None, "it is the fastest configuration that is proven safe.")
    assert search.fp32.proof is not None
    if not search.fp32.proof.is_safe:
        fp32 = search.fp32.proof.outcome
        return Outcome(fp32.cause, f"in stock FP32 itself, {fp32.reason}")
    for other in others:
        if other.is_unsettled:
            reason = "stock FP32 is safe, but a configuration that may be faster is not ruled out."
            return Outcome(other.cause, reason)
    return Outcome(None, "no other configuration is both safe and faster.")


def _why_it_lost(attempt: Attempt, search: Search) -> Outcome:
    if attempt.why_out:
        return attempt.why_out
    if attempt.proof is None and search.is_fp32_at_fault():
        return Outcome(Cause.UNAVAILABLE, "not checked, since stock FP32 itself did not pass.")
    reason = f"it runs at {attempt.speed:.2f}x stock FP32's speed"
    if attempt.proof is None:
        return Outcome(Cause.SLOW, f"{reason}, and its accuracy was not checked.")
    return Outcome(Cause.SLOW, f"{reason}.")


def _smallest(
    safe: Sequence[TriedConfiguration], fp32_memory: Memory | None
) -> TriedConfiguration | None:
    """The low-precision configuration that saves the most memory, if any saves some."""
    fp32 = fp32_memory or Memory()

    def share_of_fp32(configuration: TriedConfiguration) -> float:
        memory = configuration.memory or Memory()
        # The peak decides where it is known, since lighter weights can need larger intermediates.
        if memory.peak_bytes and fp32.peak_bytes:
            return memory.peak_bytes / fp32.peak_bytes
        if memory.weights_bytes and fp32.weights_bytes:
            return memory.weights_bytes / fp32.weights_bytes
        return 1.0

    smaller = [each for each in safe if each.precision != "fp32" and share_of_fp32(each) < 1]
    return min(smaller, key=share_of_fp32, default=None)

"""Whether the low precision really ran."""

from typing import Any

from halfproof.candidates.audit import Audit
from halfproof.candidates.candidate import Candidate
from halfproof.hardware.precision import FP32, Precision
from halfproof.record.verdicts import Cause, Outcome

MIN_SHARE = 0.5
_TOKEN_SHARE = 0.05
_LISTED_LAYERS = 5
_RNNS_IN_FP16 = (
    "On CUDA, autocast runs cuDNN's RNN, GRU and LSTM in FP16, whatever it is asked for. "
    "Cast mode runs them in BF16."
)


def is_unverified(candidate: Candidate, audit: Audit) -> bool:
    """What a user brings may run where no audit can see. It is judged all the same."""
    low, eligible = _share(candidate.precision, audit), _eligible(candidate.precision, audit)
    hidden = audit.uncounted.total()
    could_be_either = low < MIN_SHARE * (eligible + hidden) <= low + hidden
    return candidate.is_brought and (not audit.work.total() or could_be_either)


def judge_share(candidate: Candidate, audit: Audit) -> Outcome | None:
    """None when enough of the work, of that which could be, was in the precision."""
    name = candidate.precision.name
    if candidate.precision == FP32:
        return None
    if is_unverified(candidate, audit):
        reason = f"it cannot be audited, and matches FP32 to the last few bits, as no {name} would."
        return Outcome(Cause.NOT_LOW_PRECISION, reason) if audit.equals_fp32 else None
    low, eligible = _share(candidate.precision, audit), _eligible(candidate.precision, audit)
    places = "; ".join(sorted(audit.uncounted))
    if low and low >= MIN_SHARE * eligible:
        if (least := low / (eligible + audit.uncounted.total())) >= MIN_SHARE:
            return None
        return Outcome(
            Cause.UNCOUNTED_WORK,
            f"as little as {least:.0%} of the work may have run in {name}; it takes "
            f"{MIN_SHARE:.0%}. The audit cannot count what is done in: {places}.\nThat takes much "
            f"of a pass, on data that is not {name}. Give it {name} operands, or do it with "
            "PyTorch's own operators.",
        )
    if eligible > 0:
        others = _other_precisions(candidate.precision, audit)
        how = "ran or had their weights stored" if candidate.precision.stored else "ran"
        reason = (
            f"only {low / eligible:.0%} of the multiply-adds {how} in {name}, and the rest in "
            f"{', '.join(others)}; it takes {MIN_SHARE:.0%}."
        )
        if _runs_rnns_in_fp16(candidate, audit):
            reason += f"\n{_RNNS_IN_FP16}"
        elif not candidate.is_brought:
            reason += (
                "\nLook for .float(), autocast switched off, or work that autocast does not "
                "reach, such as other threads' or grouped matmuls."
            )
    elif audit.kept:
        reason = "the plan keeps every matmul in FP32."
    elif audit.weightless:
        reason = f"no matmul has weights, and none ran in {name}."
    else:
        reason = f"the audit saw no matmul, so nothing shows that {name} ran."
    if places:
        reason += f"\nThe audit cannot count what is done in: {places}."
    return Outcome(Cause.NOT_LOW_PRECISION, reason)


def audit_fields(candidate: Candidate, audit: Audit) -> dict[str, Any]:
    """What a row says of its audit."""
    precision, skipped = candidate.precision, _skipped_layers(candidate.precision, audit)
    fields: dict[str, Any] = {
        "audit": {
            "multiply_adds": dict(audit.multiply_adds),
            "kept_in_fp32": audit.kept,
            "unknown_operators": sorted(audit.unknown),
            "uncounted": dict(audit.uncounted),
            "skipped_layers": skipped,
        }
    }
    if is_unverified(candidate, audit):
        unverified = "precision not verified: the audit cannot see what this candidate runs."
        return fields | {"warnings": (unverified,)}
    share = 0.0 if precision == FP32 else audit.share(precision.counted_as)
    fields["low_precision_share"], warnings = share, []
    if precision.stored:
        fields["stored_share"] = audit.stored_share(precision.counted_as)
    if skipped:
        more = f", and {len(skipped) - _LISTED_LAYERS} more" * (len(skipped) > _LISTED_LAYERS)
        warnings.append(f"not in {precision.name}: {', '.join(skipped[:_LISTED_LAYERS])}{more}.")
    if _runs_rnns_in_fp16(candidate, audit) and share >= MIN_SHARE:
        warnings.append(_RNNS_IN_FP16)
    if candidate.plan and 0 < share < _TOKEN_SHARE:
        warnings.append(f"the plan leaves only {share:.2%} of the work in {precision.name}.")
    return fields | {"warnings": tuple(warnings)}


def _runs_rnns_in_fp16(candidate: Candidate, audit: Audit) -> bool:
    """The FP32 model has no 16-bit work, and this is all that BF16 autocast casts to FP16."""
    under_autocast = (candidate.precision.name, candidate.mode) == ("bf16", "autocast")
    return under_autocast and audit.share("fp16") > 0


def _eligible(precision: Precision, audit: Audit) -> int:
    excused = audit.weightless.total() - audit.weightless[precision.counted_as]
    return audit.work.total() - audit.kept - excused * precision.stored


def _other_precisions(precision: Precision, audit: Audit) -> list[str]:
    kinds = {
        computed if stored in (None, computed) else f"{computed} from {stored} weights": None
        for computed, stored in audit.work
        if precision.counted_as not in (computed, stored if precision.stored else None)
    }
    return list(kinds)


def _share(precision: Precision, audit: Audit) -> int:
    return sum(
        count
        for (computed, stored), count in audit.work.items()
        if precision.counted_as in (computed, stored if precision.stored else None)
    )


def _skipped_layers(precision: Precision, audit: Audit) -> list[str]:
    layers = audit.layers if precision.stored else {}
    return [name for name, found in layers.items() if precision.counted_as not in found]

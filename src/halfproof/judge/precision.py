"""Whether the low precision really ran."""

from collections.abc import Collection, Mapping

from halfproof.judge.verdicts import Cause, Ruling

MIN_SHARE = 0.5


def judge_precision(
    precision: str, multiply_adds: Mapping[str, int], kept: int, unknown: Collection[str]
) -> Ruling | None:
    """None when enough of the work, leaving aside what a plan keeps in FP32, was in `precision`."""
    if precision == "fp32":
        return None
    eligible = sum(multiply_adds.values()) - kept
    if eligible > 0:
        share = multiply_adds.get(precision, 0) / eligible
        if share >= MIN_SHARE:
            return None
        others = ", ".join(name for name in multiply_adds if name != precision)
        reason = (
            f"only {share:.0%} of the multiply-adds ran in {precision}, and the rest in {others}; "
            f"it takes {MIN_SHARE:.0%}.\nLook for .float(), or autocast switched off, in the model."
        )
    elif kept:
        reason = "the plan keeps every product in FP32."
    else:
        reason = f"the audit saw no matrix product, so nothing shows that {precision} ran."
    if unknown:
        reason += f"\nThe audit cannot see inside {', '.join(sorted(unknown))}."
    return Ruling(Cause.NOT_LOW_PRECISION, reason)

"""Whether the low precision really ran."""

from collections.abc import Mapping

from halfproof.judge.verdicts import Cause, Ruling

MIN_SHARE = 0.5


def judge_precision(
    precision: str, multiply_adds: Mapping[str, int], kept: int, uncounted: Mapping[str, int]
) -> Ruling | None:
    """None when enough of the work, leaving aside what a plan keeps in FP32, was in `precision`.

    `uncounted` is the most work that each place which the audit cannot count could hold.
    """
    if precision == "fp32":
        return None
    low, eligible = multiply_adds.get(precision, 0), sum(multiply_adds.values()) - kept
    places = "; ".join(sorted(uncounted))
    if low and low >= MIN_SHARE * eligible:
        if (least := low / (eligible + sum(uncounted.values()))) >= MIN_SHARE:
            return None
        return Ruling(
            Cause.UNCOUNTED_WORK,
            f"as little as {least:.0%} of the work may have run in {precision}; it takes "
            f"{MIN_SHARE:.0%}. The audit cannot count what is done in: {places}.\nThat takes much "
            f"of a pass, on data that is not {precision}. Give it {precision} operands, or do it "
            "with PyTorch's own operators.",
        )
    if eligible > 0:
        others = ", ".join(name for name in multiply_adds if name != precision)
        reason = (
            f"only {low / eligible:.0%} of the multiply-adds ran in {precision}, and the rest in "
            f"{others}; it takes {MIN_SHARE:.0%}.\nLook for .float(), autocast switched off, or "
            "work that autocast does not reach, such as other threads' or grouped matmuls."
        )
    elif kept:
        reason = "the plan keeps every product in FP32."
    else:
        reason = f"the audit saw no matrix product, so nothing shows that {precision} ran."
    if places:
        reason += f"\nThe audit cannot count what is done in: {places}."
    return Ruling(Cause.NOT_LOW_PRECISION, reason)

"""The tolerance for sums of products, which is all that GEMMs and convolutions compute."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halfproof.operators.ulps import ulp
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome

# Independent roundings grow as the root of their number. This many times that is out of chance's
# reach, and still a thousand times under what 16-bit sums do.
_MARGIN = 8
# Many 16-bit roundings would excuse anything, even zeros. Past this share, the result is wrong.
MOST_ERROR = 1 / 8


@dataclass(frozen=True)
class Sums:
    """Some of an operator's outputs beside their float64 values, from the same rounded inputs."""

    found: Tensor
    exact: Tensor
    norm: Tensor  # the L2 norm of each output's terms, which its partial sums wander by
    terms: int
    places: Sequence[Tensor | None]  # along the leading axes, as `take` was given them
    axes: str
    equal_terms: bool = False  # then the roundings are not independent, and may all add up
    signs_balance: bool = True  # whether a term is as likely to be negative as positive
    total_dtype: torch.dtype = torch.float32
    blend_error: Tensor | float = 0.0  # from rounding the sum before alpha and beta apply

    def accumulation_error(self, dtype: torch.dtype, roundings: int) -> Tensor:
        growth = _MARGIN * math.sqrt(roundings) + roundings * self.equal_terms / 2
        return min(growth * torch.finfo(dtype).eps / 2, MOST_ERROR) * (self.norm + self.exact.abs())

    def where(self, flat: int) -> str:
        index = [int(i) for i in torch.unravel_index(torch.tensor(flat), self.exact.shape)]
        for axis, places in enumerate(self.places):
            index[axis] = index[axis] if places is None else int(places[index[axis]])
        return f"[{self.axes}] = {index}"


def judge_sums(
    sums: Sums, dtype: torch.dtype, extra_error: Tensor | float = 0.0
) -> tuple[Outcome, Worst]:
    """Allows the roundings of the running total, one of the output, and `extra_error`."""
    accumulation = sums.accumulation_error(sums.total_dtype, sums.terms)
    accumulation += sums.blend_error + extra_error
    allowed = accumulation + ulp(sums.exact.abs() + accumulation, dtype) / 2
    error = (sums.found - sums.exact).abs().nan_to_num(math.inf, posinf=math.inf)
    # An output that cancels to nearly 0 is measured in the ulps of its terms' norm.
    ulps = error / ulp(torch.maximum(sums.exact.abs(), sums.norm), dtype)
    worst = Worst(float(ulps.max()), sums.where(int(ulps.argmax())), error.numel())

    wrong = int((error > allowed).sum())
    if not wrong:
        reason = f"the {worst.checked:,} outputs checked are within {worst.ulps:.2f} ulps."
        return Outcome(None, reason), worst
    place = int((error / allowed).argmax())
    found, exact, limit = (float(t.flatten()[place]) for t in (sums.found, sums.exact, allowed))
    reason = (
        f"{wrong:,} of the {worst.checked:,} outputs checked are wrong. At {sums.where(place)} it "
        f"gives {found:.6g}, not {exact:.6g}; {limit:.3g} is allowed, for {sums.terms:,} terms."
    )
    return Outcome(Cause.ACCURACY, reason), worst

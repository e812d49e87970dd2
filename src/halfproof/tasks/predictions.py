"""What a task keeps of one side's outputs for one batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from halfproof.tasks.masks import masks_in, still_masked


@dataclass(frozen=True, eq=False)
class Predictions:
    """A task that needs more than tensors adds fields in a subclass.

    tensors: on the CPU, with a row for each example, or a single row that belongs to the whole
        batch. They must be finite, have FP32's shapes, and be the same when FP32 runs twice.
    nonfinite_cause: says why they are not finite, if the cause lies outside this batch.
    sketched: more of the outputs, with an item for each example. No verdict depends on them, but a
        baseline flags a change in them, as it does one in `tensors`.
    """

    tensors: Sequence[Tensor]
    nonfinite_cause: str = field(default="", kw_only=True)
    sketched: Sequence[Any] | Tensor = field(default=(), kw_only=True)

    def mismatch(self, low: Self) -> str | None:
        """Why the low precision's predictions cannot be compared with these, which are FP32's."""
        if low._shapes() == self._shapes():
            return None
        return f"outputs of shape {low._shapes()}, not FP32's {self._shapes()}"

    def nonfinite(self, low: Self, examples: int) -> Tensor:
        """For each example, whether either side has a NaN, or `low` an infinity that FP32 lacks."""
        return nonfinite_examples(zip(self.tensors, low.tensors, strict=True), examples)

    def repeated_by(self, second_run: Self) -> bool:
        """Whether two FP32 runs agree, but for the rounding that a changed order of sums brings."""
        if second_run._shapes() != self._shapes():
            return False
        return all(map(_nearly_equal, self.tensors, second_run.tensors))

    def _shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self.tensors]


def nonfinite_examples(pairs: Iterable[tuple[Tensor, Tensor]], examples: int) -> Tensor:
    """`Predictions.nonfinite`, for pairs of an FP32 tensor and its low-precision counterpart."""
    found = torch.zeros(examples, dtype=torch.bool)
    for pair in pairs:
        fp32, low = (side.reshape(len(side), -1) for side in pair)
        broken = ~low.isfinite() & (low != fp32)
        if broken.any():  # a mask of -1e9 is -inf in FP16, and masks just as well
            broken &= ~(masks_in(fp32.double()) & still_masked(fp32, low))
        found |= (broken | fp32.isnan()).any(1)
    return found


def _nearly_equal(first: Tensor, second: Tensor) -> bool:
    if not first.is_floating_point():
        return torch.equal(first, second)
    finite = first.isfinite()
    moved = first[finite & (first != second)]
    scale = 0.0
    if len(moved):
        # The spread alone would be swamped by one mask constant, and the size by a shared offset.
        scale = min(float(first[finite].std(correction=0)), float(moved.abs().median()))
    return torch.allclose(first, second, rtol=1e-5, atol=1e-4 * scale, equal_nan=True)

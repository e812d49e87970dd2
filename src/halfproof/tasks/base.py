"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.tasks.accumulators import Accumulator, Pair
from halfproof.tasks.batch import Batch
from halfproof.tasks.masks import masks_in, still_barred
from halfproof.tensors import tensors_in

IGNORED = -100

# The values that a task judges: CPU tensors, with one row for each example.
# A tensor with a single row belongs to the whole batch.
Predictions = Sequence[Tensor]


class Task(ABC):
    @abstractmethod
    def read(self, outputs: Any, batch: Batch) -> Predictions:
        """The part of the outputs that counts, with padding zeroed."""

    @abstractmethod
    def pair(self, fp32: Predictions, low: Predictions, batch: Batch) -> Sequence[Pair | None]:
        """Each example at both precisions, or None for one that has no target."""

    @abstractmethod
    def new_accumulator(self) -> Accumulator: ...

    def fitted_to(self, accumulator: Accumulator) -> Self:
        """The task that judges a few examples as they were judged among all of that data."""
        return self

    def mismatch(self, fp32: Predictions, low: Predictions) -> str | None:
        """Why the two cannot be paired, if they cannot."""
        before, after = ([list(tensor.shape) for tensor in side] for side in (fp32, low))
        return None if before == after else f"outputs of shape {after}, not FP32's {before}"

    def nonfinite(self, fp32: Predictions, low: Predictions, examples: int) -> Tensor:
        """The examples with a NaN, or an infinity that FP32 lacks. An argmax would hide them."""
        found = torch.zeros(examples, dtype=torch.bool)
        for sides in zip(fp32, low, strict=True):
            before, after = (side.reshape(len(side), -1) for side in sides)
            broken = ~after.isfinite() & (after != before)
            if broken.any():  # a mask of -1e9 is -inf in FP16, and bars just the same
                broken &= ~(masks_in(before.double()) & still_barred(before, after))
            found |= (broken | before.isnan()).any(1)
        return found


def logits(outputs: Any) -> Tensor:
    """The outputs themselves, their `logits`, or their first tensor that is not a scalar loss."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    if isinstance(getattr(outputs, "logits", None), Tensor):
        return outputs.logits
    found = [tensor for tensor in tensors_in(outputs) if tensor.dim()]
    if isinstance(outputs, Mapping) and len(found) > 1:
        raise UsageError(
            f"The model returns {', '.join(map(str, outputs))}. Name the scores 'logits', or "
            "return them alone."
        )
    if not found:
        raise UsageError(f"The model returns a {type(outputs).__name__} with no tensor of scores.")
    return found[0]


def target_ids(batch: Batch, shape: Sequence[int], classes: int | None) -> Tensor:
    """The targets as a CPU tensor, checked against the shape and classes of the outputs."""
    try:
        targets = torch.as_tensor(batch.targets).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"The targets must be a tensor of label ids: {error}") from error
    if targets.shape == (*shape, 1):
        targets = targets[..., 0]
    if targets.shape != tuple(shape):
        raise UsageError(
            f"The targets have shape {list(targets.shape)}, but the model's outputs call for "
            f"label ids of shape {list(shape)}."
        )
    ids = targets.long()
    wrong = (ids != targets) | ((ids < 0) & (ids != IGNORED))
    if classes is not None:
        wrong |= ids >= classes
    if wrong.any():
        span = "from 0" if classes is None else f"from 0 to {classes - 1}"
        raise UsageError(
            f"The target {targets[wrong][0].item()} is not a label id {span}, nor {IGNORED}."
        )
    return ids


def ids_as_floats(ids: Tensor) -> Tensor:
    """A decoder marks non-finite scores with -1. Turn that back into NaN, so that it is seen."""
    return ids.double().masked_fill(ids == -1, torch.nan)

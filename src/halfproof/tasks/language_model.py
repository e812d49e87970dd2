"""Next-token prediction, scored by perplexity."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.tasks.base import IGNORED, Predictions, Task, logits, target_ids
from halfproof.tasks.batch import Batch
from halfproof.tasks.losses import LossAccumulator, LossPair
from halfproof.tensors import tensors_in

# Logits are widened to FP32 this many at a time, which bounds memory and stays in cache.
_BLOCK = 1 << 19


class LanguageModel(Task):
    """Takes logits `[B, T, V]` and targets `[B, T]`. The limit on perplexity is always relative.

    With `shift=True`, position t predicts `targets[t + 1]`, as with Hugging Face's labels. With
    `shift=False` it predicts `targets[t]`. By default, targets that repeat the input are shifted.
    """

    def __init__(self, *, shift: bool | None = None) -> None:
        self.shift = shift

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        """Each position's loss, the loss of guessing, and its least and greatest logit."""
        scores = logits(outputs)
        if scores.dim() != 3 or not scores.is_floating_point():
            raise UsageError(
                "LanguageModel needs logits [batch, time, vocabulary], but the model returns "
                f"{scores.dtype} {list(scores.shape)}."
            )
        vocabulary = scores.shape[2]
        targets = target_ids(batch, scores.shape[:2], vocabulary)
        real = targets != IGNORED  # the last position has no target, but generation reads it
        if _repeats_input(targets, batch) if self.shift is None else self.shift:
            targets = F.pad(targets[:, 1:], (0, 1), value=IGNORED)

        rows = max(_BLOCK // vocabulary, 1) if scores.is_cpu else 1024
        wanted = targets.flatten().to(scores.device)
        blocks = zip(scores.flatten(0, 1).split(rows), wanted.split(rows), strict=True)
        losses = torch.cat([F.cross_entropy(x.float(), y, reduction="none") for x, y in blocks])
        counted = targets != IGNORED
        extremes = torch.stack([scores.amin(2), scores.amax(2)], 2).float().cpu()
        return [
            losses.cpu().view_as(targets).where(counted, 0),
            counted * math.log(vocabulary),
            extremes.where((real | counted)[..., None], 0),
        ]

    def pair(self, fp32: Predictions, low: Predictions, batch: Batch) -> list[LossPair | None]:
        guessing = fp32[1]
        columns = (fp32[0].double(), low[0].double(), guessing.double(), guessing > 0)
        return [
            LossPair(before, after, guess, tokens) if tokens else None
            for before, after, guess, tokens in zip(
                *(column.sum(1).tolist() for column in columns), strict=True
            )
        ]

    def new_accumulator(self) -> LossAccumulator:
        return LossAccumulator()


def _repeats_input(targets: Tensor, batch: Batch) -> bool:
    counted, inputs = targets != IGNORED, batch.inputs
    if isinstance(
        inputs, Mapping
    ):  # an encoder-decoder is given its targets, and shifts them itself
        inputs = [value for key, value in inputs.items() if key != "labels"]
    return any(
        ids.shape == targets.shape and torch.equal(ids.cpu()[counted].long(), targets[counted])
        for ids in tensors_in(inputs)
        if not ids.is_floating_point()
    )

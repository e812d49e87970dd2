"""One label for each example."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.stats.counts import ACCURACY, Labelling
from halfproof.stats.metric import Metric
from halfproof.tasks.accumulator import Accumulator
from halfproof.tasks.base import IGNORED, UNLABELLED, ids_as_floats, logits, target_tensor
from halfproof.tasks.batch import Batch
from halfproof.tasks.matching.accumulator import LabelPair
from halfproof.tasks.matching.few_labels import ClassificationAccumulator
from halfproof.tasks.matching.task import IdMatching
from halfproof.tasks.predictions import Predictions


class Classification(IdMatching):
    """Takes scores `[B, C]` or ids `[B]`. Gates on accuracy, and reports macro averages too.

    A target of -1 is an example with no label, which needs one only if its two answers differ.
    With no label at all, or targets of None, it gates on agreement with FP32's answers.
    """

    metrics: Sequence[Metric] = (ACCURACY,)

    @property
    def mixes_unlabelled(self) -> bool:
        return tuple(self.metrics) == (ACCURACY,)  # other scores need every label

    def __init__(
        self,
        labels: Sequence[str] | None = None,
        *,
        show: Collection[str] = (),
        max_class_drop: float = 0.05,
    ) -> None:
        super().__init__(show=show, max_class_drop=max_class_drop)
        self.labels = None if labels is None else list(labels)

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        scores = logits(outputs).cpu()
        classes = len(self.labels) if self.labels else None
        if scores.dim() == 1 and not scores.is_floating_point():
            ignored = self._ignored(batch, scores, 1, classes)
            return Predictions([ids_as_floats(scores).masked_fill(ignored, 0)])
        # The argmax of a single score is always 0, at any precision.
        if scores.dim() != 2 or scores.shape[1] < 2 or classes not in (None, scores.shape[1]):
            raise UsageError(
                f"Classification needs scores [batch, {classes or 'two or more classes'}] or "
                f"integer ids [batch], but the model returns {list(scores.shape)}. For a single "
                "logit z, return the two columns (0, z)."
            )
        ignored = self._ignored(batch, scores, 1, scores.shape[1])
        return Predictions([scores.float().masked_fill(ignored[:, None], 0)])

    def compare(self, fp32: Predictions, low: Predictions, batch: Batch) -> list[LabelPair | None]:
        batch = self.labelled(batch, fp32)
        ids = target_tensor(batch).flatten().tolist()
        pairs = super().compare(fp32, low, batch)
        for row, pair in enumerate(pairs):
            if pair and ids[row] == UNLABELLED:
                pairs[row] = replace(pair, gold=pair.fp32, is_labelled=False)
        return pairs

    def new_accumulator(self) -> Accumulator[LabelPair]:
        if not self.mixes_unlabelled:
            return super().new_accumulator()
        return ClassificationAccumulator(self.show, self.max_class_drop)

    def gold(self, targets: Any) -> list[Labelling | None]:
        ids = torch.as_tensor(targets).flatten().long().tolist()
        return [None if label == IGNORED else {None: self._name(label)} for label in ids]

    def predicted(self, scores: Tensor, targets: Any) -> list[Labelling]:
        ids = scores.argmax(1) if scores.dim() == 2 else scores.nan_to_num().long()
        broken = scores.reshape(len(scores), -1).isnan().any(1)
        return [
            {} if nan else {None: self._name(label)}
            for label, nan in zip(ids.tolist(), broken.tolist(), strict=True)
        ]

    def _real_places(self, inputs: Any, scores: Tensor) -> Tensor:
        return torch.ones(len(scores), dtype=torch.bool)

    def _name(self, label: int) -> str:
        return self.labels[label] if self.labels and 0 <= label < len(self.labels) else str(label)

"""Tasks that are scored by matching predicted labels with gold ones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.record.limits import require_fraction
from halfproof.stats.counts import COUNT_METRICS, Labelling
from halfproof.stats.metric import Metric
from halfproof.tasks.accumulator import Accumulator
from halfproof.tasks.base import (
    IGNORED,
    UNLABELLED,
    Task,
    logits,
    target_ids,
    target_tensor,
)
from halfproof.tasks.batch import Batch
from halfproof.tasks.matching.accumulator import CHUNK_METRICS, ConfusionAccumulator, LabelPair
from halfproof.tasks.predictions import Predictions


class Matching(Task, ABC):
    """Subclass this for a task with labels. It is gated on precision, recall and F1.

    An example's labels are a mapping from a place to a label's name. A place is anything hashable,
    such as a span. A prediction is correct when the gold labels have that name in that place.
    With targets of None it is gated on agreement with FP32's labels, and `gold` is not called.

    `show` names classes whose scores belong in the report even when they pass.
    """

    metrics: Sequence[Metric] = CHUNK_METRICS
    show: Collection[str] = ()
    max_class_drop = 0.05
    failure_cost = 1.0

    def __init__(self, *, show: Collection[str] = (), max_class_drop: float = 0.05) -> None:
        require_fraction("max_class_drop", max_class_drop)
        self.show = tuple(show)
        self.max_class_drop = max_class_drop

    @abstractmethod
    def gold(self, targets: Any) -> Sequence[Labelling | None]:
        """Each example's gold labels, or None to leave the example out."""

    @abstractmethod
    def predicted(self, scores: Tensor, targets: Any) -> Sequence[Labelling]:
        """Each example's predicted labels."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return Predictions([logits(outputs).to("cpu", torch.float32, copy=True)])

    def compare(self, fp32: Predictions, low: Predictions, batch: Batch) -> list[LabelPair | None]:
        fp32_labels = self.predicted(fp32.tensors[0], batch.targets)
        low_labels = self.predicted(low.tensors[0], batch.targets)
        is_labelled = bool(self.has_targets(batch))
        gold_labels = self.gold(batch.targets) if is_labelled else fp32_labels
        place_counts = self._places(fp32.tensors[0], batch.targets)
        pairs: list[LabelPair | None] = []
        for gold, before, after, places in zip(
            gold_labels, fp32_labels, low_labels, place_counts, strict=True
        ):
            if gold is None or places == 0:
                pairs.append(None)
            else:
                pairs.append(LabelPair(gold, before, after, places, is_labelled))
        return pairs

    def new_accumulator(self) -> Accumulator[LabelPair]:
        if not self.metrics or not set(self.metrics) <= set(COUNT_METRICS):
            raise UsageError("hp.Matching has its own metrics. For yours, subclass hp.Task.")
        return ConfusionAccumulator(self.metrics, self.show, self.max_class_drop)

    def _places(self, scores: Tensor, targets: Any) -> Sequence[int | None]:
        """For each example, how many places could hold a label. None if that is not known."""
        return [None] * len(scores)


class IdMatching(Matching, ABC):
    """The base of `Classification` and `Tagging`, whose targets are a tensor of label ids.

    A target may also be IGNORED, as padding is, or UNLABELLED.
    """

    quotes_text = False

    @abstractmethod
    def _real_places(self, inputs: Any, scores: Tensor) -> Tensor:
        """A mask of the places that are not padding, for data whose targets are None."""

    def has_targets(self, batch: Batch) -> bool | None:
        if batch.targets is None:
            return False
        ids = target_tensor(batch).double()
        ids = ids[ids != IGNORED]
        return bool((ids != UNLABELLED).any()) if len(ids) else None

    def labelled(self, batch: Batch, fp32: Predictions) -> Batch:
        if batch.targets is not None:
            return batch
        real = self._real_places(batch.inputs, fp32.tensors[0])
        return replace(batch, targets=torch.where(real, UNLABELLED, IGNORED))

    def _ignored(self, batch: Batch, scores: Tensor, dims: int, classes: int | None) -> Tensor:
        """The places that are left out, over the first `dims` dimensions of the scores."""
        batch = self.labelled(batch, Predictions([scores]))
        if self.mixes_unlabelled or not self.has_targets(batch):
            marks = target_tensor(batch)
            batch = replace(batch, targets=marks.masked_fill(marks == UNLABELLED, 0))
        return target_ids(batch, scores.shape[:dims], classes) == IGNORED

    def _places(self, scores: Tensor, targets: Any) -> list[int]:
        ids = torch.as_tensor(targets).long()
        return (ids != IGNORED).reshape(len(scores), -1).sum(1).tolist()

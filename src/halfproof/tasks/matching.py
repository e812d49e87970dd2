"""Tasks that are scored by matching predicted labels with gold ones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.record.limits import require_fraction
from halfproof.stats.counts import ACCURACY, Labelling
from halfproof.stats.metric import Metric
from halfproof.tasks.base import Predictions, Task, logits
from halfproof.tasks.batch import Batch
from halfproof.tasks.matches import CHUNK_METRICS, MatchAccumulator, MatchPair


class Matching(Task, ABC):
    """Subclass this for a task with labels. It is gated on precision, recall and F1.

    An example's labels are a mapping from a place to a label's name. A place is anything hashable,
    such as a span. A prediction is correct when the gold labels have that name in that place.

    `show` names classes whose scores belong in the report even when they pass.
    """

    metrics: Sequence[Metric] = CHUNK_METRICS
    show: Collection[str] = ()
    max_class_drop = 0.05

    def __init__(self, *, show: Collection[str] = (), max_class_drop: float = 0.05) -> None:
        require_fraction("max_class_drop", max_class_drop)
        self.show, self.max_class_drop = tuple(show), max_class_drop

    @abstractmethod
    def gold(self, targets: Any) -> Sequence[Labelling | None]:
        """Each example's gold labels, or None to leave the example out."""

    @abstractmethod
    def predicted(self, scores: Tensor, targets: Any) -> Sequence[Labelling]:
        """Each example's predicted labels."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return [logits(outputs).to("cpu", torch.float32, copy=True)]

    def pair(self, fp32: Predictions, low: Predictions, batch: Batch) -> list[MatchPair | None]:
        columns = (
            self.gold(batch.targets),
            self.predicted(fp32[0], batch.targets),
            self.predicted(low[0], batch.targets),
            self._places(fp32[0], batch.targets),
        )
        return [
            None if gold is None else MatchPair(gold, before, after, places)
            for gold, before, after, places in zip(*columns, strict=True)
        ]

    def new_accumulator(self) -> MatchAccumulator:
        if not self.metrics or not set(self.metrics) <= {ACCURACY, *CHUNK_METRICS}:
            raise UsageError("hp.Matching has its own metrics. For yours, subclass hp.Task.")
        return MatchAccumulator(self.metrics, self.show, self.max_class_drop)

    def _places(self, scores: Tensor, targets: Any) -> Sequence[int | None]:
        return [None] * len(scores)

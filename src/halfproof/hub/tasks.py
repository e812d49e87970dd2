"""Tagging and classification for a model that sees a long example as several rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.tasks.base import Predictions, logits
from halfproof.tasks.batch import Batch
from halfproof.tasks.classification import Classification
from halfproof.tasks.tagging import Tagging


class WindowedTagging(Tagging):
    """Lays a sentence's windows end to end, so a chunk that crosses two is scored whole."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return super().read(_by_example(outputs, batch, len(self.labels)), batch)


class WindowedClassification(Classification):
    """A text's scores are the mean of its windows' logits."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return super().read(_by_example(outputs, batch, len(self.labels or ())).mean(1), batch)


def _by_example(outputs: Any, batch: Batch, labels: int) -> Tensor:
    """Scores `[examples, places, labels]`. A label that only the data has is never predicted."""
    scores = logits(outputs).float()
    scores = scores.reshape(batch.size, -1, scores.shape[-1])
    return F.pad(scores, (0, labels - scores.shape[-1]), value=-torch.inf)

"""Text classifiers."""

from typing import Any

from halfproof.data.examples import place
from halfproof.data.read import read_labelled_texts
from halfproof.data.source import open_sources
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import Encoder
from halfproof.hub.kind import Kind, Request
from halfproof.hub.labels import match_classes
from halfproof.hub.windowed import by_example, windowed_case
from halfproof.tasks.base import Predictions
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.classification import Classification


class WindowedClassification(Classification):
    """A text's scores are the mean of its windows' logits."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return super().read(by_example(outputs, batch, len(self.labels or ())).mean(1), batch)


def _case(checkpoint: Checkpoint, request: Request) -> Case:
    checkpoint.require_one_class()
    sources = open_sources(request.paths, request.read_options)
    encoder = Encoder(checkpoint.tokenizer(), checkpoint.config, request.max_length, causal=False)
    texts = [text for source in sources for text in read_labelled_texts(source)]
    places = {text.label: place(text) for text in reversed(texts)}
    labels = match_classes(checkpoint.labels, places, request.label_map)
    examples, task = encoder.labelled(texts, labels.ids), WindowedClassification(labels.names)
    return windowed_case(checkpoint, request, "SequenceClassification", encoder, examples, task)


CLASSIFICATION = Kind(
    task="classification",
    models="text classifiers",
    recognises=lambda checkpoint: checkpoint.architecture.endswith("ForSequenceClassification"),
    build=_case,
    options=("label_map", "max_length"),
)

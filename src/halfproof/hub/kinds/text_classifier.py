"""Classifiers of a text, or of a pair of texts."""

from collections.abc import Mapping
from functools import partial

import torch

from halfproof.data.inputs import holds_labels, read_inputs, read_labelled_texts
from halfproof.data.pairs import holds_pairs, read_pairs
from halfproof.data.source import Source, open_sources
from halfproof.data.to_label import GivenLabel
from halfproof.hub.batches import group_by_length, order_of, timed_first
from halfproof.hub.checkpoint import CROSS_ENCODER, Checkpoint
from halfproof.hub.few_labels import row_to_label, split_off_labels, with_labels
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.labels import Labels, match_classes
from halfproof.hub.notes import NO_LABELS, describe_example, slices_of
from halfproof.hub.pairs import pair_scorer
from halfproof.hub.tokenizing import WindowEncoder
from halfproof.hub.windowed import WindowedClassification, windowed_case
from halfproof.tasks.base import UNLABELLED
from halfproof.tasks.case import Case


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    checkpoint.require_one_class()
    sources, given = split_off_labels(open_sources(request.paths, request.read_options))
    if request.no_labels:
        given = []
    # Entailment is between two texts. Only --text-column says that a row already joins them.
    is_entailment = any("entail" in label.lower() for label in checkpoint.labels)
    wants_pairs = checkpoint.wrapper == CROSS_ENCODER or (
        is_entailment and request.read_options.text_column is None
    )
    if wants_pairs or any(map(holds_pairs, sources)):
        return _case_of_pairs(checkpoint, request, sources, given)

    texts = []
    for source in sources:
        is_labelled = not request.no_labels and holds_labels(source)
        texts += read_labelled_texts(source) if is_labelled else read_inputs(source)
    notes: list[str] = []
    texts, places = with_labels(texts, given, notes)
    labels = _labels(checkpoint, request, places, notes)
    encoder = WindowEncoder(
        checkpoint.tokenizer(), checkpoint.config, request.max_length, causal=False
    )
    return windowed_case(
        checkpoint,
        request,
        "SequenceClassification",
        encoder,
        encoder.labelled(texts, labels.ids),
        WindowedClassification(labels.names),
        notes,
        example_row=partial(row_to_label, texts),
    )


def _case_of_pairs(
    checkpoint: Checkpoint, request: CaseRequest, sources: list[Source], given: list[GivenLabel]
) -> Case:
    pairs = []
    for source in sources:
        pairs += read_pairs(source, not request.no_labels, may_lack_labels=True)
    notes: list[str] = []
    pairs, places = with_labels(pairs, given, notes)
    labels = _labels(checkpoint, request, places, notes)
    encoded, call = pair_scorer(checkpoint, pairs, request.max_length, notes)
    groups = group_by_length(encoded.lengths, request.batch_size)
    groups, timed_batches = timed_first(groups, encoded.lengths)
    return Case(
        request.name,
        model=encoded.model(),
        data=[
            (
                encoded.inputs(group),
                torch.tensor([labels.ids[pairs[index].label] for index in group]),
            )
            for group in groups
        ],
        task=WindowedClassification(labels.names),
        call=call,
        timed_batches=timed_batches,
        order=order_of(groups),
        slices=slices_of(pairs),
        example_text=partial(describe_example, pairs),
        example_row=partial(row_to_label, pairs),
        notes=notes,
    )


def _labels(
    checkpoint: Checkpoint, request: CaseRequest, places: Mapping[str, str], notes: list[str]
) -> Labels:
    """places: each label that the data has, and where it first appears."""
    if not places and not request.no_labels:
        notes.append(NO_LABELS.format(option="--label-column"))
    labels = match_classes(checkpoint.labels, places, request.label_map)
    return Labels(labels.names, {**labels.ids, "": UNLABELLED})


CLASSIFICATION = ModelKind(
    task="classification",
    models="text classifiers",
    recognises=lambda checkpoint: checkpoint.text_scores > 1,
    build=_case,
    options=("label_map", "max_length", "no_labels"),
)

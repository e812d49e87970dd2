"""Image classifiers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from halfproof.data.media.folders import Media
from halfproof.data.media.images import check_image, list_images, load_image
from halfproof.errors import UsageError
from halfproof.hub.batches import LazyBatches
from halfproof.hub.checkpoint import Checkpoint, require_library
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.labels import Labels
from halfproof.hub.media import examples_in, media_case, with_progress
from halfproof.hub.synonyms import Synonyms
from halfproof.hub.windowed import WindowedClassification
from halfproof.tasks.case import Case

BATCH_IMAGES = 8


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    checkpoint.require_one_class()
    require_library("PIL")
    images = examples_in(request, list_images)
    labels = _labels(checkpoint, images, request.label_map)
    for image in with_progress(images):
        check_image(image.path)

    mode = "L" if getattr(checkpoint.config, "num_channels", 3) == 1 else "RGB"
    decode = partial(_batch, checkpoint.processor("ImageProcessor"), mode, labels.ids)
    size = request.batch_size or BATCH_IMAGES
    data = LazyBatches(
        [images[index : index + size] for index in range(0, len(images), size)], decode
    )
    model = checkpoint.model("ImageClassification")
    # An image is one window. Unlike plain Classification, this allows a class only the data has.
    task = WindowedClassification(labels.names)
    return media_case(request, model, data, task)


def _labels(checkpoint: Checkpoint, images: list[Media], renames: Mapping[str, str]) -> Labels:
    places = {each.target: str(each.path) for each in reversed(images) if each.target is not None}
    try:
        return Synonyms(checkpoint.labels).match(places, renames)
    except UsageError as error:
        advice = "\nTo judge by FP32's own answers instead, give --no-labels." if places else ""
        raise UsageError(f"{error}{advice}") from None


def _batch(processor: Any, mode: str, ids: Mapping[Any, int], images: list[Media]) -> Any:
    pixels = [load_image(image.path).convert(mode) for image in images]
    targets = torch.tensor([ids[image.target] for image in images]) if ids else None
    return dict(processor(pixels, return_tensors="pt")), targets


CLASSIFICATION = ModelKind(
    task="classification",
    models="image classifiers",
    recognises=lambda checkpoint: checkpoint.has_head("ImageClassification"),
    build=_case,
    options=("label_map", "no_labels"),
)

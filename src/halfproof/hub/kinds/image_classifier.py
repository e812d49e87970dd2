"""Image classifiers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfproof.data.media.folders import Media
from halfproof.data.media.images import check_image, list_images, load_image
from halfproof.data.media.metadata import find_metadata
from halfproof.data.to_label import KEY, GivenLabel, holds_given_labels, key_of, read_given_labels
from halfproof.errors import UsageError
from halfproof.hub.batches import LazyBatches
from halfproof.hub.checkpoint import Checkpoint, require_library
from halfproof.hub.few_labels import labels_by_key, only_labels
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.labels import Labels
from halfproof.hub.media import examples_in, media_case, with_progress
from halfproof.hub.synonyms import Synonyms
from halfproof.hub.windowed import WindowedClassification
from halfproof.tasks.base import UNLABELLED
from halfproof.tasks.case import Case

BATCH_IMAGES = 8


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    checkpoint.require_one_class()
    require_library("PIL")
    paths, given = _split_off_labels(request)
    images = examples_in(replace(request, paths=paths), list_images, may_mix=True)
    notes: list[str] = []
    images, places = _with_labels(images, [] if request.no_labels else given, notes)
    labels = _labels(checkpoint, places, request.label_map)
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
    return media_case(request, model, data, task, notes, example_row=partial(_row, images))


def _split_off_labels(request: CaseRequest) -> tuple[list[Path], list[GivenLabel]]:
    """The paths of the images, and the labels in the files that `--to-label` wrote."""
    paths, given = [], []
    for path in request.paths:
        table = None if path.is_dir() else find_metadata(path, request.read_options)
        if table and holds_given_labels(table):
            given += read_given_labels(table)
        else:
            paths.append(path)
    if not paths:
        raise only_labels(request.paths[0])
    return paths, given


def _with_labels(
    images: list[Media], given: list[GivenLabel], notes: list[str]
) -> tuple[list[Media], dict[str, str]]:
    """The images with every label that is known, and the place where each label first appears."""
    keys = {image: _key(image) for image in images if given and image.target is None}
    found = labels_by_key(given, keys.values(), notes)
    places = {each.label: f"{each.path}, line {each.line}" for each in reversed(found.values())}
    places |= {each.target: str(each.path) for each in reversed(images) if each.target is not None}
    targets = {image: found[key].label for image, key in keys.items() if key in found}
    return [replace(image, target=targets.get(image, image.target)) for image in images], places


def _key(image: Media) -> str:
    """It goes by the file's bytes, so a label still finds an image that has been moved."""
    return key_of(image.path.read_bytes())


def _row(images: list[Media], position: int) -> dict[str, str]:
    return {KEY: _key(images[position]), "file": str(images[position].path)}


def _labels(
    checkpoint: Checkpoint, places: Mapping[str, str], renames: Mapping[str, str]
) -> Labels:
    try:
        return Synonyms(checkpoint.labels).match(places, renames)
    except UsageError as error:
        advice = "\nTo judge by FP32's own answers instead, give --no-labels." if places else ""
        raise UsageError(f"{error}{advice}") from None


def _batch(processor: Any, mode: str, ids: Mapping[Any, int], images: list[Media]) -> Any:
    pixels = [load_image(image.path).convert(mode) for image in images]
    targets = torch.tensor([ids.get(image.target, UNLABELLED) for image in images]) if ids else None
    return dict(processor(pixels, return_tensors="pt")), targets


CLASSIFICATION = ModelKind(
    task="classification",
    models="image classifiers",
    recognises=lambda checkpoint: checkpoint.has_head("ImageClassification"),
    build=_case,
    options=("label_map", "no_labels"),
)

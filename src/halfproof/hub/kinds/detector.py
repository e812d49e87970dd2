"""Object detectors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from halfproof.data.columns import quote_names
from halfproof.data.media.folders import Media, files_under, pooled
from halfproof.data.media.images import check_image, frame_of, load_image
from halfproof.data.source import open_sources
from halfproof.errors import UsageError
from halfproof.hub.backbones import backbone_keywords
from halfproof.hub.batches import LazyBatches, order_of
from halfproof.hub.checkpoint import Checkpoint, require_library
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.labels import Labels
from halfproof.hub.media import path_of, with_progress
from halfproof.hub.notes import all_labelled
from halfproof.hub.outputs import named_outputs
from halfproof.hub.synonyms import Synonyms
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.detection.task import Detection, Detections
from halfproof.tasks.matching.accumulator import LabelPair

if TYPE_CHECKING:
    from halfproof.data.media.coco import GoldBox

_NO_OBJECT = "no object"


@dataclass(frozen=True, slots=True)
class _Image(Media):
    boxes: "Sequence[GoldBox] | None" = None


class PipelineDetection(Detection):
    """Finds the boxes as transformers' pipeline does, in the dtype that the model returns.

    That is outside the model's call, so that an exported model can be judged too. A batch's targets
    hold each image's height and width as `sizes`, and its gold boxes as `objects`.

    unjudged: the model's classes that the data does not label.
    """

    def __init__(self, processor: Any, labels: Sequence[str], unjudged: Sequence[str]) -> None:
        super().__init__(labels=labels)
        self.processor = processor
        self.unjudged = unjudged

    def has_targets(self, batch: Batch) -> bool:
        return batch.targets["objects"] is not None

    def read(self, outputs: Any, batch: Batch) -> Detections:
        logits, boxes = named_outputs(outputs, "logits", "pred_boxes")
        raw = SimpleNamespace(logits=logits, pred_boxes=boxes)
        found = self.processor.post_process_object_detection(raw, 0, batch.targets["sizes"])
        detections = super().read(found, batch)
        # The processor drops a box whose score is NaN.
        largest = logits.flatten(1).amax(1).double()
        images = [image.without(self.unjudged) for image in detections.images]
        return replace(detections, tensors=[*detections.tensors, largest], images=images)

    def compare(self, fp32: Detections, low: Detections, batch: Batch) -> list[LabelPair | None]:
        return super().compare(fp32, low, replace(batch, targets=batch.targets["objects"]))


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    require_library("PIL")
    notes: list[str] = []
    images, categories = _images(request, notes)
    labels = _labels(checkpoint, images, categories, request.label_map)
    unjudged = _unjudged(labels, notes)
    by_size = defaultdict(list)
    for at, image in enumerate(with_progress(images)):
        check_image(image.path)
        by_size[frame_of(image.path).upright_size].append(at)
    # Only images of one size share a batch, since padding changes what a detector finds.
    size = request.batch_size or 1
    groups = sorted(
        alike[at : at + size] for alike in by_size.values() for at in range(0, len(alike), size)
    )

    processor = checkpoint.processor("ImageProcessor")
    decode = partial(_batch, processor, labels.ids)
    data = LazyBatches([[images[at] for at in group] for group in groups], decode, order_of(groups))
    model = checkpoint.model("ObjectDetection", **backbone_keywords(checkpoint, notes))
    return Case(
        request.name,
        model,
        data,
        PipelineDetection(processor, labels.names, unjudged),
        order=data.order,
        example_text=partial(path_of, data),
        notes=notes,
    )


def _images(request: CaseRequest, notes: list[str]) -> tuple[list[_Image], dict[str, str]]:
    """The images, and the place of each category that their COCO files list."""
    from halfproof.data.media.coco import read_coco

    files = [path for path in request.paths if not path.is_dir()]
    folders = [path for path in request.paths if path.is_dir()]
    for file in files:
        if file.exists() and file.suffix.lower() != ".json":
            raise UsageError(f"{file} is neither a folder of images nor a COCO .json file.")
    images: list[_Image] = []
    categories: dict[str, str] = {}
    have_boxes = []
    for source in open_sources(files, request.read_options):
        found = read_coco(source, folders)
        images += [_Image(path, boxes=boxes) for path, boxes in found.images]
        categories |= found.categories
        notes += found.notes
        have_boxes.append((source, any(boxes for _, boxes in found.images)))
    if not files:
        images = [_Image(path) for folder in folders for path in files_under(folder)]
    if not images:
        raise UsageError(f"{folders[0]} holds no images.")
    if not request.no_labels:
        if all_labelled(have_boxes):
            return pooled(images), categories
        notes.append(
            "the images have no boxes, so FP32's own stand in for them. If they have, give their "
            "COCO JSON file as another --data."
        )
    return pooled(_Image(image.path) for image in images), {}


def _labels(
    checkpoint: Checkpoint,
    images: Sequence[_Image],
    categories: Mapping[str, str],
    renames: Mapping[str, str],
) -> Labels:
    """Matches categories by name, since every data set numbers them its own way."""
    # Finding nothing is an answer too, so a detector may have a single class.
    synonyms = Synonyms([*checkpoint.labels, _NO_OBJECT])
    used = {box.category for image in images for box in image.boxes or ()}
    named = {*renames, *renames.values()}
    wanted = {
        name: place
        for name, place in categories.items()
        if name in used or name in named or synonyms.knows(name)
    }
    return synonyms.match(wanted, renames)


def _unjudged(labels: Labels, notes: list[str]) -> list[str]:
    """The classes that the data does not list. COCO leaves those out, as nobody looked for them."""
    if not labels.ids:
        return []
    listed = {labels.names[at] for at in labels.ids.values()}
    unjudged = [name for name in dict.fromkeys(labels.names) if name not in {*listed, _NO_OBJECT}]
    if unjudged:
        notes.append(
            f"the model's {quote_names(unjudged, 3)} are not among the data's categories, so they "
            "are not judged. --no-labels judges every class."
        )
    return unjudged


def _batch(processor: Any, ids: Mapping[str, int], images: list[_Image]) -> Any:
    pixels = [load_image(image.path) for image in images]
    objects = [
        {
            "boxes": torch.tensor([box.corners for box in image.boxes], dtype=torch.float64),
            "labels": torch.tensor([ids[box.category] for box in image.boxes]),
            "iscrowd": torch.tensor([box.is_crowd for box in image.boxes]),
        }
        for image in images
        if image.boxes is not None
    ]
    sizes = torch.tensor([(each.height, each.width) for each in pixels], dtype=torch.int32)
    inputs = dict(processor(pixels, return_tensors="pt"))
    return inputs, {"sizes": sizes, "objects": objects or None}


DETECTION = ModelKind(
    task="detection",
    models="object detectors",
    recognises=lambda checkpoint: checkpoint.has_head("ObjectDetection"),
    build=_case,
    options=("label_map", "no_labels"),
)

"""COCO's mean average precision, from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from halfproof.tasks.detection.boxes import Boxes


def mean_average_precision(found: Sequence[Boxes], gold: Sequence[Boxes]) -> float | None:
    """The mean over the classes, and over IoUs from 0.5 to 0.95. None if there are no objects."""
    from pycocotools.cocoeval import COCOeval

    names = sorted({name for boxes in gold for name in boxes.labels.tolist()})
    with redirect_stdout(io.StringIO()):  # it prints its progress
        evaluation = COCOeval(_as_coco(gold, names), _as_coco(found, names), "bbox")
        # It would also score small, medium and large objects apart, and fewer detections.
        params = evaluation.params
        params.areaRng, params.maxDets = params.areaRng[:1], params.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = evaluation.eval["precision"]
    precisions = precisions[precisions >= 0]  # a class that has only crowds gets -1
    return float(precisions.mean()) if precisions.size else None


def _as_coco(images: Sequence[Boxes], names: Sequence[str]) -> Any:
    from pycocotools.coco import COCO

    categories = {name: at for at, name in enumerate(names)}
    annotations: list[dict[str, Any]] = []
    for image, boxes in enumerate(images):
        columns = boxes.corners, boxes.labels, boxes.scores, boxes.is_crowd, boxes.areas
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for (x1, y1, x2, y2), label, score, is_crowd, area in rows:
            if label in categories:
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # it takes an id of 0 for "no match"
                        "image_id": image,
                        "category_id": categories[label],
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "area": area,
                        "score": score,
                        "iscrowd": int(is_crowd),
                    }
                )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": at} for at in range(len(images))],
        "categories": [{"id": at} for at in categories.values()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco

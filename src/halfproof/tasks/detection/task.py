"""Boxes for each image, which are matched with gold ones and counted as chunks are."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from halfproof.errors import UsageError
from halfproof.record.limits import require_fraction
from halfproof.tasks.base import Task, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.detection.accumulator import DetectionAccumulator, DetectionPair
from halfproof.tasks.detection.boxes import Boxes, Place, match, overlaps
from halfproof.tasks.examples import by_example
from halfproof.tasks.matching.accumulator import LabelPair
from halfproof.tasks.predictions import Predictions

# How far a score may move across the threshold, on data with no targets, and still agree.
SLIP = 0.1

Labelled = dict[Place, str]


@dataclass(frozen=True, eq=False)
class Detections(Predictions):
    """Each image's boxes, whatever their scores. Their number varies, so `tensors` has sums."""

    images: list[Boxes]


class Detection(Task):
    """Takes a mapping of `boxes` (x1, y1, x2, y2), `scores` and `labels` for each image.

    A detection is a box whose score is over `threshold`. It is correct if it overlaps a gold box of
    its label by `iou` or more, and no higher score has taken that one. This gates on precision,
    recall and F1, and also reports COCO's mAP, which uses the boxes under the threshold too.

    A target has `boxes` and `labels`, and may have `iscrowd`. A crowd need not be found, and a
    detection inside one is not counted. With targets of None, it gates on agreement with FP32.

    `labels[i]` names the label with id i. `show` and `max_class_drop` are as in `Matching`.
    """

    quotes_text = False
    failure_cost = 1.0

    def __init__(
        self,
        threshold: float = 0.5,
        iou: float = 0.5,
        *,
        labels: Sequence[str] | Mapping[int, str] | None = None,
        show: Collection[str] = (),
        max_class_drop: float = 0.05,
    ) -> None:
        if not isinstance(threshold, int | float) or not 0 <= threshold < 1:
            raise UsageError(f"threshold must be at least 0 and below 1, not {threshold!r}.")
        require_fraction("iou", iou)
        require_fraction("max_class_drop", max_class_drop)
        refuse_metrics(self)
        self.threshold = threshold
        self.iou = iou
        self.labels = dict(enumerate(labels)) if isinstance(labels, Sequence) else labels
        self.show = tuple(show)
        self.max_class_drop = max_class_drop

    def read(self, outputs: Any, batch: Batch) -> Detections:
        each_image = by_example(outputs, batch.size, "mappings of boxes, scores and labels")
        images = [Boxes.detected(output, self.labels) for output in each_image]
        # Empty slots may hold any box, and any score but NaN or one that overflowed.
        sums = [
            [boxes.scores.clip(min=0).sum(), abs(self._over(boxes).corners).sum()]
            for boxes in images
        ]
        # In no order of their own, since rounding may swap two boxes whose scores nearly tie.
        sketched = [(found.scores.sum(), sorted(found.labels)) for found in map(self._over, images)]
        return Detections([torch.tensor(sums, dtype=torch.float64)], images, sketched=sketched)

    def compare(self, fp32: Detections, low: Detections, batch: Batch) -> list[LabelPair | None]:
        if batch.targets is None:
            return list(map(self._against_fp32, fp32.images, low.images))
        targets = by_example(batch.targets, batch.size, "targets")
        return [
            None if target is None else self._against(Boxes.gold(target, self.labels), *sides)
            for target, *sides in zip(targets, fp32.images, low.images, strict=True)
        ]

    def new_accumulator(self) -> DetectionAccumulator:
        return DetectionAccumulator(self.show, self.max_class_drop)

    def _against(self, gold: Boxes, fp32: Boxes, low: Boxes) -> DetectionPair:
        objects, crowds = gold[~gold.is_crowd], gold[gold.is_crowd]
        before, fp32_wrong = self._matched(self._over(fp32), objects, "gold")
        after, low_wrong = self._matched(self._over(low), objects, "gold")
        fp32_wrong, low_wrong = (
            wrong[~(overlaps(wrong, crowds) >= self.iou).any(1)]
            for wrong in (fp32_wrong, low_wrong)
        )
        # A mistake that both sides make has one place, so that it is not listed as a change.
        repeated, new = self._matched(low_wrong, fp32_wrong, "fp32")
        return DetectionPair(
            _labelled(objects, "gold"),
            before | _labelled(fp32_wrong, "fp32"),
            after | repeated | _labelled(new, "low"),
            places=None,
            boxes=(gold, _finite(fp32), _finite(low)),
        )

    def _against_fp32(self, fp32: Boxes, low: Boxes) -> DetectionPair:
        wanted = self._over(fp32)
        before = _labelled(wanted, "fp32")
        kept, new = self._matched(self._over(low), wanted, "fp32")
        after = kept | _labelled(new, "low")

        lost = [at for at, place in enumerate(before) if place not in kept]
        places = list(before)
        fell = [places[lost[at]] for at in self._slipped(wanted[lost], low)]
        rose = [new.places("low")[at] for at in self._slipped(new, fp32)]
        excused = {place: label for place, label in after.items() if place not in rose}
        excused |= {place: before[place] for place in fell}
        return DetectionPair(
            before,
            before,
            after,
            places=None,
            is_labelled=False,
            excused=LabelPair(before, before, excused, places=None, is_labelled=False),
        )

    def _over(self, boxes: Boxes) -> Boxes:
        return boxes[boxes.scores > self.threshold]

    def _matched(self, found: Boxes, known: Boxes, owner: str) -> tuple[Labelled, Boxes]:
        """The known boxes that were found, and the found ones that match none."""
        matches = match(overlaps(found, known), self.iou)
        labelled = list(_labelled(known, owner).items())
        unmatched = [at for at in range(len(found)) if at not in matches]
        return dict(labelled[at] for at in matches.values()), found[unmatched]

    def _slipped(self, detections: Boxes, other_side: Boxes) -> Collection[int]:
        """The detections that the other side has too, with a score just under the threshold."""
        under = other_side[other_side.scores <= self.threshold]
        is_near = detections.scores[:, None] - under.scores <= SLIP
        return match(overlaps(detections, under) * is_near, self.iou).keys()


def _labelled(boxes: Boxes, owner: str) -> Labelled:
    return dict(zip(boxes.places(owner), boxes.labels.tolist(), strict=True))


def _finite(boxes: Boxes) -> Boxes:
    return boxes[np.isfinite(boxes.scores) & np.isfinite(boxes.corners).all(1)]

"""One image's boxes, and which of two sets of them are the same objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from halfproof.errors import UsageError
from halfproof.stats.metric import Floats

Mask = NDArray[np.bool_]


class Place(NamedTuple):
    """Where an object is. The other fields tell apart boxes that have the same corners."""

    corners: tuple[float, ...]
    owner: str
    number: int

    def __str__(self) -> str:
        return f"[{', '.join(f'{corner:.4g}' for corner in self.corners)}]"


@dataclass(frozen=True, eq=False)
class Boxes:
    """Detections, from the highest score down, or gold boxes, whose scores are all 1."""

    corners: Floats  # `[boxes, 4]`: x1, y1, x2, y2
    labels: NDArray[np.str_]
    scores: Floats
    is_crowd: Mask

    @classmethod
    def detected(cls, output: Any, names: Mapping[int, str] | None) -> Self:
        keys = "boxes", "labels", "scores"
        corners, labels, scores = _columns(output, keys, "the model's output")
        is_crowd = np.zeros(len(labels), bool)
        found = cls(corners, _named(labels, names), scores.astype(float), is_crowd)
        return found[np.argsort(-found.scores, kind="stable")]

    @classmethod
    def gold(cls, target: Any, names: Mapping[int, str] | None) -> Self:
        has_crowds = isinstance(target, Mapping) and "iscrowd" in target
        keys = ("boxes", "labels", "iscrowd") if has_crowds else ("boxes", "labels")
        corners, labels, *crowds = _columns(target, keys, "the target")
        is_box = np.isfinite(corners).all(1) & (corners[:, 2:] >= corners[:, :2]).all(1)
        if not is_box.all():
            raise UsageError(
                f"The target box {corners[~is_box][0].tolist()} is not (x1, y1, x2, y2). If it is "
                "COCO's (x, y, width, height), add x and y to the last two."
            )
        is_crowd = crowds[0].astype(bool) if crowds else np.zeros(len(labels), bool)
        return cls(corners, _named(labels, names), np.ones(len(labels)), is_crowd)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(
            self.corners[rows], self.labels[rows], self.scores[rows], self.is_crowd[rows]
        )

    def without(self, labels: Sequence[str]) -> Self:
        return self[~np.isin(self.labels, labels)]

    @property
    def areas(self) -> Floats:
        return (self.corners[:, 2:] - self.corners[:, :2]).clip(min=0).prod(1)

    def places(self, owner: str) -> list[Place]:
        return [Place(tuple(box), owner, at) for at, box in enumerate(self.corners.tolist())]


@np.errstate(all="ignore")  # boxes that are not finite have a cause of their own
def overlaps(found: Boxes, known: Boxes) -> Floats:
    """`[found, known]`: the intersection over union, or 0 where the labels differ.

    Against a crowd, it is the share of the found box that lies inside, as in COCO.
    """
    ours, theirs = found.corners[:, None], known.corners[None]
    sides = np.minimum(ours, theirs)[..., 2:] - np.maximum(ours, theirs)[..., :2]
    shared = sides.clip(min=0).prod(2)
    union = found.areas[:, None] + np.where(known.is_crowd, 0, known.areas - shared)
    ratios = np.where((ours == theirs).all(2), 1, np.nan_to_num(shared / union))
    return np.where(found.labels[:, None] == known.labels, ratios, 0)


def match(overlap: Floats, least: float) -> dict[int, int]:
    """Gives each row in turn the free column that it overlaps most, if by `least` or more."""
    free = overlap.copy()
    matches = {}
    for row in np.flatnonzero((overlap >= least).any(1)).tolist():
        column = int(free[row].argmax())
        if free[row, column] >= least:
            matches[row] = column
            free[:, column] = 0
    return matches


def _columns(image: Any, keys: Sequence[str], noun: str) -> list[NDArray[Any]]:
    """The arrays under those keys, the first of which holds the corners."""
    if not isinstance(image, Mapping) or not all(key in image for key in keys):
        found = f"has {list(image)}" if isinstance(image, Mapping) else f"is {image!r:.60}"
        raise UsageError(
            f"Detection needs a mapping of {', '.join(keys)} for each image, but {noun} {found}."
        )
    try:
        corners = np.array(image[keys[0]], dtype=float)
        others = [np.array(image[key]) for key in keys[1:]]
    except (TypeError, ValueError) as error:
        raise UsageError(f"Detection cannot read {noun} as arrays: {error}") from error
    if not corners.size:
        corners = corners.reshape(0, 4)
    if corners.shape[1:] != (4,) or any(each.shape != (len(corners),) for each in others):
        shapes = zip(keys, (corners, *others), strict=True)
        found = ", ".join(f"{key} {list(each.shape)}" for key, each in shapes)
        raise UsageError(
            f"Detection needs boxes [n, 4] and one value for each box, but {noun} has {found}."
        )
    return [corners, *others]


def _named(labels: NDArray[Any], names: Mapping[int, str] | None) -> NDArray[np.str_]:
    if labels.dtype.kind in "UO":
        return labels.astype(str)
    wrong = labels != labels.round() if names is None else ~np.isin(labels, list(names))
    if wrong.any():
        wanted = "a whole number" if names is None else "an id in Detection's labels"
        raise UsageError(f"The label {labels[wrong][0]:g} is not a name, nor {wanted}.")
    ids = labels.astype(int).tolist()
    return np.array([str(at) if names is None else names[at] for at in ids], dtype=str)

"""Reads a COCO JSON file, and finds the images that it describes."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import AfterValidator, Field

from halfproof.data.examples import whole_label
from halfproof.data.json_shapes import Shape
from halfproof.data.media.images import Corners, Frame, frame_of
from halfproof.data.media.metadata import paths_from
from halfproof.data.source import Source
from halfproof.errors import UsageError


class GoldBox(NamedTuple):
    corners: Corners  # in the upright image
    category: str
    is_crowd: bool


@dataclass(frozen=True)
class Annotations:
    images: list[tuple[Path, list[GoldBox]]]  # each image that was found, in the file's order
    categories: dict[str, str]  # each name, with its place in the file
    notes: list[str]


class _Entry(Shape):
    id: Annotated[str, AfterValidator(whole_label)]


class _Image(_Entry):
    file_name: str = Field(min_length=1)
    width: float | None = None
    height: float | None = None


class _Category(_Entry):
    name: str = Field(min_length=1)


class _Annotation(Shape):
    image_id: Annotated[str, AfterValidator(whole_label)]
    category_id: Annotated[str, AfterValidator(whole_label)]
    bbox: list[float] = Field(min_length=4, max_length=4)
    iscrowd: bool | None = None


class _File(Shape):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


E = TypeVar("E", bound=_Entry)


def read_coco(source: Source, folders: Sequence[Path]) -> Annotations:
    """The gold boxes of the images in `folders`. With no folders, it looks beside the file."""
    file = _File.read(_parsed(source), str(source.path))
    images = _by_id(file.images, f"{source.path}: images")
    categories = _by_id(file.categories, f"{source.path}: categories")
    boxes = defaultdict(list)
    for at, annotation in enumerate(file.annotations or ()):
        place = f"{source.path}: annotations[{at}]"
        if annotation.image_id not in images:
            raise UsageError(f"{place} has the image_id {annotation.image_id}, which no image has.")
        if annotation.category_id not in categories:
            raise UsageError(
                f"{place} has the category_id {annotation.category_id}, which no category has."
            )
        x, y, width, height = annotation.bbox
        if min(width, height) < 0:
            raise UsageError(f"{place}.bbox has a width or a height below 0.")
        name = categories[annotation.category_id].name
        corners = x, y, x + width, y + height
        boxes[annotation.image_id].append(GoldBox(corners, name, bool(annotation.iscrowd)))

    if boxes and all(max(each.bbox) <= 1 for each in file.annotations or ()):
        raise UsageError(f"{source.path}: each bbox must be in pixels, and these are fractions.")

    notes: list[str] = []
    paths = _located(file.images, source.path, folders, notes)
    frames = {key: frame_of(path) for key, path in paths.items()}
    for key in _drawn_as_stored(images, frames, paths, source.path, notes):
        upright = frames[key].upright_box
        boxes[key] = [box._replace(corners=upright(box.corners)) for box in boxes[key]]
    places = {
        category.name: f"{source.path}, categories[{at}]"
        for at, category in enumerate(file.categories)
    }
    return Annotations([(path, boxes[key]) for key, path in paths.items()], places, notes)


def _parsed(source: Source) -> object:
    try:
        value = json.loads(source.text)
    except json.JSONDecodeError as error:
        problem = f"this is not valid JSON ({error.msg}, at column {error.colno})."
        raise source.error(error.lineno, problem) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source.path} is not valid JSON ({error}).") from None
    if not isinstance(value, dict) or "images" not in value:
        raise UsageError(
            f"{source.path} is not COCO's JSON, which is an object of images, annotations and "
            "categories."
        )
    return value


def _by_id(entries: Sequence[E], place: str) -> dict[str, E]:
    found: dict[str, E] = {}
    for at, entry in enumerate(entries):
        if found.setdefault(entry.id, entry) is not entry:
            raise UsageError(f"{place}[{at}] repeats the id {entry.id}.")
    return found


def _located(
    images: Sequence[_Image], file: Path, folders: Sequence[Path], notes: list[str]
) -> dict[str, Path]:
    """The path of each image that is there, by its id. People often keep only a sample of them."""
    if not images:
        raise UsageError(f"{file} lists no images.")
    names = [image.file_name for image in images]
    choices = [paths_from(folder, names) for folder in folders or [file.parent]]
    paths = {}
    for image, *candidates in zip(images, *choices, strict=True):
        # Path.is_file raises on too long a name.
        present = list(dict.fromkeys(filter(os.path.isfile, candidates)))
        if len(present) > 1:
            raise UsageError(f"{file} could mean {present[0]} or {present[1]}. Give one folder.")
        if present:
            paths[image.id] = present[0]
    if not paths:
        raise UsageError(
            f"None of the images in {file} is there, such as {choices[0][0]}. Give their folder "
            "as another --data."
        )
    missing = [image.file_name for image in images if image.id not in paths]
    if missing:
        notes.append(
            f"{len(missing):,} of the {len(images):,} images in {file.name} were not found, such "
            f"as {missing[0]}, and are left out."
        )
    return paths


def _drawn_as_stored(
    images: dict[str, _Image],
    frames: dict[str, Frame],
    paths: dict[str, Path],
    file: Path,
    notes: list[str],
) -> list[str]:
    """The images whose boxes were drawn without the rotation that their EXIF asks for.

    An image's stated size tells, if the rotation swaps its sides. The others follow those.
    """
    as_stored, upright, unclear = [], [], []
    for key, frame in frames.items():
        stated = images[key].width, images[key].height
        if all(stated) and stated not in (frame.stored_size, frame.upright_size):
            raise UsageError(
                f"{file} says that {paths[key]} is {stated[0]:g} by {stated[1]:g}, but it is "
                f"{frame.upright_size[0]} by {frame.upright_size[1]}. If it was resized, its "
                "boxes must be too."
            )
        if frame.is_upright:
            continue
        if not all(stated) or frame.stored_size == frame.upright_size:
            unclear.append(key)
        elif stated == frame.stored_size:
            as_stored.append(key)
        else:
            upright.append(key)
    if as_stored and not upright:
        return as_stored + unclear
    if unclear and (as_stored or not upright):
        notes.append(
            f"{len(unclear):,} of the images have an EXIF rotation, such as {paths[unclear[0]]}, "
            "and their boxes are taken to be drawn on the upright image."
        )
    return as_stored

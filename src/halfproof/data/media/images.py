"""Lists a folder's images with their classes, and decodes an image as a viewer would show it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from halfproof.data.columns import LABEL
from halfproof.data.examples import whole_label
from halfproof.data.media.folders import Media, files_under
from halfproof.data.media.metadata import file_names, find_metadata, locate, with_slices
from halfproof.data.source import ReadOptions
from halfproof.data.table import read_table
from halfproof.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image


Corners = tuple[float, float, float, float]  # x1, y1, x2, y2

# By EXIF orientation, what makes an image upright: first swapping x and y, then mirroring each.
_SWAPS_AXES = (5, 6, 7, 8)
_MIRRORS_X = (2, 3, 6, 7)
_MIRRORS_Y = (3, 4, 7, 8)


@dataclass(frozen=True)
class Frame:
    """An image's width and height as it is stored, and its EXIF orientation."""

    stored_size: tuple[int, int]
    orientation: int

    @property
    def is_upright(self) -> bool:
        return self.orientation not in (*_SWAPS_AXES, *_MIRRORS_X, *_MIRRORS_Y)

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.stored_size
        return (height, width) if self.orientation in _SWAPS_AXES else (width, height)

    def upright_box(self, stored: Corners) -> Corners:
        """Where a box on the stored pixels lies in what `load_image` gives."""
        x1, y1, x2, y2 = stored
        width, height = self.upright_size
        if self.orientation in _SWAPS_AXES:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.orientation in _MIRRORS_X:
            x1, x2 = width - x2, width - x1
        if self.orientation in _MIRRORS_Y:
            y1, y2 = height - y2, height - y1
        return x1, y1, x2, y2


def list_images(path: Path, options: ReadOptions) -> list[Media]:
    """Lists the images. A class is the label in the metadata, or else the image's subfolder.

    An image whose label is empty, or that is in no subfolder, has none.
    """
    source = find_metadata(path, options)
    if source is not None:
        table = read_table(source)
        names = file_names(table)
        if not path.is_dir() or table.find(LABEL, options.label_column) is not None:
            cells = table.read(table.require(LABEL, options.label_column), LABEL, may_be_empty=True)
            labels = [whole_label(cell) or None for cell in cells]
            return with_slices(
                map(Media, locate(table, names, [source.path.parent]), labels), table
            )
        if options.slice_column is not None:
            files = locate(table, names, [path])
            classes = [_class(file, path) for file in files]
            return with_slices(map(Media, files, classes), table)
    images = [Media(file, _class(file, path)) for file in files_under(path)]
    if not images:
        raise UsageError(f"{path} holds no images.")
    return images


def load_image(path: Path) -> Image:
    """Decodes an image's first frame: upright, in 8-bit RGB, and on white where transparent."""
    from PIL import Image, ImageOps

    with _opened(path) as stored:
        image: Image.Image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow's own conversion would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def frame_of(path: Path) -> Frame:
    from PIL import ExifTags

    with _opened(path) as image:
        return Frame(image.size, image.getexif().get(ExifTags.Base.Orientation, 1))


def check_image(path: Path) -> None:
    """Raises if the image is damaged or cut short, which only decoding it shows."""
    with _opened(path) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded quickly, at an eighth of its size
        image.load()


def _class(file: Path, folder: Path) -> str | None:
    parts = file.relative_to(folder).parts if file.is_relative_to(folder) else ()
    return parts[0] if len(parts) > 1 else None


@contextmanager
def _opened(path: Path) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            if image.mode == "F" or (image.mode == "I" and not _fits_16_bits(image)):
                raise ValueError("its pixels have no fixed range. Save it with 8 or 16 bits")
            yield image
    except UnidentifiedImageError:
        raise UsageError(
            f"Cannot read {path}: it is not an image that Pillow opens. Convert it or move it."
        ) from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        reason = getattr(error, "strerror", None) or str(error)
        raise UsageError(f"Cannot read {path}: {reason.rstrip('.')}.") from None


def _fits_16_bits(image: Image) -> bool:
    """Whether a 32-bit image is really a 16-bit one. Pillow widens some formats, such as PGM."""
    return not (np.asarray(image) >> 16).any()

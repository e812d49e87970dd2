"""COCO's JSON, and the images that it describes."""

import json

import pytest

from halfproof.data.media.coco import read_coco
from halfproof.data.media.images import load_image
from halfproof.data.source import Source
from halfproof.errors import UsageError

Image = pytest.importorskip("PIL.Image")

A = {"id": 7, "file_name": "a.png", "width": 40, "height": 30}
B = {"id": 0, "file_name": "b.png"}
BOX = {"image_id": 7, "category_id": 18, "bbox": [2, 3, 10, 5], "segmentation": [[0, 1]]}


def paint(path, orientation=1, size=(40, 30)):
    """A white box where `BOX` says, on the stored pixels."""
    image = Image.new("RGB", size)
    image.paste("white", (2, 3, 12, 8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)


def read(tmp_path, folders=(), **parts):
    file = {"images": [A, B], "categories": [{"id": 18, "name": "dog"}], "annotations": [BOX]}
    (tmp_path / "coco.json").write_text(json.dumps(file | parts))
    return read_coco(Source.open(tmp_path / "coco.json"), folders)


@pytest.fixture
def folder(tmp_path):
    paint(tmp_path / "a.png")
    paint(tmp_path / "b.png")
    return tmp_path


def test_boxes_become_corners_and_an_image_may_have_none(folder):
    crowd = BOX | {"image_id": "7", "category_id": 18.0, "iscrowd": 1}
    found = read(folder, annotations=[BOX, crowd])
    boxes = [((2, 3, 12, 8), "dog", False), ((2, 3, 12, 8), "dog", True)]
    assert found.images == [(folder / "a.png", boxes), (folder / "b.png", [])]
    assert not found.notes


def test_images_that_are_not_in_the_folder_are_counted(tmp_path):
    (tmp_path / "val").mkdir()
    paint(tmp_path / "val" / "a.png")
    with pytest.raises(UsageError, match=r"None of the images .* Give their folder"):
        read(tmp_path)
    found = read(tmp_path, [tmp_path / "val"])
    assert len(found.images) == 1
    assert found.notes[0].startswith("1 of the 2 images in coco.json were not found, such as b.png")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_on_the_stored_pixels_turn_with_the_image(orientation, tmp_path):
    paint(tmp_path / "a.png", orientation)
    paint(tmp_path / "b.png", 6)  # whose stated size shows how the file was labelled
    found = read(tmp_path, images=[A, A | B])
    (box,) = found.images[0][1]
    assert box.corners == load_image(tmp_path / "a.png").getbbox()
    assert not found.notes


def test_boxes_on_the_upright_image_stay(folder):
    paint(folder / "a.png", 6, (30, 40))
    found = read(folder)
    assert (found.images[0][1][0].corners, found.notes) == ((2, 3, 12, 8), [])


def test_a_rotation_that_no_size_settles_is_noted(folder):
    paint(folder / "a.png", 3)
    found = read(folder)
    assert found.images[0][1][0].corners == (2, 3, 12, 8)
    assert "taken to be drawn on the upright image" in found.notes[0]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"annotations": [BOX | {"image_id": 8}]}, r"annotations\[0\] has the image_id 8, which"),
        ({"annotations": [BOX | {"category_id": 1}]}, "has the category_id 1, which no category"),
        ({"annotations": [BOX, BOX | {"bbox": [1, 2]}]}, r"\[1\].bbox must have at least 4 items"),
        ({"annotations": [BOX | {"bbox": [1, 2, -3, 4]}]}, "a width or a height below 0"),
        ({"annotations": [BOX | {"bbox": [1, 2, 3, float("nan")]}]}, "must be a finite number"),
        ({"annotations": [BOX | {"bbox": [0.1, 0.2, 0.5, 0.5]}]}, "must be in pixels"),
        ({"images": [A, B | {"id": 7}]}, r"images\[1\] repeats the id 7"),
        ({"images": [A | {"width": 80, "height": 60}]}, "is 80 by 60, but it is 40 by 30"),
        ({"images": [{"id": 7}]}, r"images\[0\] must have the key file_name"),
        ({"categories": {"18": "dog"}}, "categories must be a list"),
    ],
)
def test_a_malformed_file_is_named_with_its_place_and_cause(parts, message, folder):
    with pytest.raises(UsageError, match=rf"coco\.json.*{message}"):
        read(folder, **parts)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"images": [\n{"id": 1,}]}', "line 2: this is not valid JSON"), ("[]", "is not COCO's")],
)
def test_other_files_are_refused(text, message, tmp_path):
    (tmp_path / "coco.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_coco(Source.open(tmp_path / "coco.json"), [])

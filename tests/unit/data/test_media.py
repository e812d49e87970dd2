"""Folders of images and clips, as people really keep them."""

import json

import numpy as np
import pytest

from halfproof.data.media.clips import check_clip, load_clip
from halfproof.data.media.folders import Media, pooled
from halfproof.data.media.images import check_image, list_images, load_image
from halfproof.data.media.transcripts import list_clips
from halfproof.data.source import ReadOptions
from halfproof.errors import UsageError

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
CLUTTER = ".DS_Store cat/._a.jpg cat/Thumbs.db __MACOSX/cat/a.jpg .git/HEAD README.md LICENSE"


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(examples, folder):
    return [(each.path.relative_to(folder).as_posix(), each.target) for each in examples]


def test_a_subfolder_is_a_class_and_clutter_is_no_image(tmp_path):
    touch(tmp_path, f"dog/x/c.HEIC cat/b.JPG cat/a {CLUTTER}")
    images = list_images(tmp_path, ReadOptions())
    assert found(images, tmp_path) == [
        ("cat/a", "cat"),
        ("cat/b.JPG", "cat"),
        ("dog/x/c.HEIC", "dog"),
    ]
    assert {image.target for image in list_images(tmp_path / "cat", ReadOptions())} == {None}


def test_metadata_labels_images_if_it_has_labels(tmp_path):
    touch(tmp_path, "a.png b.png")
    (tmp_path / "metadata.csv").write_text("file_name,label\na.png,1.0\nb.png,cat\n")
    assert found(list_images(tmp_path, ReadOptions()), tmp_path) == [
        ("a.png", "1"),
        ("b.png", "cat"),
    ]
    (tmp_path / "metadata.csv").write_text("file_name,caption\na.png,A cat\n")
    assert found(list_images(tmp_path, ReadOptions()), tmp_path) == [
        ("a.png", None),
        ("b.png", None),
    ]


def test_metadata_names_the_slices_of_images_and_clips(tmp_path):
    touch(tmp_path, "cat/a.png b.png")
    (tmp_path / "metadata.csv").write_text("file_name,text,site\ncat/a.png,hi,Oslo\nb.png,ho,\n")
    options = ReadOptions(slice_column="site")
    images, clips = list_images(tmp_path, options), list_clips(tmp_path, options)
    assert [(each.target, each.slice) for each in images] == [("cat", "Oslo"), (None, "")]
    assert [(each.target, each.slice) for each in clips] == [("hi", "Oslo"), ("ho", "")]


def test_folders_that_are_unclear_are_refused(tmp_path):
    touch(tmp_path, "cat/a.jpg stray.jpg empty/.DS_Store")
    with pytest.raises(UsageError, match=r"a\.jpg has a label, but .*stray\.jpg has none"):
        pooled(list_images(tmp_path, ReadOptions()))
    with pytest.raises(UsageError, match="empty holds no images"):
        list_images(tmp_path / "empty", ReadOptions())
    with pytest.raises(UsageError, match="nowhere: No such file"):
        list_images(tmp_path / "nowhere", ReadOptions())
    with pytest.raises(UsageError, match=r"stray\.jpg is one file. Give a folder"):
        list_images(tmp_path / "stray.jpg", ReadOptions())


def test_no_file_counts_twice(tmp_path):
    touch(tmp_path, "cat/a.jpg")
    (tmp_path / "link").symlink_to(tmp_path / "cat")
    with pytest.raises(UsageError, match=r"link is .*cat again"):
        list_images(tmp_path, ReadOptions())
    both = [list_images(tmp_path / name, ReadOptions())[0] for name in ("cat", "link")]
    with pytest.raises(UsageError, match=r"a\.jpg is in the data twice"):
        pooled(both)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.PNG", Image.fromarray(GREY)),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("opaque.png", Image.fromarray(GREY).convert("RGBA")),
        ("print.tiff", Image.fromarray(GREY).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big-endian.tif", Image.frombytes("I;16B", (6, 4), GREY.repeat(2).tobytes())),
        ("ink.png", Image.fromarray(np.dstack([0 * GREY, 255 - GREY]))),
    ],
)
def test_an_image_is_the_same_however_it_is_stored(tmp_path, name, image):
    image.save(tmp_path / name)
    check_image(tmp_path / name)
    assert np.array_equal(load_image(tmp_path / name), np.dstack([GREY] * 3))


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter clockwise
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(load_image(tmp_path / "a.png").convert("L"), GREY)


def test_an_unreadable_image_is_named(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    Image.fromarray(noise).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:-500])
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "floats.tif")
    problems = {"cut.jpg": "truncated", "page.jpg": "not an image", "floats.tif": "no fixed range"}
    for name, problem in problems.items():
        with pytest.raises(UsageError, match=f"{name}: .*{problem}"):
            check_image(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", 'file_name,transcription\na.wav,"Yes, sir"\nx/b.WAV,\n'),
        (
            "METADATA.CSV",
            "\ufeffClips\r\n\r\nText;File Name\r\nYes, sir;a.wav\r\n;x\\b.WAV\r\n;\r\n",
        ),
        ("metadata.csv", 'audio,text\na.wav,"Yes, sir"\nx/b.WAV,\n'),
        ("metadata.csv", 'audio,path,text\n0.1,a.wav,"Yes, sir"\n0.2,x/b.WAV,\n'),
        ("metadata.csv", 'wav_filename,transcript\na.wav,"Yes, sir"\nx/b.WAV,\n'),
        ("metadata.tsv", "id\tpath\tsentence\n1\t./a.wav\tYes, sir\n2\tx/b.WAV\t\n"),
        (
            "metadata.jsonl",
            '{"file_name": "a.wav", "text": "Yes, sir"}\n{"file_name": "x/b.WAV", "text": ""}',
        ),
    ],
)
def test_metadata_names_the_clips(tmp_path, name, content):
    touch(tmp_path, "a.wav x/b.WAV unlisted.wav")
    (tmp_path / name).write_text(content, "utf-8", newline="")
    for path in tmp_path, tmp_path / name:
        clips = list_clips(path, ReadOptions())
        assert found(clips, tmp_path) == [("a.wav", "Yes, sir"), ("x/b.WAV", "")]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("file_name,transcription\na.wav,hi\nb.wav,ho\n", r"line 3: there is no file .*b\.wav"),
        ("file_name,transcription\n,hi\n", "line 2: the file's name is missing"),
        ("file_name,transcription\na.wav,yes, sir\n", "line 2: there are 3 cells, not 2"),
        ("file_name,said,by\na.wav,hi,me\n", "is the transcription. Give --text-column"),
        ("file_name,text,heard\na.wav,hi,hi there you all\n", "could be 'text' or 'heard'"),
        ("a.wav,hi\n", "file_name"),
        ("file_name,transcription\n", "no examples"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, content, problem):
    touch(tmp_path, "a.wav")
    (tmp_path / "metadata.csv").write_text(content)
    with pytest.raises(UsageError, match=problem):
        list_clips(tmp_path, ReadOptions())


def test_clips_need_no_metadata(tmp_path):
    touch(tmp_path, f"b.flac x/a.wav {CLUTTER}")
    clips = list_clips(tmp_path, ReadOptions())
    assert found(clips, tmp_path) == [("b.flac", None), ("x/a.wav", None)]


def test_a_missing_transcription_is_not_silence(tmp_path):
    touch(tmp_path, "a.wav b.wav")
    (tmp_path / "a.csv").write_text("file_name,text\na.wav,\nb.wav,\n")
    assert {clip.target for clip in list_clips(tmp_path / "a.csv", ReadOptions())} == {None}
    (tmp_path / "a.json").write_text('{"path": "a.wav", "text": "hi"}\n{"path": "b.wav"}')
    with pytest.raises(UsageError, match="line 2: the transcription is missing"):
        list_clips(tmp_path / "a.json", ReadOptions())


def test_common_voice(tmp_path):
    touch(tmp_path, "clips/a.mp3 clips/b.mp3 clips/c.mp3 clips/unlisted.mp3")
    (tmp_path / "test.tsv").write_text(
        "client_id\tpath\tsentence_id\tsentence\tup_votes\taccents\tsegment\n"
        '9f\ta.mp3\t01\t"It began, he said\t2\tA soft northern accent\t\n'
        'e3\tb.mp3\t02\tand ended"\t2\t\t\n'
        "e3\tc\t03\tSo it goes\t2\t\t\n"
    )
    for path in tmp_path, tmp_path / "test.tsv":
        assert found(list_clips(path, ReadOptions()), tmp_path) == [
            ("clips/a.mp3", '"It began, he said'),
            ("clips/b.mp3", 'and ended"'),
            ("clips/c.mp3", "So it goes"),
        ]
    (tmp_path / "train.tsv").touch()
    with pytest.raises(UsageError, match=r"several splits.*--data.*test\.tsv"):
        list_clips(tmp_path, ReadOptions())


def test_ljspeech(tmp_path):
    touch(tmp_path, "wavs/LJ1-1.wav wavs/LJ1-2.wav")
    (tmp_path / "metadata.csv").write_text(
        'LJ1-1|"In 1813, he|"In eighteen thirteen, he\nLJ1-2|left, sadly"|left, sadly"\n'
    )
    assert found(list_clips(tmp_path, ReadOptions()), tmp_path) == [
        ("wavs/LJ1-1.wav", '"In eighteen thirteen, he'),
        ("wavs/LJ1-2.wav", 'left, sadly"'),
    ]
    assert list_clips(tmp_path, ReadOptions(text_column="2"))[0].target == '"In 1813, he'


@pytest.mark.parametrize("name", ["data/wav/a.wav", "wav/a.wav"])
def test_nemo_paths_start_from_the_working_directory_or_the_manifest(tmp_path, monkeypatch, name):
    touch(tmp_path, "data/wav/a.wav")
    monkeypatch.chdir(tmp_path)
    manifest = tmp_path / "data/manifest.json"
    manifest.write_text(json.dumps({"audio_filepath": name, "duration": 1.5, "text": "hi"}))
    (clip,) = list_clips(manifest, ReadOptions())
    assert (clip.path.resolve(), clip.target) == ((tmp_path / "data/wav/a.wav").resolve(), "hi")
    touch(tmp_path, "wav/a.wav data/data/wav/a.wav")
    with pytest.raises(UsageError, match=r"the clip could be .* Make the paths absolute"):
        list_clips(manifest, ReadOptions())


def test_a_nemo_row_may_be_a_part_of_its_file(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.repeat([0.25, 0.5], 8_000), 8_000)
    rows = [{"duration": 1}, {"offset": 1, "duration": 0.5}, {"offset": 1.5, "duration": 2}]
    lines = (json.dumps({"audio_filepath": "a.wav", "text": "hi", **row}) for row in rows)
    (tmp_path / "manifest.json").write_text("\n".join(lines))
    first, second, third = pooled(list_clips(tmp_path / "manifest.json", ReadOptions()))
    assert [check_clip(clip, 1) for clip in (first, second)] == [1, 0.5]
    assert load_clip(second, 8_000).tolist() == [0.5] * 4_000
    with pytest.raises(UsageError, match=r"cut short, with 2\.0 s where a row needs 3\.5"):
        check_clip(third, 9)


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "gains", "subtype"),
    [
        ("a.wav", 16_000, [1], "PCM_16"),
        ("a.WAV", 8_000, [1], "FLOAT"),
        ("a.flac", 44_100, [2, 0], "PCM_24"),
    ],
)
def test_a_clip_is_the_same_however_it_is_stored(tmp_path, name, rate, gains, subtype):
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    assert check_clip(Media(tmp_path / name), 1) == 0.5
    heard = load_clip(Media(tmp_path / name), 16_000)
    assert heard.dtype == np.float32
    assert np.abs(heard - tone(16_000))[200:-200].max() < 1e-3


def test_an_unreadable_clip_is_named(tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8_000)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 8_000, "FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(16_000), 8_000)
    soundfile.write(whole := tmp_path / "whole.flac", tone(44_100), 44_100)
    (tmp_path / "cut.flac").write_bytes(whole.read_bytes()[:-2000])
    (tmp_path / "memo.m4a").write_bytes(b"\0\0\0\x20ftypM4A ")
    problems = {
        "empty.wav": "no sound",
        "nan.wav": "NaN",
        "long.wav": r"lasts 2\.0 s, over this model's limit of 1",
        "cut.flac": "whole file",
        "memo.m4a": "such as WAV",
    }
    for name, problem in problems.items():
        with pytest.raises(UsageError, match=f"{name}: .*{problem}"):
            check_clip(Media(tmp_path / name), 1)


@pytest.mark.parametrize(
    "kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"]
)
def test_a_clip_that_is_cut_short_is_refused(tmp_path, kind):
    if kind not in soundfile.available_formats():
        pytest.skip(f"this libsndfile has no {kind}")
    path, noise = tmp_path / "clip", np.random.default_rng(0).normal(0, 0.1, 48_000)
    soundfile.write(path, noise, 16_000, format=kind)
    assert check_clip(Media(path), 9) == 3
    whole = path.read_bytes()
    for share in (0.5, 0.9):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(UsageError, match="whole file"):
            check_clip(Media(path), 9)


@pytest.mark.parametrize("size", [0xFFFF_FFFF, 0x7FFF_F000])
def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path, size):
    soundfile.write(path := tmp_path / "a.wav", tone(8_000), 8_000)
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    path.write_bytes(data)
    assert check_clip(Media(path), 1) == 0.5

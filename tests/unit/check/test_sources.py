"""What each row says that it judged."""

import os
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
from torch import nn

import halfproof as hp
from halfproof.check.sources import described
from halfproof.record.sources import File


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project, in whose folder of tests the checks run."""
    root = tmp_path / "project"
    (root / "tests").mkdir(parents=True)
    (root / "pyproject.toml").touch()
    monkeypatch.chdir(root / "tests")
    return root


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def case_of(**sources):
    return hp.Case("net", nn.Linear(4, 4), [(torch.randn(8, 4), None)], hp.Outputs(), **sources)


def test_a_row_names_its_files_from_the_project_and_its_libraries(project):
    weights = written(project / "weights/net.pt", b"weights")
    outside = written(project.parent / "private/test.csv", b"more")
    written(project / "data/test.csv", b"data!")
    case = case_of(checkpoint=weights, revision="v2", data_files=["../data/test.csv", outside])
    sources = hp.check_accuracy(case, "bf16").sources
    assert sources.checkpoint == File("weights/net.pt", 7, sha256(b"weights").hexdigest())
    assert sources.data == (
        File("data/test.csv", 5, sha256(b"data!").hexdigest()),
        File("test.csv", 4, sha256(b"more").hexdigest()),
    )
    assert (sources.revision, sources.versions) == ("v2", {"torch": torch.__version__})


def test_a_name_on_a_hub_and_a_missing_file_have_no_digest(project):
    case = case_of(checkpoint="team/model", data_files=[project / "gone.csv"])
    sources = hp.check_accuracy(case, "bf16").sources
    assert (sources.checkpoint, sources.data) == (File("team/model"), (File("gone.csv"),))


def test_a_file_that_is_rewritten_gets_a_new_digest(project):
    file = written(project / "test.csv", b"old")
    old = described(file)
    written(file, b"new")
    os.utime(file, ns=(0, 0))
    assert described(file) == replace(old, sha256=sha256(b"new").hexdigest())


def test_a_folders_digest_covers_its_names_and_contents_but_no_hidden_file(project):
    image = written(project / "images/cat/1.png", b"picture")
    first = described(project / "images")
    written(project / "images/.cache/1", b"junk")
    assert described(project / "images") == first == File("images", 7, first.sha256)
    image.parent.rename(project / "images/dog")
    assert described(project / "images").sha256 != first.sha256


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_not_read(project):
    os.mkfifo(project / "pipe")
    assert described(project / "pipe") == File("pipe")


@pytest.mark.parametrize(
    "sources",
    [{"data_files": "test.csv"}, {"data_files": [1]}, {"checkpoint": {}}, {"revision": 2}],
)
def test_what_is_no_path_is_refused(sources):
    with pytest.raises(hp.UsageError, match=f"{next(iter(sources))} must be"):
        case_of(**sources)


@pytest.mark.slow
def test_an_export_names_its_file_and_its_runtime(project):
    onnxruntime = pytest.importorskip("onnxruntime")
    from exports import export_of

    case = case_of()
    file = project / "net.onnx"
    export_of(case, file)
    sources = hp.check_accuracy(case, hp.onnx_candidate(file)).sources
    assert sources.candidate[0].sha256 == sha256(file.read_bytes()).hexdigest()
    assert sources.candidate[0].path == "net.onnx"
    assert sources.versions["onnxruntime"] == onnxruntime.__version__


@pytest.mark.slow
def test_a_hub_case_names_its_checkpoint_and_its_data_as_they_were_read(project):
    transformers = pytest.importorskip("transformers")
    from tiny_checkpoints import bert, texts, write

    bert(project / "tuned", "ForSequenceClassification")
    own = described(project / "tuned")
    written(project / "tuned/checkpoint-500/optimizer.pt", b"no part of the model")
    data = write(project / "texts.txt", texts(8))
    read = described(data)
    case = hp.hub_case(project / "tuned", data)
    data.unlink()
    sources = hp.check_accuracy(case, "fp32").sources
    assert (sources.checkpoint, sources.data) == (own, (read,))
    assert (own.path, read.path, len(read.sha256)) == ("tuned", "texts.txt", 64)
    assert sources.versions["transformers"] == transformers.__version__

"""Object detectors, on tiny models that are built here."""

import json
import re

import numpy as np
import pytest
import torch
from printed_code import assert_pretrained_code_gives_the_judged_outputs
from safetensors.torch import load_file, save_file

import halfproof as hp
from halfproof.cli import main
from halfproof.tensors import cast_floats

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

CLASSES = ["cat", "traffic light", "dog"]
SIZES = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


def save_detr(folder, backbone, classes=CLASSES):
    config = transformers.DetrConfig(
        backbone_config=backbone,
        id2label=dict(enumerate(classes)),
        d_model=32,
        num_queries=6,
        init_std=0.3,
        **SIZES,
    )
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config).eval()
    # Make the queries find objects, and of different classes.
    head = model.class_labels_classifier
    head.weight.data *= 50
    head.bias.data -= model(torch.randn(8, 3, 32, 32)).logits.detach().mean((0, 1))
    model.bbox_predictor.layers[-1].weight.data /= 10
    model.save_pretrained(folder)
    size = {"shortest_edge": 32, "longest_edge": 64}
    settings = {"image_processor_type": "DetrImageProcessor", "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def tiny_resnet():
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    save_detr(folder, tiny_resnet())
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    rng = np.random.default_rng(0)
    for at in range(6):
        pixels = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        pixels.resize((700, 500) if at % 2 else (300, 450)).save(folder / f"{at}.jpg")
    return folder


def piped(folder, photos, dtype=torch.float32):
    pipeline = transformers.pipeline("object-detection", str(folder), dtype=dtype, device="cpu")
    return [pipeline(str(path)) for path in sorted(photos.iterdir())]


def coco_file(path, found, names):
    """The pipeline's boxes as gold. `names` renames their classes, and leaves out the others."""
    ids = {label: 90 - at for at, label in enumerate(names)}
    annotations = [
        {"image_id": at, "category_id": ids[each["label"]], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for at, image in enumerate(found)
        for each in image
        for x1, y1, x2, y2 in [each["box"].values()]
        if each["label"] in ids
    ]
    file = {
        "images": [{"id": at, "file_name": f"{at}.jpg"} for at in range(len(found))],
        "categories": [{"id": ids[label], "name": name} for label, name in names.items()],
        "annotations": annotations,
    }
    path.write_text(json.dumps(file))
    return path


def test_the_command_matches_categories_by_name(detr, photos, tmp_path, capsys):
    names = {"cat": "Cat", "traffic light": "traffic_light", "dog": "DOG", "unused": "animals"}
    file = coco_file(tmp_path / "coco.json", piped(detr, photos), names)
    options = ["--data", str(photos), "--data", str(file), "--only", "accuracy", "--json"]
    capsys.readouterr()
    main(["check", f"hf:{detr}", *options, "--batch-size", "2"])
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (row["examples"], row["mode"], row["metrics"]["f1"]["fp32"]) == (6, "pretrained", 1)
    assert row["metrics"]["map"]["fp32"] > 0.9


def test_other_names_need_a_map_and_unlisted_classes_are_not_judged(detr, photos, tmp_path):
    found = piped(detr, photos)
    first, *others = sorted({each["label"] for image in found for each in image})
    assert others
    data = [photos, coco_file(tmp_path / "coco.json", found, {first: "thing"})]
    with pytest.raises(hp.UsageError, match=r"Only the data has 'thing' \(see .*categories\[0\]"):
        hp.hub_case(detr, data)
    result = hp.check_accuracy(hp.hub_case(detr, data, label_map={"thing": first}), "bf16")
    assert (result.metrics["precision"].fp32, list(result.classes)) == (1, [first])
    assert "are not among the data's categories" in result.warnings[0]
    assert "agreement" in hp.check_accuracy(hp.hub_case(detr, data, no_labels=True), "bf16").metrics


def test_boxes_are_rounded_in_16_bits_as_the_pipelines_are(detr, photos):
    case = hp.hub_case(detr, photos)
    assert "the images have no boxes" in case.notes[0]
    model = transformers.AutoModelForObjectDetection.from_pretrained(detr, dtype=torch.bfloat16)
    for batch, expected in zip(case.batches(), piped(detr, photos, torch.bfloat16), strict=True):
        with torch.no_grad():
            outputs = model(**cast_floats(batch.inputs, torch.bfloat16))
        (boxes,) = case.task.read(outputs, batch).images
        corners = boxes[boxes.scores > 0.5].corners.astype(int).tolist()
        assert sorted(corners) == sorted(list(each["box"].values()) for each in expected)
    assert_pretrained_code_gives_the_judged_outputs(case)


def test_a_nan_that_the_processor_would_drop_fails(detr, photos):
    def broken(model):
        model.class_labels_classifier.bias.data[0] = torch.nan
        return model.bfloat16()

    result = hp.check_accuracy(hp.hub_case(detr, photos), hp.Candidate("broken", "bf16", broken))
    assert result.cause == "nonfinite"
    assert result.changed_examples[0].text.endswith("0.jpg")


@pytest.mark.parametrize("no_labels", [False, True])
def test_boxes_that_move_fail(no_labels, detr, photos, tmp_path):
    def moved(model):
        model.bbox_predictor.layers[-1].bias.data += 3
        return model.bfloat16()

    file = coco_file(tmp_path / "coco.json", piped(detr, photos), {name: name for name in CLASSES})
    case = hp.hub_case(detr, [photos, file], no_labels=no_labels)
    result = hp.check_accuracy(case, hp.Candidate("moved", "bf16", moved))
    assert (result.cause, result.changed) == ("accuracy", 6)


def test_a_detector_may_have_a_single_class(photos, tmp_path):
    save_detr(tmp_path, tiny_resnet(), ["table"])
    assert list(hp.check_accuracy(hp.hub_case(tmp_path, photos), "bf16").classes) == ["table"]


def in_timm(name):
    """The name that a ResNet's weight has in timm."""
    name = name.replace("embedder.embedder.convolution", "conv1")
    name = name.replace("embedder.embedder.normalization", "bn1")
    name = name.replace("shortcut.convolution", "downsample.0")
    name = name.replace("shortcut.normalization", "downsample.1")
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda at: f"layer{int(at[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.convolution", lambda at: f"conv{int(at[1]) + 1}", name)
    return re.sub(r"layer\.(\d)\.normalization", lambda at: f"bn{int(at[1]) + 1}", name)


def test_a_timm_resnet_is_loaded_without_timm(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("halfproof.hub.backbones.find_spec", lambda name: None)
    resnet18 = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    saved = save_detr(tmp_path, resnet18)
    weights = load_file(tmp_path / "model.safetensors")
    renamed = {in_timm(name): weight.clone() for name, weight in weights.items()}
    assert any(name.endswith("model.layer4.1.bn2.bias") for name in renamed)
    (tmp_path / "model.safetensors").unlink()
    save_file(renamed, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["backbone_config"]

    (tmp_path / "config.json").write_text(json.dumps(config | {"backbone": "resnet18"}))
    case = hp.hub_case(tmp_path, photos)
    torch.testing.assert_close(case.model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert "timm is not installed" in case.notes[-1]

    for other in {"backbone": "resnet18", "dilation": True}, {"backbone": "convnext_tiny"}:
        (tmp_path / "config.json").write_text(json.dumps(config | other))
        with pytest.raises(hp.UsageError, match="needs timm for its backbone"):
            hp.hub_case(tmp_path, photos)

"""Cases from tiny image and speech models that are built here."""

import json
import weakref

import numpy as np
import pytest
import torch
from printed_code import assert_pretrained_code_gives_the_judged_outputs

import halfproof as hp
from halfproof.cli import main
from halfproof.data.to_label import write_to_label
from halfproof.hub.speech import normalize_transcript
from halfproof.hub.synonyms import Synonyms

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")
ImageColor = pytest.importorskip("PIL.ImageColor")
soundfile = pytest.importorskip("soundfile")

RATE = 16_000
COLOURS = {"red, scarlet": "red", "green": "lime", "sky blue, azure": "blue"}
IMAGENET = ["tench, Tinca tinca", "crane", "crane", "maillot", "maillot, tank suit", "cardigan"]
IMAGENET += ["Cardigan, Cardigan Welsh corgi", "tabby, tabby cat", "crayfish", "lobster, crawfish"]
IMAGENET += ["crawdad, crawfish"]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """It names an image's colour."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(COLOURS))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    folder = tmp_path_factory.mktemp("resnet")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    swatches = [Image.new("RGB", (9, 9), colour) for colour in COLOURS.values()]
    model.config.save_pretrained(folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(swatches, return_tensors="pt")
    with torch.no_grad():
        features = model.resnet(**pixels).pooler_output.flatten(1)
        model.classifier[1].weight.copy_(features.pinverse().T)
        model.classifier[1].bias.zero_()
    model.save_pretrained(folder)
    return folder


def paint(folder, colour, count):
    folder.mkdir(exist_ok=True)
    for at in range(count):
        shade = tuple(max(value - at, 0) for value in ImageColor.getrgb(colour))  # no two are alike
        Image.new("RGB", (5 + at, 20), shade).save(folder / f"{colour}{at}.PNG")


def test_images_are_judged_by_their_subfolders(resnet, tmp_path, capsys):
    for name, colour, count in ("Scarlet", "red", 9), ("sky_blue", "blue", 8), ("leaf", "lime", 2):
        paint(tmp_path / name, colour, count)
    paint(tmp_path / "leaf", "red", 1)
    with pytest.raises(hp.UsageError, match=r"(?s)Only the data has 'leaf'.*leaf=\?"):
        hp.hub_case(resnet, tmp_path)
    assert hp.hub_case(resnet, tmp_path, no_labels=True).data[0][1] is None
    options = ["--label-map", "leaf=green", "--only", "accuracy", "--max-drop", "0.2", "--json"]
    assert main(["check", f"hf:{resnet}", "--data", str(tmp_path), *options]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (row["examples"], row["mode"]) == (20, "pretrained")
    assert row["metrics"]["accuracy"]["fp32"] == 0.95


def test_a_flat_folder_is_judged_against_fp32_and_changed_files_are_named(resnet, tmp_path):
    for colour in COLOURS.values():
        paint(tmp_path, colour, 7)
    case = hp.hub_case(resnet, tmp_path)
    assert hp.check_accuracy(case, "bf16", mode="pretrained", max_drop=0.2).verdict == "pass"

    def blind_to_red(model):
        model.classifier[1].bias.data[0] = -9
        return model.bfloat16()

    result = hp.check_accuracy(case, hp.Candidate("blind", "bf16", blind_to_red))
    assert (result.verdict, result.changed) == ("fail", 7)
    assert result.metrics["agreement"].value == pytest.approx(2 / 3)
    assert result.changed_examples[0].text.endswith("red0.PNG")


def test_images_need_labels_only_where_their_answers_differ(resnet, tmp_path):
    photos = tmp_path / "photos"
    for colour in COLOURS.values():
        paint(photos, colour, 7)
    rows = ["photos/lime0.PNG,green,day", "photos/blue0.PNG,azure,night", "photos/blue1.PNG,,day"]
    known = tmp_path / "known.csv"
    known.write_text("\n".join(["file_name,label,light", *rows]))

    def blind_to_red(model):
        model.classifier[1].bias.data[0] = -9
        return model.bfloat16()

    blind = hp.Candidate("blind", "bf16", blind_to_red)
    case = hp.hub_case(resnet, [photos, known], slice_column="light")
    assert (case.slices[:3], case.slices[7], case.notes) == (["night", "day", ""], "day", [])
    result = hp.check_accuracy(case, blind)
    assert (result.examples, result.to_label) == (21, tuple(range(14, 21)))

    labels = tmp_path / "labels.csv"
    write_to_label(labels, map(case.example_row, result.to_label), None)
    labels.write_bytes(labels.read_bytes().replace(b".PNG,", b".PNG,Scarlet"))
    (photos / "red0.PNG").rename(photos / "a.PNG")
    result = hp.check_accuracy(hp.hub_case(resnet, [photos, known, labels]), blind)
    assert (result.cause, result.to_label) == ("accuracy", ())
    assert result.metrics["accuracy"].drop == pytest.approx(1 / 3)
    with pytest.raises(hp.UsageError, match="holds only the examples to label"):
        hp.hub_case(resnet, labels)


def test_a_bad_image_is_named_before_the_weights_are_loaded(resnet, tmp_path, monkeypatch):
    paint(tmp_path, "red", 3)
    (tmp_path / "zz.jpg").touch()
    monkeypatch.setattr(transformers.AutoModelForImageClassification, "from_pretrained", None)
    with pytest.raises(hp.UsageError, match=r"Cannot read .*zz\.jpg"):
        hp.hub_case(resnet, tmp_path)


def test_no_decoded_batch_is_kept(resnet, tmp_path):
    paint(tmp_path, "red", 5)
    data = hp.hub_case(resnet, tmp_path, batch_size=2).data
    seen = [weakref.ref(inputs["pixel_values"]) for inputs, _ in data]
    assert [batch() for batch in seen] == [None] * 3


@pytest.mark.parametrize(
    ("folder", "renames", "classes"),
    [
        ("Tabby_Cat", {}, [7]),
        ("tench, Tinca tinca", {}, [0]),
        ("crane", {}, [1, 2]),
        ("maillot", {}, [3]),
        ("tank-suit", {}, [4]),
        ("cardigan", {}, [5]),
        ("Cardigan", {}, [6]),
        ("7", {}, [7]),
        ("n02123045", {"n02123045": "tabby cat"}, [7]),
        ("crawfish", {"crawfish": "crawdad"}, [10]),
        ("seafood", {"Tinca tinca": "seafood", "lobster": "seafood"}, [0, 9]),
    ],
)
def test_a_class_answers_to_each_of_its_names(folder, renames, classes):
    labels = Synonyms(IMAGENET).match({folder: "here"}, renames)
    gold = labels.names[labels.ids[folder]]
    assert [at for at, name in enumerate(labels.names) if name == gold] == classes


def test_a_name_of_two_classes_is_refused():
    with pytest.raises(hp.UsageError, match="could be the model's 'crawdad', 'lobster'"):
        Synonyms(IMAGENET).match({"crawfish": "here"}, {})


def test_wordnet_ids_are_read_only_when_all_are_there():
    synonyms = Synonyms(IMAGENET + [f"class {at}" for at in range(len(IMAGENET), 1000)])
    folders = {f"n{9000 - at:08}": "here" for at in range(1000)}
    assert synonyms.match(folders, {}).ids["n00009000"] == 999
    folders.popitem()
    with pytest.raises(hp.UsageError, match="labels and the data's differ"):
        synonyms.match(folders, {})


def ctc_model(folder, masked):
    torch.manual_seed(0)
    vocabulary = {piece: at for at, piece in enumerate(["<pad>", "|", *"ABCDEF", "<unk>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    config = transformers.Wav2Vec2Config(
        vocab_size=8,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8, 8],
        conv_kernel=[40, 10],
        conv_stride=[40, 10],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer" if masked else "group",
    )
    model = transformers.Wav2Vec2ForCTC(config)
    del model.wav2vec2.masked_spec_embed  # as in facebook/wav2vec2-base-960h
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def wav2vec(tmp_path_factory):
    return ctc_model(tmp_path_factory.mktemp("wav2vec"), masked=False)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its window is one second."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("whisper")
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    vocabulary = {piece: at for at, piece in enumerate([f"Ġ{c}" for c in "abcdef"] + marks)}
    transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=marks).save_pretrained(
        folder
    )
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    ids = {"pad_token_id": 6, "bos_token_id": 6, "eos_token_id": 6, "decoder_start_token_id": 7}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary) + 51,  # the timestamps
        num_mel_bins=8,
        d_model=16,
        max_source_positions=50,
        max_target_positions=12,
        init_std=0.5,
        begin_suppress_tokens=None,
        **ids,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids, max_length=8, no_timestamps_token_id=8, suppress_tokens=[6, 7, *range(10, 59)]
    )
    model.save_pretrained(folder)
    return folder


def record(folder, seconds):
    noise = np.random.default_rng(0)
    for at, length in enumerate(seconds):
        sound = noise.uniform(-0.1, 0.1 + 0.1 * at, int(length * RATE))
        soundfile.write(folder / f"{at}.wav", sound, RATE)
    return [soundfile.read(folder / f"{at}.wav", dtype="float32")[0] for at in range(len(seconds))]


def transcribe(folder, texts):
    rows = [f'{at}.wav,"{text}"' for at, text in enumerate(texts)]
    (folder / "metadata.csv").write_text("\n".join(["file_name,transcription", *rows]))


def piped(model, sounds, dtype=torch.float32, **options):
    """What transformers itself hears."""
    pipeline = transformers.pipeline("automatic-speech-recognition", str(model), dtype=dtype)
    return [pipeline(sound, **options)["text"] for sound in sounds]


@pytest.mark.parametrize(("masked", "batch_size"), [(False, None), (True, 3)])
def test_ctc_hears_each_clip_as_if_alone(tmp_path_factory, tmp_path, masked, batch_size):
    model = ctc_model(tmp_path_factory.mktemp("ctc"), masked)
    texts = piped(model, record(tmp_path, [1, 0.2, 0.5, 0.7]))
    transcribe(tmp_path, [text.capitalize().replace(" ", ", ") + "." for text in texts])
    result = hp.check_accuracy(hp.hub_case(model, tmp_path, batch_size=batch_size), "fp32")
    assert all(texts)
    assert (result.examples, result.metrics["wer"].fp32) == (4, 0)


def test_a_click_is_long_enough(wav2vec, tmp_path):
    record(tmp_path, [0.001, 0.5])
    assert hp.check_accuracy(hp.hub_case(wav2vec, tmp_path), "fp32").examples == 2


def test_whisper_hears_all_of_a_long_clip(whisper, tmp_path):
    *short, long = record(tmp_path, [0.3, 0.9, 3.5])
    texts = piped(whisper, short, num_beams=1, max_new_tokens=None, max_length=8)
    texts += piped(
        whisper, [long], num_beams=1, max_new_tokens=None, max_length=8, return_timestamps=True
    )
    assert len(texts[2].split()) > 8
    transcribe(tmp_path, [text.upper() + "!" for text in texts])
    result = hp.check_accuracy(hp.hub_case(whisper, tmp_path, batch_size=4), "fp32")
    assert (result.examples, result.metrics["wer"].fp32) == (3, 0)


@pytest.mark.parametrize(("model", "head"), [("wav2vec", "lm_head"), ("whisper", "proj_out")])
def test_nan_is_seen_through_decoding(request, tmp_path, model, head):
    def broken(model):
        spoil = lambda module, args, scores: scores.index_fill(-1, torch.tensor(0), torch.nan)  # noqa: E731
        model.get_submodule(head).register_forward_hook(spoil)
        return model.bfloat16()

    record(tmp_path, [0.3, 0.5])
    case = hp.hub_case(request.getfixturevalue(model), tmp_path)
    result = hp.check_accuracy(case, hp.Candidate("broken", "bf16", broken))
    assert (result.verdict, result.cause) == ("fail", "nonfinite")


def test_the_audit_and_the_timing_run_generate(whisper, tmp_path):
    def half_lowered(model):
        def count(module, args, output):
            steps.append(output.dtype)

        model.proj_out.register_forward_hook(count)
        return model.bfloat16()

    record(tmp_path, [0.3])
    steps, case = [], hp.hub_case(whisper, tmp_path)
    result = hp.check_speed(case, hp.Candidate("counted", "bf16", half_lowered), budget=0.01)
    assert result.low_precision_share > 0.99
    assert set(steps) == {torch.bfloat16}
    assert len(steps) >= 3 * 7  # the audit, a warm-up and a round, of several tokens each


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model", ["resnet", "wav2vec", "whisper"])
def test_pretrained_mode_is_from_pretrained(request, tmp_path, model, dtype):
    paint(tmp_path, "teal", 2) if model == "resnet" else record(tmp_path, [0.5])
    folder = request.getfixturevalue(model)
    case = hp.hub_case(folder, tmp_path)
    loaded = type(case.model).from_pretrained(folder, dtype=dtype)
    inputs = case.data[0][0]
    cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    lowered = hp.Plan({torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype], "pretrained")
    ours = lowered.apply(case.model)
    with torch.no_grad():
        if case.call:
            expected, found = case.call(loaded, **cast), case.call(ours, **inputs)
        else:
            expected, found = loaded(**cast), ours(**inputs)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["resnet", "wav2vec", "whisper"])
def test_the_printed_code_gives_the_judged_outputs(request, tmp_path, model):
    if model == "resnet":
        paint(tmp_path, "teal", 2)
    else:
        record(tmp_path, [0.5])
    case = hp.hub_case(request.getfixturevalue(model), tmp_path)
    assert_pretrained_code_gives_the_judged_outputs(case)


def test_case_and_punctuation_do_not_count():
    assert (
        normalize_transcript("Don\u2019t re-dial, “Straße”!").split()
        == normalize_transcript("DON'T RE DIAL STRASSE").split()
    )
    assert normalize_transcript("हिन्दी।") == "हिन्दी "

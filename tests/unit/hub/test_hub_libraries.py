"""What transformers, sentence-transformers and peft load is judged, and as they serve it."""

import json
import shlex
import shutil
from functools import partial

import pytest
import torch
from printed_code import assert_pretrained_code_gives_the_judged_outputs
from tiny_checkpoints import SIZES, VOCABULARY, bert, outputs_of, save, texts, write

import halfproof as hp
from halfproof.casting.loader import loader_of
from halfproof.cli import main
from halfproof.hub import adapter
from halfproof.hub.case import hub_jobs
from halfproof.hub.tokenizing import WindowEncoder

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
library = pytest.importorskip("sentence_transformers")
modules = library.sentence_transformer.modules

TEXTS = texts(6)
PAIRS = [(query, document) for query in texts(2, 1) for document in TEXTS]


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "texts.txt", TEXTS)


@pytest.fixture
def pairs(tmp_path):
    return write(tmp_path / "pairs.csv", ["query,document", *map(",".join, PAIRS)])


def in_file_order(case, model):
    """The outputs for each example, which batches hold by length."""
    rows = [row for batch in case.batches() for row in outputs_of(case, model, batch)]
    return torch.stack(rows)[torch.tensor(case.order).argsort()]


def llama(folder):
    return save(folder, "LlamaForCausalLM", transformers.LlamaConfig(**SIZES))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def export(folder, head, names):
    """As optimum does: the transformers model alone, with named inputs."""
    pytest.importorskip("onnxruntime")
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)

    class Named(torch.nn.Module):
        def forward(self, *tensors):
            return self.model(**dict(zip(names, tensors, strict=True))).logits

    named = Named().eval()
    named.model = model
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    torch.onnx.export(
        named,
        tuple(batch[name] for name in names),
        folder / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "time"} for name in names},
        dynamo=False,
    )
    return folder / "model.onnx"


def agreement_of_export(case, file):
    result = hp.check_accuracy(case, hp.onnx_candidate(file))
    assert result.cause in (None, "too-few-examples", "at-chance"), str(result)
    (metric,) = result.metrics.values()
    return metric.value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "head", "names"),
    [
        ("Bert", "ForSequenceClassification", ["input_ids", "attention_mask", "token_type_ids"]),
        ("Bert", "ForTokenClassification", ["input_ids", "attention_mask", "token_type_ids"]),
        ("DistilBert", "ForSequenceClassification", ["input_ids", "attention_mask"]),
    ],
)
def test_an_export_may_take_any_of_the_tokenizers_inputs(tmp_path, data, family, head, names):
    folder = bert(tmp_path / "model", head)  # whose tokenizer makes token types
    labels = dict(enumerate(["O", "B-PER", "I-PER"]))
    config = getattr(transformers, f"{family}Config")(**SIZES, id2label=labels)
    getattr(transformers, family + head)(config).save_pretrained(folder)
    assert agreement_of_export(hp.hub_case(folder, data), export(folder, head, names)) == 1


def test_token_types_are_the_tokenizers_own(tmp_path, data):
    """Funnel's and XLNet's tokenizers give the class mark a type of its own."""
    folder = bert(tmp_path / "model", "ForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = pytest.importorskip("tokenizers").processors.TemplateProcessing(
        single="[CLS]:1 $A:0 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(folder)
    ((inputs, _),) = hp.hub_case(folder, data).data
    rows = tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
    rows = [row.removeprefix("[CLS] ").removesuffix(" [SEP]") for row in rows]
    expected = tokenizer(rows, padding=True, return_tensors="pt")
    assert expected["token_type_ids"].sum() == 2 * len(TEXTS)
    torch.testing.assert_close(inputs, dict(expected))


def test_an_input_that_differs_by_token_is_not_left_out():
    """As RoCBert's tokenizer gives each character's shape."""

    class Tokenizer:
        unk_token_id = pad_token_id = eos_token_id = 0
        model_max_length = 8

        def __call__(self, text, **options):
            return {"input_ids": [1], "input_shape_ids": [7], "special_tokens_mask": [0]}

    encoder = WindowEncoder(Tokenizer(), transformers.BertConfig(), None, causal=False)
    with pytest.raises(hp.UsageError, match="also makes 'input_shape_ids'"):
        encoder.inputs([[1, 2]], "right")


@pytest.mark.filterwarnings("ignore")
def test_an_export_in_the_hubs_cache_is_judged_with_its_external_data(tmp_path, data):
    onnx = pytest.importorskip("onnx")
    folder = bert(tmp_path / "model", "ForSequenceClassification")
    exported = export(folder, "ForSequenceClassification", ["input_ids", "attention_mask"])
    snapshot, blobs = tmp_path / "snapshots/commit/onnx", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    onnx.save(onnx.load(exported), snapshot / "model.onnx", save_as_external_data=True)
    for at, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(at))
        file.symlink_to(f"../../../blobs/{at}")
    assert len(list(blobs.iterdir())) == 2
    assert agreement_of_export(hp.hub_case(folder, data), snapshot / "model.onnx") == 1


def cross_encoder(folder, labels):
    bare = bert(folder / "bare", "ForSequenceClassification", labels)
    library.CrossEncoder(
        str(bare),
        prompts={"question": "ask "},
        default_prompt_name="question",
        activation_fn=torch.nn.Tanh(),
        keep_in_fp32_modules=["0.model.classifier"],
    ).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("labels", [["score"], ["yes", "no", "maybe"]])
def test_a_cross_encoder_scores_as_its_predict_does(tmp_path, pairs, labels, dtype):
    folder = cross_encoder(tmp_path, labels)
    served = library.CrossEncoder(str(folder), model_kwargs={"dtype": dtype}, max_length=14)
    expected = served.predict(PAIRS, batch_size=1, convert_to_tensor=True)
    case = hp.hub_case(folder, pairs, batch_size=1, max_length=14)
    found = in_file_order(case, loader_of(case.model).load(dtype))
    torch.testing.assert_close(found.flatten(), expected.flatten(), rtol=0, atol=0)
    assert "pairs are cut to 14 tokens" in case.notes[-1]


@pytest.mark.filterwarnings("ignore")
def test_an_older_cross_encoder_and_its_export_are_judged(tmp_path, pairs):
    folder = bert(tmp_path / "model", "ForSequenceClassification", ["score"])
    edit_config(folder, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    case = hp.hub_case(folder, pairs)
    assert isinstance(case.model, library.CrossEncoder)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert agreement_of_export(case, export(folder, "ForSequenceClassification", names)) == 1


def test_a_classifier_that_was_tuned_from_a_cross_encoder_is_not_one(tmp_path, data):
    folder = bert(tmp_path / "model", "ForSequenceClassification")
    edit_config(folder, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert isinstance(hp.hub_case(folder, data).model, transformers.PreTrainedModel)


def test_a_language_model_that_was_saved_as_a_cross_encoder_ranks(tmp_path, pairs):
    parts = [
        modules.Transformer(str(llama(tmp_path / "llama")), transformer_task="text-generation"),
        library.cross_encoder.modules.LogitScore(true_token_id=8, false_token_id=9),
    ]
    served = library.CrossEncoder(modules=parts)
    served.save(str(tmp_path / "model"), create_model_card=False)
    case = hp.hub_case(tmp_path / "model", pairs, batch_size=1)
    expected = served.predict(PAIRS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(in_file_order(case, case.model).flatten(), expected)


def static_embedding(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return modules.StaticEmbedding(tokenizer, embedding_weights=torch.randn(len(VOCABULARY), 16))


def test_each_route_of_an_embedder_is_judged(tmp_path, data):
    base = bert(tmp_path / "base", "Model")
    router = modules.Router.for_query_document(
        [static_embedding(base)], [modules.Transformer(str(base)), modules.Pooling(16)]
    )
    served = library.SentenceTransformer(modules=[router])
    served.save(str(tmp_path / "model"), create_model_card=False)
    case = hp.hub_case(tmp_path / "model", data)
    expected = served.encode_query(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(in_file_order(case, case.model), expected)

    def broken(route):
        def build(model):
            next(model[0].sub_modules[route].parameters()).data.fill_(torch.nan)
            return model

        return hp.Candidate(route, "fp32", build)

    for route in "query", "document":
        assert hp.check_accuracy(case, broken(route)).cause == "nonfinite"


def test_a_static_embedder_is_loaded_in_each_dtype_whatever_it_was_saved_in(tmp_path, data):
    served = library.SentenceTransformer(modules=[static_embedding(bert(tmp_path, "Model"))])
    served.half().save(str(tmp_path / "model"), create_model_card=False)
    case = hp.hub_case(tmp_path / "model", data)
    expected = served.float().encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(in_file_order(case, case.model), expected)
    assert loader_of(case.model).load(torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(hp.UsageError, match="has no window"):
        hp.hub_case(tmp_path / "model", data, max_length=8)


def gemma3():
    text = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)


def modernbert_decoder():
    marks = {f"{mark}_token_id": 0 for mark in ("pad", "bos", "eos", "cls", "sep")}
    return transformers.ModernBertDecoderConfig(**SIZES, **marks)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Gemma3ForConditionalGeneration", gemma3),
        ("ModernBertDecoderForCausalLM", modernbert_decoder),
    ],
)
def test_what_the_causal_auto_class_loads_is_a_language_model(tmp_path, data, kind, config):
    folder = save(tmp_path / "model", kind, config())
    cases = [build() for _, build in hub_jobs(folder, data, max_new_tokens=2)]
    results = [hp.check_accuracy(case, "fp32") for case in cases]
    assert isinstance(cases[0].task, hp.LanguageModel)
    assert isinstance(cases[1].task, hp.Generation)
    assert "fail" not in [result.verdict for result in results]
    with pytest.raises(hp.UsageError, match="from 2 to 24"):
        hp.hub_case(folder, data, max_length=25)


def test_a_model_of_no_stated_architecture_needs_a_task_only_if_its_type_has_several(
    tmp_path, data
):
    folder = edit_config(bert(tmp_path / "bert", "ForSequenceClassification"), architectures=None)
    with pytest.raises(
        hp.UsageError, match=r"Give --task: tagging, classification, question-answering\.$"
    ):
        hp.hub_case(folder, data)
    assert hp.hub_case(folder, data, task="classification").name == str(folder)

    transformers.ResNetConfig().save_pretrained(tmp_path / "resnet")
    for task in None, "classification":
        ((kind, _),) = hub_jobs(tmp_path / "resnet", data, task=task)
        assert kind.models == "image classifiers"
    transformers.BartConfig().save_pretrained(tmp_path / "bart")
    ((kind, _),) = hub_jobs(tmp_path / "bart", data, task="generation")
    assert kind.models == "encoder-decoders"


def test_a_decoder_that_classifies_is_told_its_padding_by_its_loader(tmp_path, data):
    config = transformers.LlamaConfig(**SIZES)
    case = hp.hub_case(save(tmp_path / "model", "LlamaForSequenceClassification", config), data)
    (batch,) = case.batches()
    again = loader_of(case.model).load(torch.float32)
    rows = zip(batch.inputs["input_ids"], batch.inputs["attention_mask"], strict=True)
    alone = torch.cat([again(ids[mask == 1][None]).logits for ids, mask in rows])
    torch.testing.assert_close(outputs_of(case, again, batch).logits, alone)


def lora(folder, base, head, task_type, **settings):
    """Saves an adapter with no tokenizer or configuration, and returns the model that it makes."""
    peft = pytest.importorskip("peft")
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(base, **settings)
    config = peft.LoraConfig(task_type=task_type, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "head", "task_type", "settings"),
    [
        ("LlamaForCausalLM", "CausalLM", "CAUSAL_LM", {}),
        ("LlamaForCausalLM", "CausalLM", None, {}),
        ("BertForPreTraining", "SequenceClassification", "SEQ_CLS", {"num_labels": 3}),
    ],
)
def test_an_adapter_is_judged_on_its_base(tmp_path, data, kind, head, task_type, settings):
    config = getattr(transformers, kind).config_class(**SIZES)
    base = save(tmp_path / "base", kind, config)
    trained = lora(tmp_path / "adapter", base, head, task_type, **settings)
    case = hp.hub_case(tmp_path / "adapter", data)
    batch = next(case.batches())
    expected = outputs_of(case, trained, batch).logits
    torch.testing.assert_close(outputs_of(case, case.model, batch).logits, expected)
    result = hp.check_accuracy(case, "fp16", mode="pretrained")
    assert result.cause in (None, "too-few-examples")


def test_an_embedder_is_judged_with_its_adapter(tmp_path, data):
    peft = pytest.importorskip("peft")
    served = library.SentenceTransformer(str(bert(tmp_path / "base", "Model")))
    served.add_adapter(peft.LoraConfig(init_lora_weights=False))
    served.save(str(tmp_path / "model"), create_model_card=False)
    case = hp.hub_case(tmp_path / "model", data)
    expected = served.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(in_file_order(case, case.model), expected)


def test_an_adapter_that_cannot_be_loaded_whole_is_refused(tmp_path, data, monkeypatch):
    base = bert(tmp_path / "base", "ForMaskedLM")  # which has no pooler
    lora(tmp_path / "adapter", base, "SequenceClassification", "SEQ_CLS")
    with pytest.raises(hp.UsageError, match=r"no weights for 'bert\.pooler"):
        hp.hub_case(tmp_path / "adapter", data)
    shutil.rmtree(base)
    with pytest.raises(hp.UsageError, match="adapter whose base is missing"):
        hp.hub_case(tmp_path / "adapter", data)
    monkeypatch.setattr(adapter, "find_spec", lambda name: None)
    with pytest.raises(hp.UsageError, match="pip install peft"):
        hp.hub_case(tmp_path / "adapter", data)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder in an offline hub's cache as a branch of a model, and returns its commit."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    commits = iter(digit * 40 for digit in "123456789")

    def add(folder, name, branch):
        model, commit = tmp_path / "cache" / f"models--team--{name}", next(commits)
        shutil.copytree(folder, model / "snapshots" / commit)
        (model / "refs").mkdir(exist_ok=True)
        (model / "refs" / branch).write_text(commit)
        return commit

    return add


def test_a_revision_is_loaded_printed_and_reproduced(tmp_path, data, publish, capsys):
    publish(bert(tmp_path / "new", "ForTokenClassification"), "model", "main")
    commit = publish(bert(tmp_path / "old", "ForSequenceClassification"), "model", "v1")

    def row_of(words):
        main([*words, "--json"])
        return json.loads(capsys.readouterr().out)["results"][0]

    options = ["--data", str(data), "--revision", "v1", "--only", "accuracy"]
    row = row_of(["check", "hf:team/model", *options])
    assert "--revision v1" in row["reproduce"]
    assert (
        f'ForSequenceClassification.from_pretrained("team/model", revision="{commit}"'
        in row["code"]
    )
    assert row_of(shlex.split(row["reproduce"])[1:])["code"] == row["code"]
    with pytest.raises(hp.UsageError, match="Cannot load team/model at v2"):
        hp.hub_case("team/model", data, revision="v2")
    with pytest.raises(hp.UsageError, match="is a folder"):
        hp.hub_case(tmp_path / "old", data, revision="v1")


@pytest.mark.filterwarnings("ignore:.*team/base")
def test_an_adapters_revision_is_not_its_bases(tmp_path, data, publish):
    publish(llama(tmp_path / "base"), "base", "main")
    trained = {}
    for branch in "main", "v1":
        trained[branch] = lora(tmp_path / branch, "team/base", "CausalLM", "CAUSAL_LM")
        publish(tmp_path / branch, "adapter", branch)
    case = hp.hub_case("team/adapter", data, revision="v1")
    batch = next(case.batches())
    expected = outputs_of(case, trained["v1"], batch).logits
    torch.testing.assert_close(outputs_of(case, case.model, batch).logits, expected)


def test_a_folder_is_found_again_from_anywhere_whatever_its_name(tmp_path, data, monkeypatch):
    name = 'it\'s a "model" {0}'
    bert(tmp_path / name, "ForSequenceClassification")
    monkeypatch.chdir(tmp_path)
    case = hp.hub_case(name, data)
    monkeypatch.chdir(tmp_path.parent)
    again = loader_of(case.model).load(torch.float32)
    torch.testing.assert_close(again.state_dict(), case.model.state_dict())


def saved_embedder(folder, parts):
    model = library.SentenceTransformer(modules=parts(bert(folder / "base", "Model")))
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def tower(base):
    return [modules.Transformer(str(base)), modules.Pooling(16), modules.Dense(16, 8)]


def routes(base):
    return [modules.Router.for_query_document(tower(base), tower(base))]


def llama_adapter(folder):
    lora(folder / "adapter", llama(folder / "base"), "CausalLM", "CAUSAL_LM")
    return folder / "adapter"


def t5(folder):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(VOCABULARY), decoder_start_token_id=0, **sizes)
    return save(folder, "T5ForConditionalGeneration", config)


CLASSIFIER = "ForSequenceClassification"
GENERATING = {"task": "generation", "max_new_tokens": 3}
# What saves each kind, the fixture with its examples, and its options. test_hub_media has the rest.
TEXT_KINDS = {
    "tagger": (partial(bert, head="ForTokenClassification", labels=["O", "B-PER"]), "data", {}),
    "classifier": (partial(bert, head=CLASSIFIER), "data", {}),
    "pair classifier": (partial(bert, head=CLASSIFIER), "pairs", {}),
    "reranker": (partial(bert, head=CLASSIFIER, labels=["score"]), "pairs", {}),
    "cross-encoder": (partial(cross_encoder, labels=["score"]), "pairs", {}),
    "cross-encoder of classes": (partial(cross_encoder, labels=["yes", "no"]), "pairs", {}),
    "embedder": (partial(saved_embedder, parts=tower), "data", {"max_length": 8}),
    "encoder with no pooler": (partial(bert, head="ForMaskedLM"), "data", {"task": "retrieval"}),
    "router": (partial(saved_embedder, parts=routes), "pairs", {}),
    "static": (partial(saved_embedder, parts=lambda base: [static_embedding(base)]), "data", {}),
    "perplexity": (llama, "data", {}),
    "generation": (llama, "data", GENERATING),
    "adapter": (llama_adapter, "data", {}),
    "encoder-decoder": (t5, "data", GENERATING),
}


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_the_printed_code_gives_the_judged_outputs(request, tmp_path, kind):
    saved, examples, options = TEXT_KINDS[kind]
    case = hp.hub_case(saved(tmp_path / "saved"), request.getfixturevalue(examples), **options)
    assert_pretrained_code_gives_the_judged_outputs(case)

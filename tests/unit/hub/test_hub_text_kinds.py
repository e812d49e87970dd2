"""Embedders, rerankers and generating models, each tiny and built here."""

import json
import random
import re
import shlex

import pytest
import torch
from tiny_checkpoints import (
    SIZES,
    TEMPLATE,
    VOCABULARY,
    WORDS,
    bert,
    ids_of,
    outputs_of,
    save,
    texts,
    write,
)

import halfproof as hp
from halfproof.cli import main
from halfproof.tasks.base import IGNORED, UNLABELLED

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")


def rounded(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((3 * weight).round() / 3)
    return model.half()


HARMED = hp.Candidate("rounded", "fp16", rounded)


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        main([*shlex.split(line.removeprefix("halfproof ")), "--json"])
        return json.loads(capsys.readouterr().out)["results"]

    return run


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, library):
    """It has all that a re-implementation would miss, and pools without its prompts."""
    modules = library.sentence_transformer.modules
    folder = tmp_path_factory.mktemp("embedder")
    parts = [
        modules.Transformer(str(bert(folder / "base", "Model")), max_seq_length=12),
        modules.Pooling(16, "max", include_prompt=False),
        modules.Dense(16, 8),
    ]
    prompts = {"query": "ask ", "document": "see see "}
    model = library.SentenceTransformer(modules=parts, prompts=prompts, similarity_fn_name="dot")
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.mark.parametrize("similarity", ["dot", "euclidean"])
def test_an_embedder_searches_as_its_library_does(embedder, library, tmp_path, similarity):
    own = library.SentenceTransformer(str(embedder), similarity_fn_name=similarity)
    own.save(str(tmp_path / "model"), create_model_card=False)
    queries, documents = texts(30), [*texts(29, 1), "w1 " * 20]
    best = own.similarity(own.encode_query(queries), own.encode_document(documents)).argmax(1)
    rows = [
        {"query": query, "document": documents[at], "label": 1}
        for query, at in zip(queries, best, strict=True)
    ]
    data, corpus = write(tmp_path / "qrels.jsonl", rows), write(tmp_path / "corpus.txt", documents)
    result = hp.check_accuracy(hp.hub_case(tmp_path / "model", data, documents=corpus), "fp32")
    assert (result.metrics["ndcg"].fp32, result.examples) == (1, 30)
    assert "1 of 30 documents are cut to 12 tokens" in result.warnings[0]
    assert "corpus.txt, line 30" in result.warnings[0]


def test_an_embedders_texts_search_the_others(embedder, tmp_path):
    case = hp.hub_case(embedder, write(tmp_path / "a.txt", texts(100) * 2), batch_size=50)
    assert case.notes == ["100 of 200 texts repeat others, and count once."]
    assert [at for _, targets in case.data for at in targets["exclude"]] == list(range(100))
    assert hp.check_accuracy(case, "fp16", mode="pretrained", max_drop=0.1)
    harmed = hp.check_accuracy(case, HARMED, max_drop=0.1)
    assert (harmed.cause, list(harmed.metrics)) == ("accuracy", ["overlap"])


def test_an_embedder_in_pretrained_mode_is_what_its_library_loads(embedder, library, tmp_path):
    case = hp.hub_case(embedder, write(tmp_path / "a.txt", texts(9)))
    shipped = library.SentenceTransformer(str(embedder), model_kwargs={"dtype": torch.bfloat16})
    lowered, batch = hp.Plan("bf16", "pretrained").apply(case.model), next(case.batches())
    expected = outputs_of(case, shipped.eval(), batch)
    torch.testing.assert_close(outputs_of(case, lowered, batch), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return bert(tmp_path_factory.mktemp("reranker"), "ForSequenceClassification", ["score"])


def test_a_reranker_ranks_each_querys_documents_as_a_cross_encoder_does(
    reranker, library, tmp_path
):
    own, rows = library.CrossEncoder(str(reranker)), []
    for at, query in enumerate(texts(12)):
        documents = [*texts(2 + at, at), "w2 " * 30]
        best = own.rank(query, documents)[0]["corpus_id"]
        rows += [f"{query},{each},{int(i == best)}" for i, each in enumerate(documents)]
    random.Random(0).shuffle(rows)
    data = write(tmp_path / "a.csv", ["query,document,label", *rows, "w1,w2,1"])
    result = hp.check_accuracy(hp.hub_case(reranker, data, batch_size=4), "fp32")
    assert (result.metrics["ndcg"].fp32, result.examples) == (1, 13)
    assert "1 of 13 queries have only one document" in result.warnings[0]
    assert "12 of 103 pairs are cut to 24 tokens" in result.warnings[1]
    harmed = hp.check_accuracy(hp.hub_case(reranker, data, no_labels=True), HARMED)
    assert (harmed.cause, list(harmed.metrics)) == ("accuracy", ["overlap"])
    worst = harmed.changed_examples[0]
    line = int(re.search(r"document a\.csv:(\d+) was", worst.change)[1])
    assert worst.text.endswith(rows[line - 2].split(",")[0])


def test_a_query_of_pairs_is_in_one_slice(reranker, embedder, tmp_path):
    rows = ["query,document,lang", "w1,w2,en", "w4,w2,fr", "w1,w3,en", "w4,w3,fr"]
    for model in (reranker, embedder):
        case = hp.hub_case(model, write(tmp_path / "a.csv", rows), slice_column="lang")
        assert case.slices == ["en", "fr"]
    with pytest.raises(hp.UsageError, match=r"line 6: .* slice 'fr', but in 'en' at .*line 2"):
        hp.hub_case(embedder, write(tmp_path / "a.csv", [*rows, "w1,w5,fr"]), slice_column="lang")


def test_a_pair_is_classified_as_one_input(tmp_path):
    folder = bert(tmp_path / "nli", "ForSequenceClassification", ["entailment", "neutral"])
    pairs = texts(40), texts(40, 1)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*pairs, padding=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    labels = model(**inputs.convert_to_tensors("pt")).logits.argmax(1).tolist()
    rows = [
        f"{second},{first},{label}" for first, second, label in zip(*pairs, labels, strict=True)
    ]
    case = hp.hub_case(folder, write(tmp_path / "a.csv", ["hypothesis,premise,label", *rows]))
    assert len(set(labels)) == 2
    assert hp.check_accuracy(case, "fp32").metrics["accuracy"].fp32 == 1
    partly = write(tmp_path / "c.csv", ["hypothesis,premise,label", "w1,w2,", *rows])
    targets = torch.cat([batch.targets for batch in hp.hub_case(folder, partly).batches()])
    assert targets.tolist().count(UNLABELLED) == 1
    with pytest.raises(hp.UsageError, match="one text a row"):
        hp.hub_case(folder, write(tmp_path / "b.csv", ["text,label", "w1,0", "w2,1"]))


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_texts_with_no_labels_are_judged_by_agreement(tmp_path, head):
    folder = bert(tmp_path / "model", head, ["O", "B-PER", "I-PER"])
    data = write(tmp_path / "a.txt", [*texts(99), " ".join(WORDS)])
    result = hp.check_accuracy(hp.hub_case(folder, data), HARMED)
    assert (result.cause, result.examples) == ("accuracy", 100)
    assert result.metrics["agreement"].fp32 == 1
    assert "no labels" in result.warnings[-1]
    labelled = write(tmp_path / "b.jsonl", [{"text": "w1", "tokens": ["w1"], "label": ["O"]}])
    if head == "ForTokenClassification":  # a classifier may mix the two
        with pytest.raises(hp.UsageError, match="--no-labels"):
            hp.hub_case(folder, [data, labelled])
    assert hp.check_accuracy(hp.hub_case(folder, labelled, no_labels=True), "fp32").examples == 1


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    config = transformers.LlamaConfig(**SIZES, eos_token_id=3, use_cache=False)
    return save(tmp_path_factory.mktemp("causal"), "LlamaForCausalLM", config, TEMPLATE)


def test_a_causal_model_has_two_rows_and_each_line_repeats_its_own(causal, tmp_path, check):
    data = write(tmp_path / "a.txt", texts(40))
    options = "--only accuracy --max-prompts 4 --max-new-tokens 4 --max-kl 0.1"
    rows = check(f"check hf:{causal} --data {data} {options}")
    assert [row["case"] for row in rows] == [str(causal), f"{causal}:generation"]
    assert (rows[1]["examples"], rows[1]["metrics"]["kl"]["limit"]) == (4, 0.1)
    assert any("4 of 13 prompts are used" in note for note in rows[1]["warnings"])
    for row in rows:
        (again,) = check(row["reproduce"])
        assert (again["case"], again["metrics"]) == (row["case"], row["metrics"])
    assert isinstance(hp.hub_case(causal, data).task, hp.LanguageModel)


def test_the_saved_plan_passes_both_jobs(causal, tmp_path, check):
    """An activation overflows FP16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(causal)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(1e5)
        model.model.layers[0].mlp.down_proj.weight.div_(1e5)
    model.save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(causal).save_pretrained(tmp_path / "model")
    line = f"check hf:model --data {write(tmp_path / 'a.txt', texts(20))} --precision fp16"
    line += " --only accuracy --max-new-tokens 2"
    first, confirmed, second = check(f"{line} --diagnose --save-plan plan.json")
    assert (first["cause"], second["case"]) == ("nonfinite", "model:generation")
    assert confirmed["plan"] == second["plan"] == hp.Plan.load("plan.json").to_dict()
    assert "fail" not in (confirmed["verdict"], second["verdict"])


def test_a_chat_goes_through_the_template(causal, tmp_path):
    def chat(question):
        turns = {"user": question, "assistant": "w9"}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    data = write(tmp_path / "a.jsonl", [chat("w1"), chat("w2 w3"), chat("w4 " * 20)])
    case = hp.hub_case(causal, data, task="generation")
    (inputs, _), (too_long, _) = case.data
    assert len(too_long["input_ids"]) == 1
    prompts = ["[PAD] see see user w1 assistant", "see see user w2 w3 assistant"]
    assert inputs["input_ids"].tolist() == list(map(ids_of, prompts))
    assert inputs["use_cache"]
    assert "1 of 3 prompts leave no room" in case.notes[0]

    scored = torch.cat([targets[:, 1:].flatten() for _, targets in hp.hub_case(causal, data).data])
    scored = scored[scored != IGNORED].tolist()
    assert [scored.count(*ids_of(word)) for word in ("user", "w4", "w9")] == [1, 20, 3]


def test_an_encoder_decoder_generates_from_each_text(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(VOCABULARY), decoder_start_token_id=0, **sizes)
    folder = save(tmp_path / "t5", "T5ForConditionalGeneration", config)
    data = write(tmp_path / "a.txt", [*texts(23), "w1 " * 11])
    case = hp.hub_case(folder, data, max_length=10, max_new_tokens=4, batch_size=24)
    assert case.name == str(folder)
    assert "1 of 24 prompts are cut to 10 tokens" in case.notes[0]

    def loaded(_):
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float16)

    ours = hp.check_accuracy(case, "fp16", mode="pretrained")
    assert (ours.verdict, ours.examples) == ("pass", 24)
    assert ours.metrics == hp.check_accuracy(case, hp.Candidate("own", "fp16", loaded)).metrics


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ("Model", {}, "is a BertModel.*\n.*give --task"),
        ("ForMultipleChoice", {}, "is a BertForMultipleChoice"),
        ("ForMaskedLM", {"task": "perplexity"}, "not a causal language model"),
        ("ForSequenceClassification", {"task": "ranking"}, "does not give one score"),
        ("ForSequenceClassification", {"task": "chat"}, "task .*chat"),
        ("ForSequenceClassification", {"max_kl": 0.1}, "--max-kl does not apply"),
        ("Model", {"task": "classification"}, "no weights for 'classifier"),
    ],
)
def test_no_job_is_guessed_or_forced(tmp_path, head, options, message):
    with pytest.raises(hp.UsageError, match=message):
        hp.hub_case(bert(tmp_path / "model", head), write(tmp_path / "a.txt", texts(3)), **options)


def test_a_bare_encoder_is_an_embedder_on_request(tmp_path, library):
    data = write(tmp_path / "a.txt", texts(3))
    case = hp.hub_case(bert(tmp_path / "model", "Model"), data, task="retrieval")
    assert "names no pooling" in case.notes[0]


@pytest.mark.parametrize(("kind", "size"), [("Llama", 8), ("Rwkv", 1)])
def test_a_model_that_ignores_the_mask_is_not_padded(tmp_path, kind, size):
    sizes = SIZES | {"num_hidden_layers": 2}
    folder = save(tmp_path, f"{kind}ForCausalLM", getattr(transformers, f"{kind}Config")(**sizes))
    data = write(tmp_path / "texts.jsonl", [{"text": text} for text in texts(16)])
    case = hp.hub_case(folder, data, task="generation", max_new_tokens=3)
    assert max(batch.size for batch in case.batches()) == size
    assert hp.check_accuracy(case, "fp32").metrics["kl"].value < 1e-6

"""A tiny embedder on a benchmark in BEIR's layout."""

import json
import math
import random
import re
import shlex

import pytest
import torch
from tiny_checkpoints import bert, texts, write

import halfproof as hp
from halfproof.cli import main

pytestmark = pytest.mark.slow

library = pytest.importorskip("sentence_transformers")

QUERIES = {f"{at:03}": text for at, text in enumerate(texts(30))}
TITLES = [text[:2] if at % 3 else "" for at, text in enumerate(texts(60, 2))]
# Some share an id with a query, and "7" is not "007".
DOCUMENT_IDS = [*list(QUERIES)[:10], *map(str, range(50))]
DOCUMENTS = dict(zip(DOCUMENT_IDS, zip(TITLES, texts(60, 1), strict=True), strict=True))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    modules = library.sentence_transformer.modules
    folder = tmp_path_factory.mktemp("embedder")
    parts = [modules.Transformer(str(bert(folder / "base", "Model"))), modules.Pooling(16)]
    library.SentenceTransformer(modules=parts).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture(scope="module")
def ranked(embedder):
    """For each query, the ids of its documents in order, as BEIR's exact search gives them."""
    model = library.SentenceTransformer(str(embedder))
    corpus = [f"{title} {text}".strip() for title, text in DOCUMENTS.values()]
    scores = model.similarity(model.encode(list(QUERIES.values())), model.encode(corpus))
    return {
        query: [DOCUMENT_IDS[at] for at in order if DOCUMENT_IDS[at] != query]
        for query, order in zip(QUERIES, scores.argsort(descending=True).tolist(), strict=True)
    }


@pytest.fixture(scope="module")
def qrels(ranked):
    """Grades from -1 to 3 for all but five queries, and one document that the corpus lacks."""
    draw = random.Random(0)
    grades = {}
    for query in list(QUERIES)[:25]:
        judged = draw.sample(ranked[query][:20], 14)
        grades[query] = {document: draw.randint(-1, 3) for document in judged}
    grades["001"]["lost"] = 3
    return grades


def save(folder, qrels, documents=DOCUMENTS):
    (folder / "qrels").mkdir()
    write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in QUERIES.items()])
    write(
        folder / "corpus.jsonl",
        [{"_id": name, "title": title, "text": text} for name, (title, text) in documents.items()],
    )
    rows = [f"{query}\t{name}\t{grade}" for query in qrels for name, grade in qrels[query].items()]
    write(folder / "qrels" / "test.tsv", ["query-id\tcorpus-id\tscore", *rows])
    return folder


def ndcg_cut_10(documents, grades):
    """trec_eval's measure of that name, which BEIR reports."""

    def dcg(gains):
        return sum(max(gain, 0) / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))

    found = dcg([grades.get(document, 0) for document in documents])
    return found / dcg(sorted(grades.values(), reverse=True))


def test_ndcg_is_trec_evals(embedder, ranked, qrels, tmp_path):
    expected = sum(ndcg_cut_10(ranked[query], qrels[query]) for query in qrels) / len(qrels)
    result = hp.check_accuracy(hp.hub_case(embedder, save(tmp_path, qrels)), "fp32")
    assert result.metrics["ndcg"].fp32 == pytest.approx(expected, abs=1e-9)
    assert result.examples == 25
    unmatched, unjudged, excluding = result.warnings
    assert "document ids in the qrels match no document, such as 'lost'" in unmatched
    assert unjudged.startswith("5 of 30 queries are not in the qrels")
    assert excluding.startswith("10 of 25 queries have a document's id")


def test_documents_with_one_text_share_their_places(embedder, ranked, tmp_path):
    best = ranked["020"][0]
    folder = save(tmp_path, {"020": {"copy": 1}}, DOCUMENTS | {"copy": DOCUMENTS[best]})
    case = hp.hub_case(embedder, folder)
    assert sum(batch.size for batch in case.task.other_batches()) == len(DOCUMENTS)
    result = hp.check_accuracy(case, "fp32")
    assert result.metrics["ndcg"].fp32 == pytest.approx((1 + 1 / math.log2(3)) / 2)


def test_a_failure_names_the_users_own_ids(embedder, ranked, tmp_path):
    def coarse(model):
        with torch.no_grad():
            for weight in model.parameters():
                weight.round_()
        return model.half()

    folder = save(tmp_path, {query: {ranked[query][0]: 1} for query in list(QUERIES)[5:]})
    case = hp.hub_case(embedder, folder)
    result = hp.check_accuracy(case, hp.Candidate("coarse", "fp16", coarse))
    assert (result.cause, len(result.changed_examples)) == ("accuracy", 5)
    for example in result.changed_examples:
        query, text = re.fullmatch(r"query (\d+): (.*)", example.text).groups()
        best = ranked[query][0]
        assert text == QUERIES[query]
        assert f"document {best} ({' '.join(DOCUMENTS[best]).strip()!r}) was at 1" in example.change


def test_the_line_repeats_a_check_of_trec_qrels_and_an_fp32_index(
    embedder, qrels, tmp_path, monkeypatch, capsys
):
    def check(line):
        main([*shlex.split(line.removeprefix("halfproof ")), "--json"])
        (row,) = json.loads(capsys.readouterr().out)["results"]
        return row

    monkeypatch.chdir(save(tmp_path, qrels))
    rows = [f"{query} 0 {name} {grade}" for query in qrels for name, grade in qrels[query].items()]
    write(tmp_path / "trec.txt", rows)
    files = "--data queries.jsonl --documents corpus.jsonl --qrels trec.txt"
    row = check(f"check hf:{embedder} {files} --fp32-index --only accuracy --precision fp16")
    assert row["case"] == f"{embedder}:fp32-index"
    assert row["warnings"][0].startswith("only queries are judged in this precision")
    again = check(row["reproduce"])
    assert (again["case"], again["metrics"]) == (row["case"], row["metrics"])
    from_folder = hp.check_accuracy(hp.hub_case(embedder, tmp_path), "fp32")
    assert row["metrics"]["ndcg"]["fp32"] == from_folder.metrics["ndcg"].fp32


def test_the_slice_column_is_the_queries(embedder, qrels, tmp_path):
    save(tmp_path, qrels)
    rows = [{"_id": name, "text": text, "tens": name[1]} for name, text in QUERIES.items()]
    write(tmp_path / "queries.jsonl", rows)
    case = hp.hub_case(embedder, tmp_path, slice_column="tens")
    assert case.slices == [name[1] for name in qrels]
    with pytest.raises(hp.UsageError, match="--slice-column names no slice"):
        hp.hub_case(embedder, write(tmp_path / "a.txt", texts(5)), slice_column="tens")


def test_without_labels_the_qrels_only_choose_the_queries(embedder, qrels, tmp_path):
    split = save(tmp_path, qrels) / "qrels" / "test.tsv"
    result = hp.check_accuracy(hp.hub_case(embedder, tmp_path, qrels=split, no_labels=True), "fp32")
    assert (list(result.metrics), result.examples) == (["overlap"], 25)
    with pytest.raises(hp.UsageError, match="Give those as --documents"):
        hp.hub_case(embedder, tmp_path / "queries.jsonl", qrels=split)

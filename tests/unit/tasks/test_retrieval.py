"""Search by embeddings."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score
from torch import nn
from torch.utils.data import DataLoader
from winners import saved

import halfproof as hp
from halfproof.candidates.configuration import Configuration
from halfproof.check.accuracy import run_accuracy

COUNT, WIDTH = 400, 16
DOCUMENTS, NOISE = torch.randn(2, COUNT, WIDTH, generator=torch.Generator().manual_seed(0))
QUERIES, OWN = DOCUMENTS + NOISE, torch.arange(COUNT)


class Tower(nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.shift, self.project = Shift(offset), nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.eye_(self.project.weight)

    def forward(self, x):
        return self.project(self.shift(x))


class Shift(nn.Module):
    """Does nothing but lose digits."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return x + self.offset - self.offset


def case_of(targets=None, model=None, documents=DOCUMENTS, queries=QUERIES, call=None, **keywords):
    batches = documents.split(128) if isinstance(documents, torch.Tensor) else documents
    task = hp.Retrieval(batches, **keywords)
    return hp.Case("search", model or Tower(), [(queries, targets)], task, call=call)


def checked(*args, **keywords):
    return hp.check_accuracy(case_of(*args, **keywords), "fp16", mode="cast")


def towers(offset):
    model = nn.ModuleDict({"query": Tower(), "document": Tower(offset)})
    calls = {"call": lambda m, x: m["query"](x), "document_call": lambda m, x: m["document"](x)}
    return {"model": model, **calls}


@pytest.mark.parametrize("targets", [OWN, None], ids=["ndcg", "overlap"])
def test_a_healthy_model_passes_and_a_harmed_one_fails(targets):
    assert checked(targets).verdict == "pass"
    harmed = checked(targets, Tower(2000.0), document_text=lambda at: f"text\n{at}")
    assert harmed.cause == "accuracy"
    assert "('text\\n" in harmed.changed_examples[0].change
    assert "outside the top 10" in harmed.changed_examples[0].change


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_ndcg_is_scikit_learns(similarity):
    grades = 3 * torch.eye(COUNT) + torch.eye(COUNT).roll(1, 1)
    targets = [{at: 3, (at + 1) % COUNT: 1} for at in range(COUNT)]
    scores = QUERIES @ (F.normalize(DOCUMENTS) if similarity == "cosine" else DOCUMENTS).T
    found = checked(targets, similarity=similarity).metrics["ndcg"].fp32
    assert found == pytest.approx(ndcg_score(grades, scores, k=10))


def test_overlap_is_the_share_of_the_top_k_that_is_kept():
    def top(dtype):
        queries, documents = (Tower(50.0).to(dtype)(x.to(dtype)) for x in (QUERIES, DOCUMENTS))
        return (queries.float() @ documents.float().T).topk(10).indices

    fp32, low = top(torch.float32), top(torch.float16)
    kept = (fp32[:, :, None] == low[:, None]).any(2).float().mean().item()
    found = checked(None, Tower(50.0), similarity="dot").metrics["overlap"].value
    assert found == pytest.approx(kept, abs=1e-3) != 1


def test_each_form_of_targets_gives_the_same():
    own = OWN[:20]
    padded = torch.stack([own, torch.full_like(own, -100)], 1)
    forms = own, padded, own[:, None].tolist(), [{at} for at in range(20)], {"relevant": own}
    assert len({checked(targets, queries=QUERIES[:20]).metrics["ndcg"] for targets in forms}) == 1


def test_a_query_does_not_retrieve_itself():
    itself = {"model": Tower(200.0), "queries": DOCUMENTS, "k": 1}
    assert checked(None, **itself).metrics["overlap"].value == 1
    assert checked({"exclude": OWN}, **itself).cause == "accuracy"
    twice = {"documents": DOCUMENTS.repeat(2, 1), "queries": DOCUMENTS, "k": 1}
    assert checked({"exclude": OWN, "relevant": OWN + COUNT}, **twice).metrics["ndcg"].value == 1


def test_any_copy_of_a_document_will_do():
    copies = torch.cat([DOCUMENTS * (1 + 1e-7 * at) for at in range(3)])
    assert checked(documents=copies).verdict == "pass"


def test_a_function_scores_in_the_models_own_precision():
    near = {"documents": DOCUMENTS / 8 + 1, "queries": QUERIES / 8 + 1}
    in_fp32 = checked(**near).metrics["overlap"].value
    rounded = checked(**near, similarity=lambda q, d: F.normalize(q) @ F.normalize(d).T)
    assert rounded.metrics["overlap"].value < in_fp32 - 0.05


@pytest.mark.parametrize("targets", [OWN, None], ids=["ndcg", "overlap"])
def test_collapsed_embeddings(targets):
    assert checked(targets, Tower(3e4)).cause == "accuracy"
    assert checked(targets, documents=torch.ones(COUNT, WIDTH)).cause == "at-chance"


def test_a_document_that_overflows_is_named():
    result = checked(documents=DOCUMENTS.index_fill(0, torch.tensor(300), 1e5))
    assert result.cause == "nonfinite"
    assert result.changed_examples[0].change == "the embedding of document 300 is not finite"


def test_each_side_embeds_the_documents_once_and_with_their_own_call():
    seen = []

    def embed(model, x):
        seen.append((len(x), x.dtype))
        return model(x)

    task = hp.Retrieval([DOCUMENTS[:100], DOCUMENTS[100:]], document_call=embed)
    hp.check_accuracy(
        hp.Case("search", Tower(), [(x, None) for x in QUERIES.split(50)], task),
        "fp16",
        mode="cast",
    )
    assert [dtype for size, dtype in seen if size == 300] == [torch.float32, torch.float16]


def test_a_corpus_in_one_batch_is_not_embedded_again_for_the_audit():
    sizes = []

    def embed(model, x):
        sizes.append(len(x))
        return model(x)

    checked(documents=[DOCUMENTS], document_call=embed)
    audited, *scored = sorted(sizes)
    assert (audited <= 32, scored) == (True, [COUNT, COUNT])


def test_the_audited_documents_weigh_as_much_as_their_batch():
    """The 100 queries outnumber the sample, but most of the work is the documents', in FP32."""

    def in_fp32(model, x):
        return x.float() @ model.project.weight.float()

    result = checked(documents=[DOCUMENTS], queries=QUERIES[:100], document_call=in_fp32)
    assert result.cause == "not-low-precision"
    assert result.low_precision_share == pytest.approx(100 / (100 + COUNT), abs=0.01)


def test_documents_that_must_stay_in_their_batch_are_audited_whole():
    def whole(model, x):
        return model(x).view(COUNT, WIDTH)

    assert checked(documents=[DOCUMENTS], document_call=whole).verdict == "pass"


def test_embedding_has_a_bar_wherever_scoring_has_one(capsys):
    configuration = Configuration.of("fp16", mode="cast")
    run_accuracy(case_of(), configuration, 0.01)
    assert not capsys.readouterr().err
    run_accuracy(case_of(), configuration, 0.01, progress=True)
    shown = capsys.readouterr().err
    assert re.search(r"Embedding documents in FP32:.* 0/4 .*Embedding documents:.* 0/4 ", shown)
    assert "\x1b" not in shown


def test_an_fp32_index_is_searched_by_low_precision_queries():
    def top(dtype):
        queries = Tower(200.0).to(dtype)(QUERIES.to(dtype)).float()
        return (queries @ Tower(200.0)(DOCUMENTS).T).topk(10).indices

    fp32, low = top(torch.float32), top(torch.float16)
    kept = (fp32[:, :, None] == low[:, None]).any(2).float().mean().item()
    for similarity in ("dot", lambda q, d: q @ d.T):
        result = checked(None, Tower(200.0), similarity=similarity, fp32_index=True)
        assert result.metrics["overlap"].value == pytest.approx(kept, abs=1e-3)
    assert checked(None, Tower(200.0), similarity="dot").metrics["overlap"].value < kept - 0.003


def test_with_an_fp32_index_the_low_precision_never_sees_a_document():
    seen = []

    def embed(model, x):
        seen.append((len(x), x.dtype))
        return model["document"](x)

    result = checked(**towers(2000.0) | {"document_call": embed}, fp32_index=True)
    assert (result.verdict, result.low_precision_share) == ("pass", 1)
    assert seen == [(len(batch), torch.float32) for batch in DOCUMENTS.split(128)]
    assert "Keep embedding documents with the FP32 model" in str(result).replace("\n", " ")


def test_the_saved_file_says_that_only_queries_were_judged(tmp_path):
    saved(case_of(fp32_index=True), "fp16", mode="cast", folder=tmp_path)
    assert (tmp_path / "ship.py").read_text().startswith("# Note: only queries are judged")
    assert callable(runpy.run_path(tmp_path / "ship.py")["prepare"])


def test_a_missing_document_counts_in_the_ideal_list():
    targets = {"relevant": [0, 1, -100], "missing": [[], [3, 0], [2]]}
    found = checked(targets, queries=DOCUMENTS[:3]).metrics["ndcg"].fp32
    assert found == pytest.approx((1 + 1 / (3 + 1 / math.log2(3))) / 2)


def test_failures_give_the_documents_own_ids():
    ids = [f"{at:04}" for at in range(COUNT)]
    worst = checked(OWN, Tower(2000.0), document_ids=ids).changed_examples[0]
    assert f"document {worst.index:04} was at" in worst.change


def test_the_documents_call_is_audited():
    model = Tower()
    with pytest.raises(hp.UsageError, match=r"original|your own"):
        checked(model=model, document_call=lambda _, x: model(x.float()))


def test_diagnosis_finds_a_fault_that_only_documents_reach():
    case = case_of({"exclude": OWN}, **towers(2000.0))
    diagnosis = hp.diagnose(case, "fp16", mode="cast")
    assert diagnosis.confirmation.verdict == "pass"
    assert list(diagnosis.plan.keep_fp32) == ["document.shift"]


@pytest.mark.filterwarnings("ignore:.*not in int8")
def test_a_candidate_of_your_own():
    def coarse(model):
        return lambda x: model(x).sign()

    assert (
        hp.check_accuracy(case_of(), hp.Candidate("half", "fp16", nn.Module.half)).verdict == "pass"
    )
    assert hp.check_accuracy(case_of(), hp.Candidate("signs", "int8", coarse)).verdict == "fail"


@pytest.mark.parametrize("fp32_index", [False, True])
def test_the_fingerprint_covers_the_documents_and_their_order_but_not_their_batches(fp32_index):
    few = {"queries": QUERIES[:4], "fp32_index": fp32_index}
    usual, rebatched, *others = (
        checked(documents=documents, **few).data_fingerprint
        for documents in (DOCUMENTS, DOCUMENTS.split(7), DOCUMENTS.flip(0), DOCUMENTS[:-1])
    )
    assert usual == rebatched
    assert usual not in others


def test_the_fingerprint_covers_texts_and_graded_targets():
    def embed(model, texts):
        return model(DOCUMENTS[[ord(text) for text in texts]].to(model.project.weight))

    def fingerprint(documents="abc", query="a", target=0):
        inputs = {"documents": [(list(documents),)], "queries": ([query],), "call": embed}
        return checked([{target: 2}], **inputs).data_fingerprint

    assert (
        len({fingerprint(), fingerprint("abd"), fingerprint(query="b"), fingerprint(target=1)}) == 4
    )


USED = iter([DOCUMENTS])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"documents": iter([DOCUMENTS])}, "use up an iterator"),
        ({"documents": lambda: USED}, "already used up"),
        ({"documents": []}, "documents are empty"),
        ({"documents": {"x": DOCUMENTS}}, "must be batches, not a dict"),
        ({"documents": ["a text"]}, "Reading the documents"),
        ({"documents": DataLoader(DOCUMENTS, 128, shuffle=True)}, "Do not shuffle"),
        ({"queries": QUERIES[:, None]}, "Pool them"),
        ({"similarity": "l1"}, "Unknown similarity"),
        ({"similarity": lambda q, d: q}, "similarity must return"),
        ({"document_ids": ["a", "b"]}, "400 documents, but 2 document_ids"),
        ({"duplicates": [400]}, "400 is not the index of a document"),
        ({"document_call": Tower()}, "takes the model first"),
        ({"targets": OWN + 1}, "400 is not the index of a document, from 0 to 399"),
        ({"targets": torch.eye(COUNT).long()}, "not a flag for each document"),
        ({"targets": {"skip": OWN}}, "Unknown part of the targets 'skip'"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises(hp.UsageError, match=message):
        checked(**keywords)

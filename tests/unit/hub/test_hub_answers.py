"""Extractive question answering, on tiny models that are built here."""

import json
import random

import pytest
import torch
from printed_code import assert_pretrained_code_gives_the_judged_outputs
from tiny_checkpoints import SIZES, VOCABULARY, WORDS, bert, ids_of, outputs_of, transformers, write

import halfproof as hp
from halfproof.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    """It answers "see" if the passage has that word, and otherwise abstains."""
    folder = bert(tmp_path_factory.mktemp("finder"), "ForQuestionAnswering")
    model = transformers.BertForQuestionAnswering.from_pretrained(folder)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "LayerNorm" not in name:
                weight.zero_()
        for word, at in ("see", 0), ("[CLS]", 1):
            model.bert.embeddings.word_embeddings.weight[VOCABULARY.index(word), at] = 1
        model.qa_outputs.weight[:, :2] = torch.tensor([2.0, 1.0])
    model.save_pretrained(folder)
    return folder


def row(words, at=None, question="ask see", seed=0):
    passage = random.Random(seed).choices(WORDS, k=words)
    if at is not None:
        passage[at] = "see"
    answers = {"text": [] if at is None else ["see"]}
    return {"question": question, "context": " ".join(passage), "answers": answers}


def answers_of(case):
    """FP32's answers, in the order of the data."""
    found = [
        answer
        for batch in case.batches()
        for answer in case.task.read(outputs_of(case, case.model, batch), batch).predicted
    ]
    return [answer for _, answer in sorted(zip(case.order, found, strict=True))]


def test_the_command_finds_an_answer_in_any_window_and_abstains(finder, tmp_path, capsys):
    rows = [row(60, at) for at in range(60)]
    rows += [row(words, at, seed=words) for words in range(3, 30) for at in (None, words - 1)]
    data = write(tmp_path / "dev.jsonl", rows)
    options = ["--only", "accuracy", "--max-drop", "0.05", "--json"]
    assert main(["check", f"hf:{finder}", "--data", str(data), *options]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["examples"], result["metrics"]["exact_match"]["fp32"]) == (114, 1)
    assert "27 of 114 questions have no answer" in result["warnings"][0]


def test_a_model_abstains_only_if_some_question_has_no_answer(finder, tmp_path):
    rows = [row(5, 2), row(5) | {"answers": ["w1"]}]
    assert all(answers_of(hp.hub_case(finder, write(tmp_path / "dev.jsonl", rows))))
    data = write(tmp_path / "dev.jsonl", [row(5, 2), row(5)])
    for no_labels in False, True:
        assert answers_of(hp.hub_case(finder, data, no_labels=no_labels)) == ["see", ""]


def test_the_answer_is_the_best_span_of_a_search_through_every_window(tmp_path):
    folder = bert(tmp_path / "model", "ForQuestionAnswering")
    rows = [row(words, 0, "ask", seed=words) for words in range(2, 50, 3)]
    case = hp.hub_case(folder, write(tmp_path / "dev.jsonl", rows))
    room = SIZES["max_position_embeddings"] - 4
    expected = []
    for words in (each["context"].split() for each in rows):
        spans = []
        for start in range(0, max(len(words) - room // 2, 1), room // 2):
            window = words[start : start + room]
            ids = torch.tensor([ids_of(" ".join(["[CLS] ask [SEP]", *window, "[SEP]"]))])
            types = (torch.arange(ids.shape[1]) > 2).long()[None]
            with torch.no_grad():
                found = case.model(input_ids=ids, token_type_ids=types)
            starts, ends = found.start_logits[0, 3:].tolist(), found.end_logits[0, 3:].tolist()
            spans += [
                (starts[first] + ends[last], " ".join(window[first : last + 1]))
                for last in range(len(window))
                for first in range(last + 1)
            ]
        expected.append(max(spans)[1])
    assert answers_of(case) == expected
    assert_pretrained_code_gives_the_judged_outputs(case)
    result = hp.check_accuracy(case, "fp32", backend="onnxruntime")
    assert (result.changed, result.examples) == (0, len(rows)), str(result)


def test_a_failure_names_the_question_and_a_nan_is_seen(finder, tmp_path):
    rows = [row(4 + at, 3, f"ask w{at}") for at in range(30)]
    case = hp.hub_case(finder, write(tmp_path / "dev.jsonl", rows))

    def scaled(factor):
        def build(model):
            model.qa_outputs.weight.data *= factor
            return model.bfloat16()

        return hp.check_accuracy(case, hp.Candidate("scaled", "bf16", build))

    result = scaled(-1)
    assert (result.cause, result.changed) == ("accuracy", 30)
    assert result.changed_examples[0].text == "dev.jsonl, line 1: ask w0"
    assert scaled(torch.nan).cause == "nonfinite"


def test_without_answers_the_low_precision_is_scored_against_fp32s(tmp_path):
    def inverted(model):
        model.qa_outputs.weight.data *= -1
        return model.bfloat16()

    rows = [row(12, 3, seed=at) for at in range(30)]
    folder = bert(tmp_path / "model", "ForQuestionAnswering")
    case = hp.hub_case(folder, write(tmp_path / "dev.jsonl", rows), no_labels=True)
    result = hp.check_accuracy(case, hp.Candidate("inverted", "bf16", inverted))
    exact = result.metrics["exact_match"]
    assert (result.verdict, exact.fp32, exact.value) == ("fail", 1, 0)


def test_questions_about_one_passage_become_neighbours(finder, tmp_path):
    rows = [row(6, 1, f"ask w{at}", seed=at % 2) | {"year": at} for at in range(4)]
    case = hp.hub_case(finder, write(tmp_path / "dev.jsonl", rows), slice_column="year")
    assert case.slices == ["0", "2", "1", "3"]
    assert [case.text_of(at)[-2:] for at in range(4)] == ["w0", "w2", "w1", "w3"]


def test_a_question_that_fills_the_window_is_named(finder, tmp_path):
    data = write(tmp_path / "dev.jsonl", [row(9, 1), row(9, 2, "ask " * 20)])
    with pytest.raises(hp.UsageError, match="line 2: the question leaves no room"):
        hp.hub_case(finder, data)

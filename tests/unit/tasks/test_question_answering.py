"""SQuAD's F1 and exact match."""

import random

import pytest
import torch
from scripted import judged

import halfproof as hp
from halfproof.tasks.question_answering import EXACT_MATCH, F1

GOLD = [["the Denver Broncos", "Broncos"], ["1990"], [], ["New York"]] * 150
RIGHT = ["Denver Broncos", "1990.", "", "new york"] * 150


def answered(fp32, low, gold=GOLD):
    return judged(hp.QuestionAnswering(), fp32, low, gold, torch.arange(len(fp32)))


@pytest.mark.parametrize(
    ("answer", "accepted", "f1", "exact"),
    [
        ("The  Broncos!", ["Denver Broncos", "broncos"], 1, 1),
        ("Denver", ["Denver Broncos"], 2 / 3, 0),
        ("very very good", "very good", 0.8, 0),
        ("", [], 1, 1),
        ("Denver", [], 0, 0),
        ("", ["Denver", "the"], 0, 0),
    ],
)
def test_one_answers_credit(answer, accepted, f1, exact):
    assert F1.measure(answer, accepted)[0] == pytest.approx(f1)
    assert EXACT_MATCH.measure(answer, accepted)[0] == exact


@pytest.mark.slow
def test_the_scores_equal_those_of_torchmetrics():
    squad = pytest.importorskip("torchmetrics.functional.text").squad
    draw = random.Random(0)
    words = ["cat", "Cat,", "théâtre", "U.S.", "1,000", "—", "then", "o'clock", "The", "a", "an"]

    def text(least):
        counted = draw.choices(words[:8], k=least)
        return " ".join(counted + draw.choices(words, k=draw.randint(0, 3)))

    gold = [[text(1) for _ in range(draw.randint(0, 3))] for _ in range(500)]
    sides = [[text(0) for _ in gold] for _ in range(2)]
    targets = [{"id": at, "answers": {"text": each or [""]}} for at, each in enumerate(gold)]
    fp32, low = (
        squad([{"id": at, "prediction_text": each} for at, each in enumerate(side)], targets)
        for side in sides
    )
    metrics = answered(*sides, gold).metrics
    for name in "f1", "exact_match":
        expected = float(fp32[name]) / 100, float(low[name]) / 100
        assert (metrics[name].fp32, metrics[name].value) == pytest.approx(expected, abs=1e-5)
        assert metrics[name].fp32 > 0.03


def test_wording_that_squad_ignores_is_no_change():
    result = answered(RIGHT, [f"The {answer.upper()}" for answer in RIGHT])
    assert (result.verdict, result.changed, result.metrics["f1"].value) == ("pass", 0, 1)


def test_one_wrong_answer_for_another_is_a_change_that_does_no_harm():
    result = answered(["Miami", *RIGHT[1:]], ["Dallas", *RIGHT[1:]])
    assert (result.verdict, result.changed, result.metrics["f1"].drop) == ("pass", 1, 0)


def test_exact_match_is_gated_apart_from_f1():
    long = " ".join(f"w{at}" for at in range(50))
    result = answered([long] * 600, [f"{long} more"] * 60 + [long] * 540, [[long]] * 600)
    assert result.metrics["f1"].upper < 0.01
    assert (result.verdict, result.reason[:16]) == ("fail", "exact_match fell")


def test_answering_what_has_no_answer_fails():
    result = answered(RIGHT, [answer or "Paris" for answer in RIGHT])
    assert (result.verdict, result.metrics["f1"].value) == ("fail", 0.75)
    assert result.changed_examples[0].change == "'' became 'Paris' (gold: '')"


def test_a_model_that_never_answering_would_match_cannot_pass():
    fp32 = ["Broncos", "no", "no", "no"] * 150
    assert answered(fp32, [""] * 600).cause == "at-chance"


def test_a_question_whose_target_is_none_is_left_out():
    result = answered(RIGHT, ["wrong", *RIGHT[1:]], [None, *GOLD[1:]])
    assert (result.examples, result.changed) == (599, 0)


def test_without_targets_fp32s_answers_are_the_gold():
    assert answered(RIGHT, RIGHT, None).verdict == "pass"
    result = answered(RIGHT, ["Denver", *RIGHT[1:4]] * 150, None)
    assert (result.verdict, result.metrics["exact_match"].value) == ("fail", 0.75)
    assert result.changed_examples[0].change == "'Denver Broncos' became 'Denver'"
    assert answered(["yes"] * 600, ["yes"] * 600, None).cause == "at-chance"


def test_a_nan_in_the_scores_beside_the_answers_fails():
    scores = torch.zeros(600, 3)
    assert answered((RIGHT, scores), (RIGHT, scores / 0)).cause == "nonfinite"


def test_outputs_and_targets_of_the_wrong_kind_are_named():
    with pytest.raises(hp.UsageError, match="needs a list of strings, one for each question"):
        answered(torch.zeros(600, 2), None)
    with pytest.raises(hp.UsageError, match="a list of accepted strings for each question"):
        answered(RIGHT, RIGHT, [{"text": each} for each in GOLD])

"""SQuAD's JSON, and Hugging Face's rows of it."""

import json

import pytest

from halfproof.data.source import ReadOptions, Source
from halfproof.data.squad import read_questions
from halfproof.errors import UsageError

PASSAGE = "Zoë moved to Oslo in 1990."
EXPECTED = [("Where?", PASSAGE, ["Oslo", "to Oslo"]), ("Why?", PASSAGE, [])]
QAS = [
    {"question": "Where?", "answers": [{"text": "Oslo", "answer_start": 13}, {"text": "to Oslo"}]},
    {"question": "Why?", "answers": [], "is_impossible": True, "plausible_answers": ["1990"]},
]
ROWS = [
    {"question": question, "context": passage, "answers": {"text": answers, "answer_start": []}}
    for question, passage, answers in EXPECTED
]


def article(qas):
    return {"title": "Zoë", "paragraphs": [{"context": PASSAGE, "qas": qas}]}


def read(tmp_path, *values, **options):
    path = tmp_path / "dev.json"
    path.write_text("\n".join(map(json.dumps, values)))
    return read_questions(Source.open(path, ReadOptions(**options)))


@pytest.mark.parametrize(
    ("values", "place"),
    [
        ([{"version": "v2.0", "data": [article(QAS)]}], "data[0].paragraphs[0].qas[1]"),
        ([[article(QAS)]], "line 1, paragraphs[0].qas[1]"),
        (ROWS, "line 2"),
        ([ROWS], "line 1"),
        ([{"data": ROWS}], "data[1]"),
    ],
)
def test_each_layout_gives_the_same_questions(values, place, tmp_path):
    questions = read(tmp_path, *values)
    assert [(each.text, each.passage, each.answers) for each in questions] == EXPECTED
    assert questions[1].place.endswith(f"dev.json, {place}")


@pytest.mark.parametrize(
    "answers",
    [{"answers": ["1990"]}, {"answer": 1990}, {"answers": {"text": "1990"}}, {"Answers": "1990"}],
)
def test_answers_may_be_plain(answers, tmp_path):
    (question,) = read(tmp_path, {"question": "When?", "context": PASSAGE, **answers})
    assert question.answers == ["1990"]


@pytest.mark.parametrize("answers", [{}, {"answers": []}, {"answers": {"text": [""]}}])
def test_a_file_that_withholds_its_answers_has_no_labels(answers, tmp_path):
    (question,) = read(tmp_path, {"question": "When?", "context": PASSAGE, **answers})
    assert question.answers is None


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"answers": []}, r"data\[0\].paragraphs\[0\].qas\[1\] must have the key question"),
        ({"question": " "}, r"qas\[1\].question must have at least 1 character"),
        ({"question": "\ud83d"}, r"qas\[1\].question must be a valid string"),
        ({"question": "?", "answers": [{}]}, r"qas\[1\].answers\[0\] must be a valid string"),
        ({"question": "?"}, r"qas\[1\]: this question's answers are missing"),
        ({"question": "?", "answers": [], "is_impossible": False}, "answers are missing"),
        (QAS[0] | {"is_impossible": True}, "is_impossible is true, but it has an answer"),
        ("Why?", r"qas\[1\] must be an object"),
    ],
)
def test_a_malformed_question_is_named_with_its_cause(second, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, {"data": [article([QAS[0], second])]})


def test_a_slice_is_named_by_the_nearest_part_that_has_the_key(tmp_path):
    data = {"data": [article([QAS[0], QAS[1] | {"Title": "Hard"}])]}
    assert [each.slice for each in read(tmp_path, data, slice_column="title")] == ["Zoë", "Hard"]
    with pytest.raises(UsageError, match="names 'answers', a list or an object"):
        read(tmp_path, data, slice_column="answers")


def test_other_files_are_refused(tmp_path):
    with pytest.raises(UsageError, match="line 2: it must have the key context"):
        read(tmp_path, ROWS[0], {"question": "?"})
    with pytest.raises(UsageError, match="holds no questions"):
        read(tmp_path, {"data": []})
    (tmp_path / "dev.csv").write_text("question,context\nWhy?,So.\n")
    with pytest.raises(UsageError, match="questions must be SQuAD's JSON"):
        read_questions(Source.open(tmp_path / "dev.csv"))

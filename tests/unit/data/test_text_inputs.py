"""Texts with no labels, pairs of texts, and chats."""

import json

import pytest

from halfproof.data.chats import holds_chats, read_chats
from halfproof.data.inputs import holds_labels, holds_tags, read_inputs, read_inputs_as, read_words
from halfproof.data.pairs import QUERY, holds_pairs, read_pairs, relevances
from halfproof.data.source import ReadOptions, Source
from halfproof.errors import UsageError

TEXTS = ["Well, it ran.", "Ada came home", "It is fine"]


@pytest.fixture
def source(tmp_path):
    def opened(name, text, **options):
        (tmp_path / name).write_text(text, "utf-8")
        return Source.open(tmp_path / name, ReadOptions(**options))

    return opened


def rows(form, header=""):
    return header + "".join(form.format(text=text, at=at) + "\n" for at, text in enumerate(TEXTS))


@pytest.mark.parametrize(
    ("name", "text", "has_labels"),
    [
        ("a.txt", rows("{text}"), False),
        ("a.txt", rows(" {text}\r\n"), False),
        ("a.txt", rows("{text}", "text\n"), False),
        ("a.csv", rows('"{text}"'), False),
        ("a.csv", rows('"{text}"', "Text\n"), False),
        ("a.csv", rows('{at},"{text}"', ",text\n"), False),
        ("a.csv", rows("{at};{text}", "user_id;text\n"), False),
        ("a.csv", rows('{at},"{text}",web', "when,text,from\n"), False),
        ("a.jsonl", rows('{{"text": "{text}", "seen": {at}}}'), False),
        ("a.jsonl", rows('{{"text": "{text}", "label": {at}}}'), True),
        ("a.txt", rows("{text}\t{at}"), True),
        ("a.txt", rows("{text};{at}"), True),
        ("a.csv", rows('"{text}",{at}', "text,stars\n"), True),
        ("a.csv", rows('{at},"{text}",1', "id,text,label\n"), True),
    ],
)
def test_texts_are_read_alike_and_labels_are_noticed(source, name, text, has_labels):
    opened = source(name, text)
    assert [each.text for each in read_inputs(opened)] == TEXTS
    assert holds_labels(opened) == has_labels


@pytest.mark.parametrize(
    ("name", "text", "has_tags"),
    [
        ("a.txt", "Ada ran.\n\nIt is fine by me\n", False),
        ("a.csv", "id,text\n1,Ada ran.\n2,It is fine by me\n", False),
        ("a.jsonl", '{"text": "Ada ran."}\n{"text": "It is fine by me"}', False),
        ("a.jsonl", '{"tokens": ["Ada", "ran", "."]}', False),
        ("a.txt", "Ada B-PER\nran O\n. O\n\nIt O\n", True),
        ("a.txt", "Ada NOUN\nran VERB\n. PUNCT\n\nIt PRON\n", True),
        ("a.txt", "Ada/PER ran/v ./w\nIt/r is/v\n", True),
        ("a.jsonl", '{"text": "Ada ran.", "ents": [[0, 3, "PER"]]}', True),
    ],
)
def test_words_come_with_tags_or_without(source, name, text, has_tags):
    opened = source(name, text)
    assert holds_tags(opened) == has_tags
    assert read_words(opened)[0].tokens == ["Ada", "ran", "."]


def test_a_comma_on_each_line_is_still_prose(source):
    lines = rows("Translate, please: {at} of them").splitlines()
    opened = source("a.txt", "\n".join(lines))
    assert [each.text for each in read_inputs(opened)] == lines
    assert not holds_labels(opened)


@pytest.mark.parametrize("text", ["question\nwhy\nhow\n", "qid\tquery\n1\twhy\n2\thow\n"])
def test_a_header_of_queries_is_no_query(source, text):
    assert [each.text for each in read_inputs_as(source("q", text), QUERY, None)] == ["why", "how"]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", 'query,document,label\nwhy,"so, yes",1\nmean,no,0\n', {}),
        ("a.csv", "Run 3\n\nRelevance;Passage;Question\n1,0;so, yes;why\n0,0;no;mean\n", {}),
        ("a.tsv", "text\ttext_pair\tlabel\nwhy\tso, yes\tTrue\nmean\tno\tFalse\n", {}),
        (
            "a.tsv",
            "why\tso, yes\t1\nmean\tno\t0\n",
            {"query_column": 1, "document_column": 2, "label_column": 3},
        ),
        (
            "a.jsonl",
            '{"premise": "why", "hypothesis": "so, yes", "label": 1}\n'
            '{"hypothesis": "no", "premise": "mean", "label": 0.0}',
            {},
        ),
    ],
)
def test_pairs(source, name, text, options):
    opened = source(name, text, **options)
    pairs = read_pairs(opened)
    assert holds_pairs(opened)
    assert [(each.query, each.document) for each in pairs] == [("why", "so, yes"), ("mean", "no")]
    assert relevances(opened, pairs) == [1, 0]
    assert {each.label for each in read_pairs(opened, labels=False)} == {""}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,document\nwhy,so\nhow,\n", "line 3: the document is missing"),
        ("query,document,label\nwhy,so,1\nhow,no,\n", "line 3: the label is missing"),
        ("query,document,label\nwhy,so,1\nhow,no,-1\n", "line 3: a relevance must be 0 or more"),
        ("text,label\nwhy,1\nhow,0\n", "one text a row"),
        ("why,so\nhow,no\n", "Give --query-column"),
    ],
)
def test_pairs_that_are_refused(source, text, message):
    opened = source("a.csv", text)
    with pytest.raises(UsageError, match=message):
        relevances(opened, read_pairs(opened))


def test_a_text_beside_a_query_may_be_either(source):
    text = "query,text,label\nwhy,so,1\nhow,no,0\n"
    with pytest.raises(UsageError, match=r"--query-column 'query'.*--text-column"):
        holds_pairs(source("a.csv", text))
    assert not holds_pairs(source("a.csv", text, text_column="text"))
    assert not holds_pairs(source("a.csv", "text,label\nso,1\nno,0\n"))


ASKED = {"role": "user", "content": "why"}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED]},
        {"messages": [ASKED, {"role": "assistant", "content": "so"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "why"}]}]},
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "so"}]},
    ],
)
def test_a_chats_prompt_ends_with_the_question(source, record):
    opened = source("a.jsonl", json.dumps(record))
    assert holds_chats(opened)
    assert [chat.asked for chat in read_chats(opened)] == [[ASKED]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([ASKED], "put each conversation in an object"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "that is text"),
        ({"messages": [{"role": "system", "content": "so"}]}, "no message is the user's"),
    ],
)
def test_chats_that_are_refused(source, record, message):
    opened = source("a.jsonl", json.dumps(record))
    with pytest.raises(UsageError, match=message):
        _ = holds_chats(opened) and read_chats(opened)

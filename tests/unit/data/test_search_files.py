"""Queries, documents and qrels, as BEIR and TREC publish them."""

import json

import pytest

from halfproof.data import source as source_module
from halfproof.data.search.benchmark import judged_queries
from halfproof.data.search.folder import SearchFiles, with_folder_opened
from halfproof.data.search.qrels import read_qrels
from halfproof.data.search.texts import by_id, read_documents, read_queries
from halfproof.data.source import ReadOptions, Source, open_in_parts
from halfproof.errors import UsageError


@pytest.fixture
def opened(tmp_path):
    def open_text(text, name="data.txt", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return Source.open(tmp_path / name, ReadOptions(**options))

    return open_text


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.tsv", "query-id\tcorpus-id\tscore\n007\ta,b\t2\n007\t07\t0\n7\t7\t-1\n"),
        ("test.tsv", "007\ta,b\t2\n007\t07\t0\n7\t7\t-1\n"),
        ("qrels.txt", "007 0 a,b 2\n007 0 07 0\n7 0 7 -1\n"),
        ("qrels", "007  Q0\ta,b  2\n 007 Q0 07 0\n\n7 Q0 7 -1\n007 Q0 07 0\n"),
        ("qrels.dev.tsv", "007\t0\ta,b\t2\n007\t0\t07\t0\n7\t0\t7\t-1\n"),
        ("covid.txt", "007 4.5 a,b 2\n007 1 07 0\n7 0.5 7 -1\n"),
        ("a.csv", 'relevance,doc_id,query_id,iteration\n2.0,"a,b",007,0\n0,07,007,0\n-1,7,7,0\n'),
        (
            "test.jsonl",
            json_lines(
                {"query-id": "007", "corpus-id": "a,b", "score": 2},
                {"query-id": "007", "corpus-id": "07", "score": "0"},
                {"query-id": 7, "corpus-id": 7, "score": -1},
            ),
        ),
    ],
)
def test_each_form_of_qrels_gives_the_same_rows(opened, name, text):
    found = [(row.query, row.document, row.relevance) for row in read_qrels([opened(text, name)])]
    assert found == [("007", "a,b", 2), ("007", "07", 0), ("7", "7", -1)]


def test_an_id_in_beirs_qrels_may_hold_a_space(opened):
    text = "query-id\tcorpus-id\tscore\nq1\tSeven wonders\t1\nq2\tNew York\t1\n"
    assert [row.document for row in read_qrels([opened(text, "test.tsv")])] == [
        "Seven wonders",
        "New York",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 a 1\n1 0 b high\n2 0 a 1\n", "line 2: the relevance 'high' is not a number"),
        ("1\ta\t1\n1\tb\tNaN\n", "line 2: the relevance 'NaN' is not a number"),
        ("1 0 a 1\n1 0 b\n2 0 a 1\n", "line 2: the relevance is missing"),
        ("1 0 a 1\n1 0 b c 1\n2 0 a 1\n", "line 2: there are 5 cells, not 4"),
        ("1 0 a 1\n2 0 a 1\n1 0 a 2\n", "line 3: .* relevance 2 here, but 1 at .*line 1"),
        ("1 Q0 a 1 9.5 bm25\n1 Q0 b 2 9.1 bm25\n", "line 1: this is a TREC run"),
        ("q1\td1\nq2\td2\n", "line 1: a row of qrels has 3 cells"),
        ("query-id\tcorpus-id\tweight\nq1\td1\t1\n", "line 1: which of .* is the relevance"),
        ('{"q1": {"d1": 1}, "q2": {"d2": 1}}', "line 1: the whole file is one JSON object"),
    ],
)
def test_malformed_qrels_are_refused_with_the_place_and_the_cause(opened, text, message):
    with pytest.raises(UsageError, match=message):
        read_qrels([opened(text)])


CORPUS = json_lines(
    {"_id": "007", "title": "Bond", "text": "A spy.", "metadata": {"url": "a long note on it"}},
    {"_id": 7, "title": "", "text": "A number.", "metadata": {"url": "one more long note here"}},
    {"_id": "t", "title": "Only a title", "text": ""},
    {"_id": "e", "title": None, "text": ""},
)


def test_a_title_goes_before_its_text(opened):
    found = read_documents(opened(CORPUS, "corpus.jsonl"), needs_ids=True)
    assert [(each.id, each.text) for each in found] == [
        ("007", "Bond A spy."),
        ("7", "A number."),
        ("t", "Only a title"),
        ("e", ""),
    ]
    assert read_documents(opened(CORPUS, "corpus.jsonl"), needs_ids=False) == found[:3]


def test_a_chosen_column_is_read_alone(opened):
    found = read_documents(opened(CORPUS, "corpus.jsonl", document_column="text"), needs_ids=False)
    assert [each.text for each in found] == ["A spy.", "A number."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("queries.tsv", "01\twhat is a spy\n2\tseven\n"),
        ("queries.csv", "query,qid\nwhat is a spy,01\nseven,2\n"),
        (
            "queries.jsonl",
            json_lines(
                {"_id": "01", "text": "what is a spy", "metadata": {"narrative": "all on spies"}},
                {"_id": "2", "text": "seven", "metadata": {"narrative": "all on that number"}},
            ),
        ),
    ],
)
def test_each_form_of_queries_gives_the_same(opened, name, text):
    found = read_queries(opened(text, name), needs_ids=True)
    assert [(each.id, each.text) for each in found] == [("01", "what is a spy"), ("2", "seven")]


def test_a_text_with_no_id_is_named_by_its_line(opened):
    found = read_documents(opened("one text\n\nanother text\n"), needs_ids=False)
    assert [each.name for each in found] == ["data.txt:1", "data.txt:3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one text\nanother text\n", "line 1: qrels name each document by its id"),
        ("1\tone text\n2\t\n3 a third\n4\tmore text\n", "line 3: '3 a third' is one cell"),
        (json_lines({"name": "a", "text": "x"}), "line 1: which of .* is the document's id"),
        (json_lines({"_id": "a", "text": "x"}, {"text": "y"}), "line 2: .* id is missing"),
        (json_lines({"_id": "a", "text": ["x", "y"]}), "line 1: the document is a list"),
        (
            json_lines({"_id": "a", "text": "x"}, {"_id": "a", "text": "y"}),
            "line 2: the id 'a' is also that of another text, at .*line 1",
        ),
    ],
)
def test_a_malformed_corpus_is_refused_with_the_place_and_the_cause(opened, text, message):
    with pytest.raises(UsageError, match=message):
        by_id(read_documents(opened(text), needs_ids=True))


def test_a_corpus_over_the_size_limit_is_read_in_parts(opened, monkeypatch):
    rows = [{"_id": f"d{at}", "title": "é", "text": f"text {at}"} for at in range(50)]
    whole = opened(json_lines(*rows) + "\n" * 300, "corpus.jsonl")
    monkeypatch.setattr(source_module, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(source_module, "_PART_BYTES", 100)
    parts = list(open_in_parts(whole.path, ReadOptions()))
    assert len(parts) > 10
    found = [each for part in parts for each in read_documents(part, needs_ids=True)]
    assert found == read_documents(whole, needs_ids=True)


@pytest.fixture
def joined(opened):
    def join(query_ids, document_ids, qrels):
        def texts(ids):
            rows = [{"_id": name, "text": f"text of {name}"} for name in ids.split()]
            return by_id(read_documents(opened(json_lines(*rows), "a.jsonl"), needs_ids=True))

        notes = []
        rows = read_qrels([opened(qrels, "qrels.txt")])
        return judged_queries(texts(query_ids), texts(document_ids), rows, notes), notes

    return join


def test_only_judged_queries_are_kept_and_only_grades_above_0_are_relevant(joined):
    queries, notes = joined("q1 q2 q3", "a b c", "q3 0 a 0\nq1 0 c 2\nq1 0 a -2\nq1 0 b 1\n")
    assert [(each.text.id, each.relevant) for each in queries] == [("q1", {2: 2, 1: 1}), ("q3", {})]
    assert notes == ["1 of 3 queries are not in the qrels, and are left out."]


def test_ids_that_match_nothing_are_counted(joined):
    qrels = "q1 0 a 1\nq1 0 7 3\nq1 0 z 0\nq9 0 a 1\nq9 0 y 1\n"
    (query,), (of_queries, of_documents) = joined("q1", "a 007", qrels)
    assert (query.relevant, query.missing) == ({0: 1}, [3])
    assert of_queries.startswith("1 of 2 query ids in the qrels match no query, such as 'q9' (")
    assert of_documents.startswith("2 of 3 document ids in the qrels match no document")
    assert of_documents.endswith("line 2). Ids are compared as text, so that is not '007'.")


@pytest.mark.parametrize(("qrels", "noun"), [("a 0 q1 1\n", "query"), ("q1 0 z 1\n", "document")])
def test_qrels_that_match_nothing_are_refused(joined, qrels, noun):
    with pytest.raises(UsageError, match=f"No {noun} has any of the ids in the qrels.*line 1"):
        joined("q1", "a b", qrels)


def test_a_query_searches_the_document_with_its_id_only_if_that_is_relevant(joined):
    queries, notes = joined("1 2 4", "1 2 3", "1 0 3 1\n2 0 2 1\n4 0 1 1\n")
    assert [query.excluded for query in queries] == [0, None, None]
    assert notes[0].startswith("1 of 3 queries have a document's id")


def test_a_folder_gives_the_files_that_are_not_given(tmp_path):
    def files(documents=(), qrels=(), wants_qrels=True):
        return with_folder_opened(SearchFiles([tmp_path], documents, qrels), wants_qrels)

    queries, corpus = tmp_path / "queries.jsonl", tmp_path / "corpus.jsonl"
    test, train = tmp_path / "qrels" / "test.tsv", tmp_path / "qrels" / "train.tsv"
    queries.touch()
    with pytest.raises(UsageError, match=r"has no corpus\.jsonl"):
        files()
    assert files(documents=[queries]) == ([queries], [queries], [])
    test.parent.mkdir()
    for path in (corpus, test, test.with_name(".DS_Store")):
        path.touch()
    assert files() == ([queries], [corpus], [test])

    train.touch()
    with pytest.raises(UsageError, match=r"test\.tsv, train\.tsv\. Choose .* --qrels .*test\.tsv"):
        files()
    assert files(qrels=[train]).qrels == [train]
    assert not files(wants_qrels=False).qrels
    with pytest.raises(UsageError, match="cannot be pooled"):
        with_folder_opened(SearchFiles([queries, tmp_path], [], []), wants_qrels=True)

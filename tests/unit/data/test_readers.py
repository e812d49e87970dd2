"""The readers, on small files written here and on public ones."""

import re

import pytest

from halfproof.data import source as source_module
from halfproof.data.inputs import read_labelled_texts, read_texts
from halfproof.data.source import ReadOptions, Source
from halfproof.data.tagging.chunks import chunks
from halfproof.data.tagging.read import read_sentences
from halfproof.errors import UsageError

SENTENCES = [(["Ada", "ran"], ["B-PER", "O"]), (["#", "Oslo"], ["O", "B-LOC"])]
TEXTS = [("Warm soup, good bread", "1"), ('A "fresh" start', "0"), ("Never again", "0")]


@pytest.fixture
def opened(tmp_path):
    def write(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source.open(path, ReadOptions(**options))

    return write


def tagged(source):
    return [(sentence.tokens, sentence.tags) for sentence in read_sentences(source)]


def labelled(source):
    return [(text.text, text.label) for text in read_labelled_texts(source)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tabs", "Ada\tB-PER\nran\tO\n\n#\tO\nOslo\tB-LOC"),
        ("spaces", "Ada   B-PER\nran O\n \n\n# O\nOslo B-LOC\n"),
        ("mixed", "Ada\tB-PER\nran O\n\t\n# O\nOslo\tB-LOC\n"),
        ("old-mac", "Ada B-PER\rran O\r\r# O\rOslo B-LOC\r"),
        ("comments", "# newdoc\nAda B-PER\nran O\n\n# text = O\n# O\nOslo B-LOC\n"),
        ("tag-first", "B-PER\tAda\nO\tran\n\nO\t#\nB-LOC\tOslo\n"),
        ("title", "Some names\n\nAda B-PER\nran O\n\n# O\nOslo B-LOC\n"),
        ("title.tsv", "Some names\nAda\tB-PER\nran\tO\n\n#\tO\nOslo\tB-LOC\n"),
        ("numbered", "1\tAda\tB-PER\t-\n2\tran\tO\t-\n\n1\t#\tO\tx\n2\tOslo\tB-LOC\t-\n"),
        ("documents", "d 0 0 Ada B-PER\nd 0 1 ran O\n\ne 0 0 # O\ne 0 1 Oslo B-LOC\n"),
        (
            "2003",
            "-DOCSTART- -X- O O\nAda N B-NP B-PER\nran V B-VP O\n\n# # O O\nOslo N B-NP B-LOC",
        ),
        ("sheet.csv", "Names;\nTAG;Word\nB-PER;Ada\nO;ran\n;\nO;#\nB-LOC;Oslo\n"),
        ("ids.csv", "Sentence #,Word,Tag\nS 1,Ada,B-PER\n,ran,O\nS 2,#,O\n,Oslo,B-LOC\n"),
        ("gaps.csv", "sent_id,word,tag\n1,Ada,B-PER\n,,\n1,ran,O\n2,#,O\n\n,Oslo,B-LOC\n"),
        ("docs.csv", "doc,sent,word,tag\na,0,Ada,B-PER\na,0,ran,O\nb,0,#,O\nb,0,Oslo,B-LOC\n"),
        ("windows.csv", "Ada,B-PER\r\r\nran,O\r\r\n\r\r\n#,O\r\r\nOslo,B-LOC\r\r\n"),
        ("position-last", "1 Ada PER-B x\n2 ran O x\n\n1 # O x\n2 Oslo LOC-B x\n"),
        ("genders", "Ada B-PER N-S\nran O V-S\n\n# O X-U\nOslo B-LOC N-M\n"),
        ("padded.txt", "Ada, B-PER\nran, O\n\n#, O\nOslo, B-LOC\n"),
        (
            "json.txt",
            '{"tokens": ["Ada", "ran"], "ner_tags": ["B-PER", "O"]}\n\n'
            '{"id": 2, "Tags": ["O", "B-LOC"], "Words": ["#", "Oslo"]}',
        ),
    ],
)
def test_tagged_layouts(opened, name, content):
    assert tagged(opened(name, content)) == SENTENCES


@pytest.mark.parametrize(
    "tags",
    ["I-X I-X B-X O", "B-X I-X B-X O", "B-X E-X S-X O", "B-X L-X U-X O"],
    ids=["iob1", "iob2", "bioes", "bilou"],
)
def test_tag_schemes_give_the_same_chunks(opened, tags):
    (sentence,) = read_sentences(opened("f", "".join(f"w {tag}\n" for tag in tags.split())))
    assert chunks(sentence.tags) == {(0, 2): "X", (2, 3): "X"}


@pytest.mark.parametrize("name", ["f.conllu", "f.txt"])
def test_conllu_leaves_out_ranges_and_empty_nodes(opened, name):
    rows = [("1-2", "Don't", "_"), ("1", "Do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    content = "# text = Don't\n" + "".join(
        f"{number}\t{form}\t_\t{tag}\tx{tag}\t_\t_\t_\t_\t_\n" for number, form, tag in rows
    )
    assert tagged(opened(name, content)) == [(["Do", "n't"], ["AUX", "PART"])]
    assert tagged(opened(name, content, tag_column="XPOS"))[0][1] == ["xAUX", "xPART"]


@pytest.mark.parametrize(
    "names",
    [
        "O, B-PER,B-LOC",
        "['O', 'PER-B', 'LOC-B']",
        '{"2": "B-LOC", "0": "O", "1": "B-PER"}',
        ("O", "B-PER", "B-LOC"),
    ],
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f", "Ada 1\nran 0\n\n# 0\nOslo 2\n"),
        ("tag-first", "1\tAda\n0\tran\n\n0\t#\n2\tOslo\n"),
        ("f.csv", "word,tag\nAda,1.0\nran,0.0\n,\n#,0.0\nOslo,2.0\n"),
        ("lines", "Ada ran\tLABEL_1 LABEL_0\n# Oslo\tLABEL_0 LABEL_2\n"),
        ("numpy.csv", "tokens,ner_tags\n['Ada' 'ran'],[1 0]\n['#' 'Oslo'],[0 2]\n"),
        ("f.json", '{"words":["Ada","ran"],"ner":[1,0]}{"words":["#","Oslo"],"ner":[0,2]}'),
    ],
)
def test_ids_take_the_names_that_are_given(opened, name, content, names):
    assert tagged(opened(name, content, tag_names=names)) == SENTENCES


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("O,B-X", "line 2: --tag-names has no name for -100"),
        ("O,,B-X", "not a name for each id"),
        ("LABEL_0,LABEL_1", "not a name for each id"),
        ("['O', ", "not a name for each id"),
    ],
)
def test_names_that_do_not_fit(opened, names, message):
    with pytest.raises(UsageError, match=message):
        tagged(opened("f", "a 1\nb -100\n", tag_names=names))


def test_a_short_first_sentence_is_not_a_title(opened):
    found = tagged(opened("f", "Hi INTJ\n\nO INTJ\nI PRON\nsee VERB\n"))
    assert [tokens for tokens, _ in found] == [["Hi"], ["O", "I", "see"]]


def test_a_token_named_like_a_header_is_a_token(opened):
    assert tagged(opened("f", "word\tNOUN\nis\tAUX\n")) == [(["word", "is"], ["NOUN", "AUX"])]
    assert tagged(opened("f", "tag\tO\nis\tO\n")) == [(["tag", "is"], ["O", "O"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("raw.txt", 'Warm soup, good bread \t1\nA "fresh" start\t0\nNever again\t0\n'),
        ("first.tsv", '1\tWarm soup, good bread\n0\tA "fresh" start\n0\tNever again\n'),
        ("words.csv", 'Meinung;Note\nWarm soup, good bread;1\nA "fresh" start;0\nNever again;0'),
        ("title.txt", 'Meals\nWarm soup, good bread\t1\nA "fresh" start\t0\nNever again\t0'),
        (
            "pandas.csv",
            ',Text,LABEL\n0,"Warm soup, good bread",1.0\n1,"A ""fresh"" start",0\n2,Never again,0',
        ),
        (
            "excel.csv",
            'sep=;\nMeals;2024\nlabel;review\n1;Warm soup, good bread\n;\n0;A "fresh" start\n'
            "label;review\n0;Never again;\n",
        ),
        (
            "array.json",
            '[{"text": "Warm soup, good bread",\n "label": 1},\n'
            '{"label": "0", "text": "A \\"fresh\\" start"}, {"text": "Never again", "label": 0}]',
        ),
    ],
)
def test_labelled_layouts(opened, name, content):
    assert labelled(opened(name, content)) == TEXTS


def test_raw_quote_marks_swallow_no_rows(opened):
    texts = [('"It began well', "1"), ("in\x85the middle", "0"), ('and ended badly"', "0")]
    assert labelled(opened("f.txt", "".join(f"{t}\t{label}\n" for t, label in texts))) == texts


def test_a_quoted_text_may_span_lines(opened):
    first, second = read_labelled_texts(opened("f.tsv", 'text\tlabel\n"a\nb"\t1\nc\t0\n'))
    assert (first.text, second.line) == ("a\nb", 4)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("f.txt", "\ufeffOne,\r\n\r\ntwo.\r\n", ["One,\n\ntwo."]),
        ("f.jsonl", '{"text": "One"}\n{"text": ""}\n{"text": "two"}', ["One", "two"]),
        ("f.csv", 'text\n"One, too"\ntwo\n', ["One, too", "two"]),
        ("f.csv", "id,text\n1,One\n2,two\n", ["One", "two"]),
    ],
)
def test_texts(opened, name, content, expected):
    assert [text.text for text in read_texts(opened(name, content))] == expected


@pytest.mark.parametrize(
    ("read", "name", "content", "line", "option", "value", "first"),
    [
        (tagged, "f", "a B-X B-X\nb O I-X\n", 1, "tag_column", 2, (["a", "b"], ["B-X", "O"])),
        (tagged, "f", "a N x\nb V y\n", 1, "tag_column", "-2", (["a", "b"], ["N", "V"])),
        (tagged, "f", b"a O\n\xe9 O\n", 2, "encoding", "cp1252", (["a", "é"], ["O", "O"])),
        (tagged, "f", "a O\n".encode("utf-16"), 1, "encoding", "utf-16", (["a"], ["O"])),
        (tagged, "f", "a O\n".encode("utf-16-le"), 1, "encoding", "utf-16-le", (["a"], ["O"])),
        (tagged, "f", "a/O\nb/B-X\n", 1, "delimiter", "/", (["a", "b"], ["O", "B-X"])),
        (tagged, "f.json", "a O\n", 1, "format", "conll", (["a"], ["O"])),
        (tagged, "f.json", '\n{"w": ["a"], "tag": ["O"]}', 2, "token_column", "w", (["a"], ["O"])),
        (labelled, "f.csv", "text,review,label\na,b,1\n", 1, "text_column", "review", ("b", "1")),
        (labelled, "f.csv", "id,label\n1,yes\n2,no\n", 1, "text_column", "id", ("1", "yes")),
        (labelled, "f.csv", "id,text,stars\n1,a,5\n", 1, "label_column", "stars", ("a", "5")),
        (labelled, "f.csv", "Satz,Y\nso so,a\nno no,a\n", 1, "label_column", "Y", ("so so", "a")),
        (labelled, "f.csv", "so, so;1\nno, no;0\n", 1, "delimiter", ";", ("so, so", "1")),
    ],
)  # fmt: skip
def test_an_ambiguity_names_the_option_that_settles_it(
    opened, read, name, content, line, option, value, first
):
    flag = "--" + option.replace("_", "-")
    with pytest.raises(UsageError, match=f"{re.escape(name)}, line {line}: .*{flag}"):
        read(opened(name, content))
    assert read(opened(name, content, **{option: value}))[0] == first


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (tagged, "f", "a\tO\nb\tO\nc\n", "line 3: the file has 2 columns"),
        (tagged, "f", "a\nb\tO\nc\tO\n", "line 1: the file has 2 columns"),
        (tagged, "f", "a\tO\nb\tO\nI\n", "line 3: the file has 2 columns"),
        (tagged, "f", "a O\nb B-X\nc 0\n", "line 3: '0' is not a chunk tag"),
        (tagged, "f.csv", 'a,O\n",O\nb,O\n",O\n', "line 2: a quote mark runs on"),
        (tagged, "f", "# only = a comment\n", "holds no examples"),
        (tagged, "f", " \n", "is empty"),
        (tagged, "f.jsonl", '{"tokens": ["a"], "tags": []}', "1 tokens, but 0 tags"),
        (tagged, "f.jsonl", '{"tokens": "a", "tags": ["O"]}', "the tokens must be a list"),
        (labelled, "f.jsonl", '{"text": "a", "label": 1}\n{"text"', "line 2: this is not valid"),
        (labelled, "f.jsonl", '{"text": "a", "label": 1, "label": 0}', "key 'label' twice"),
        (labelled, "f.jsonl", '{"text": "\\ud83d", "label": 1}', "surrogate"),
        pytest.param(labelled, "f.jsonl", '{"a":' + "[" * 10**5, "not valid JSON", id="deep"),
        (labelled, "f.csv", "text,label\na,1\nb, c,0\n", "line 3: there are 3 cells"),
        (labelled, "f.csv", 'text,label\na,1\n"b,0\nc,1\n', "line 3: cannot split"),
    ],
)
def test_damage_is_refused(opened, read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(opened(name, content))


def test_unreadable_and_oversized_files(opened, tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UsageError, match="Cannot read"):
            Source.open(path)
    with pytest.raises(UsageError, match="not a text encoding"):
        opened("f", "a O", encoding="klingon")
    monkeypatch.setattr(source_module, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(UsageError, match="over the limit of 1 MiB"):
        opened("f", b"a" * (2**20 + 1))


@pytest.mark.parametrize(
    ("name", "sentences", "tokens"),
    [
        ("conll_shapes/bioes.tsv", 8, 222),
        ("conll_shapes/blank_line_is_tab.conll", 8, 131),
        ("conll_shapes/comments_5col_hash_token.iob2", 8, 44),
        ("conll_shapes/crlf_spaces.conll", 8, 207),
        ("conll_shapes/docstart_4col_spaces_iob1.txt", 7, 149),
        ("conll_shapes/empty_token.conll", 8, 149),
        ("conll_shapes/hash_token.conll", 8, 128),
        ("conll_shapes/hashtag_token_first_col.conll", 8, 105),
        ("conll_shapes/multiword_range.conllu", 3, 65),
        ("uner_en_ewt/en_ewt-ud-dev.iob2", 2001, 25149),
        ("uner_en_ewt/en_ewt-ud-test.iob2", 2077, 25097),
        ("uner_en_pud/en_pud-ud-test.iob2", 1000, 21176),
        ("wnut17/emerging.dev.conll", 1009, 15733),
        ("wnut17/wnut17train.conll", 3394, 62730),
    ],
)
def test_public_column_files(shared_data, name, sentences, tokens):
    source = Source.open(shared_data / "data" / name)
    found = read_sentences(source)
    assert (len(found), sum(len(sentence.tokens) for sentence in found)) == (sentences, tokens)

    token_at, tag_at = {".iob2": (1, 2), ".conllu": (1, 3)}.get(source.path.suffix, (0, -1))
    lines = source.text.split("\n")
    for sentence in found:
        cells = [re.split("[\t ]", lines[line - 1]) for line in sentence.lines]
        assert sentence.tokens == [each[token_at] for each in cells]
        assert sentence.tags == [each[tag_at] for each in cells]


@pytest.mark.parametrize("site", ["amazon_cells", "imdb", "yelp"])
def test_uci_sentences(shared_data, site):
    source = Source.open(shared_data / f"data/uci_sentiment/{site}_labelled.txt")
    texts, labels = zip(*labelled(source), strict=True)
    assert (labels.count("0"), labels.count("1")) == (500, 500)
    assert "".join(texts).count('"') == source.text.count('"')


def test_alice(shared_data):
    (book,) = read_texts(Source.open(shared_data / "data/alice/11-0.txt"))
    assert not {"\r", "\ufeff"} & set(book.text)
    assert len(book.text.split()) > 29_000

"""Labelling the disagreements, and slices, from the command alone."""

import csv
import json

import pytest
from tiny_checkpoints import bert, texts, write

import halfproof as hp
from halfproof.cli import main
from halfproof.data.source import Source
from halfproof.data.to_label import KEY, read_given_labels, write_to_label

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

ROUNDED = """
import torch
import halfproof as hp

def prepare(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((8 * weight).round() / 8)
    return model.half()

rounded = hp.Candidate("rounded", "fp16", prepare)
"""


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return bert(tmp_path_factory.mktemp("classifier"), "ForSequenceClassification")


@pytest.fixture
def check(classifier, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rounded.py").write_text(ROUNDED)

    def run(*options):
        command = ["check", f"hf:{classifier}", "--only=accuracy", "--json", *options]
        status = main([*command, "--candidate=rounded.py:rounded"])
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out)["results"][0]

    return run


def targets_of(case):
    found = [label for batch in case.batches() for label in batch.targets.flatten().tolist()]
    return [label for _, label in sorted(zip(case.order, found, strict=True))]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_file_that_it_writes_is_read_back_as_labels(check, tmp_path):
    inputs = texts(300)
    write(tmp_path / "inputs.txt", inputs)
    first = check("--data=inputs.txt", "--to-label=todo.csv")
    rows = rows_of(tmp_path / "todo.csv")
    assert len(rows) > 1
    assert [row["text"] for row in rows] == [inputs[at] for at in first["to_label"]]

    # A spreadsheet may change the delimiter and the texts, and a labeller may stop early.
    filled = [f"{row[KEY]};#NAME?;B" for row in rows[1:]]
    write(tmp_path / "todo.csv", ["sep=;", f"{KEY};text;label", f"{rows[0][KEY]};x;", *filled])
    second = check("--data=inputs.txt", "--data=todo.csv")
    assert (second["examples"], second["to_label"]) == (300, first["to_label"][:1])
    assert "accuracy" in second["metrics"]

    assert "may hold labels" in check("--data=inputs.txt", "--to-label=todo.csv")
    assert "only the examples to label" in check("--data=todo.csv")


def test_an_empty_label_is_no_label(classifier, tmp_path):
    data = write(tmp_path / "some.csv", ["text,label", "w1 w2 w3,a", "w2 w3,", "w4 w5 w6 w7,1"])
    assert targets_of(hp.hub_case(classifier, data)) == [0, -1, 1]


def test_a_labelled_copy_in_another_file_is_not_a_second_example(classifier, tmp_path):
    inputs = write(tmp_path / "inputs.txt", ["w1 w2 w3", "w2 w3 w4", "w5 w6 w7"])
    labelled = write(tmp_path / "labelled.csv", ["text,label", "w2 w3 w4,b", "w7 w7 w7,a"])
    assert targets_of(hp.hub_case(classifier, [inputs, labelled])) == [-1, 1, -1, 0]


def test_labels_that_disagree_are_refused_and_unused_ones_are_counted(classifier, tmp_path):
    inputs = write(tmp_path / "inputs.txt", ["w1 w2 w3", "w2 w3 w4"])
    key = hp.hub_case(classifier, inputs).example_row(0)[KEY]
    stray = write(tmp_path / "stray.csv", [f"{KEY},label", f"{key},a", "ex-0,b"])
    assert "1 label went unused" in hp.hub_case(classifier, [inputs, stray]).notes[0]

    other = write(tmp_path / "other.csv", [f"{KEY},label", f"{key},b"])
    with pytest.raises(hp.UsageError, match=r"other.csv, line 2: the label is 'b', but the same"):
        hp.hub_case(classifier, [inputs, stray, other])


def test_a_text_stays_text_in_a_spreadsheet(tmp_path):
    path = tmp_path / "todo.csv"
    write_to_label(path, [{KEY: "ex-1", "text": '=1+1, "é"\nmore'}] * 2, None)
    assert rows_of(path) == [{KEY: "ex-1", "text": '\'=1+1, "é"\nmore', "label": ""}]
    assert read_given_labels(Source.open(path)) == []


@pytest.mark.parametrize("name", ["rows.csv", "one_line.json"])
def test_a_slice_column_names_each_example_and_is_not_its_label(classifier, tmp_path, name):
    rows = [
        {"text": text, "lang": lang}
        for text, lang in zip(texts(3), ["de", "fr", "de"], strict=True)
    ]
    lines = [rows] if "json" in name else ["text,lang", *(",".join(row.values()) for row in rows)]
    case = hp.hub_case(classifier, write(tmp_path / name, lines), slice_column="lang")
    assert (case.slices, targets_of(case)) == (["de", "fr", "de"], [-1] * 3)


@pytest.mark.parametrize(
    "row",
    [
        {"tokens": ["w1", "w2"], "tags": ["B-X", "O"]},
        {"text": "w1 w2", "spans": [{"start": 0, "end": 2, "label": "X"}]},
        {"tokens": ["w1", "w2"]},
        {"text": "w1 w2"},
    ],
)
def test_a_tagger_takes_slices_from_json(tmp_path, row):
    tagger = bert(tmp_path / "tagger", "ForTokenClassification", ("O", "B-X"))
    data = write(tmp_path / "rows.jsonl", [row | {"lang": "de"}, row | {"lang": 7}])
    assert hp.hub_case(tagger, data, slice_column="lang").slices == ["de", "7"]

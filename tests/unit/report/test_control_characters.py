"""Users' text never reaches a terminal, or a file that is printed in one, as control characters."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from documents import failing, save, scored

from halfproof.cli import main
from halfproof.text import printable

TEXT = "a\x1b[2J\x9b1m\r\x08\x7f\u202eb"
SHOWN = r"a\x1b[2J\x9b1m\r\x08\x7f\u202eb"
GEMM = {"op": "gemm", "label": f"粵{TEXT}", "m": 2, "n": 2, "k": 2}
RAW = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")

TRIALS = f"""
import warnings
from dataclasses import replace
TEXT = {TEXT!a}

def raising(*_):
    warnings.warn(TEXT)
    raise RuntimeError(TEXT)

blurs = torch.nn.Linear(2, 2, bias=False)
blurs.weight.data = torch.eye(2)
close_calls = [(torch.tensor([[0.999, 1.0], [1.0, 0.0]] * 25), torch.tensor([1, 0] * 25))]
task = hp.Classification(["a", TEXT])
labelled = hp.Case(TEXT, blurs, close_calls, task, example_text=lambda _: TEXT)
broken = torch.nn.Linear(2, 2)
broken.register_forward_hook(raising)

@on_cpu(labelled)
def test_labels(trial): trial.assert_accuracy()

@on_cpu(replace(labelled, model=broken))
def test_raising(trial): trial.assert_accuracy()

@on_cpu(replace(clock.case(2, 1), name=TEXT))
def test_speed(trial, benchmark): trial.assert_speedup(benchmark)
"""


@pytest.mark.parametrize("text", ["粵語\u3000ok", "می\u200cروم", "é\xa0🙂", r"C:\x1b"])
def test_ordinary_text_is_left_alone(text):
    assert printable(text) == text


def test_a_pytest_run_and_its_reports(gate, pytester):
    run = gate(TRIALS, "-rA", "--color=no", "-W", "default")
    assert (run.parseoutcomes()["failed"], run.parseoutcomes()["passed"]) == (2, 1)
    files = (pytester.path / "halfproof-report").glob("report.*")
    for text in (run.stdout.str(), *(f.read_bytes().decode().replace("\r\n", "") for f in files)):
        assert not RAW.search(text)
        assert "x1b" in text


@pytest.mark.parametrize(
    "words",
    [
        ["score", "tags.conll"],
        ["score", f"{TEXT}.conll"],
        ["ops", "sizes.yaml", "--list"],
        ["check", f"{TEXT}.py:case"],
        ["tune", f"{TEXT}.yaml"],
        ["report", "new.json", "-o", TEXT],
        ["compare", "old.json", "new.json"],
    ],
    ids=lambda words: words[0],
)
def test_every_command(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    Path("tags.conll").write_text("x B-a\x1b[2J B-a\x1b[2J\ny O O\n")
    Path("sizes.yaml").write_text(json.dumps([GEMM]))
    save(tmp_path / "old.json", [scored(case=TEXT)])
    save(tmp_path / "new.json", [failing(scored(case=TEXT), "accuracy")])
    main(words)
    printed = "".join(capsys.readouterr())
    assert not RAW.search(printed)
    assert r"a\x1b[2J" in printed


def test_json_keeps_the_exact_text(tmp_path, capsys):
    sizes = tmp_path / "sizes.yaml"
    sizes.write_text(json.dumps([GEMM]))
    main(["ops", str(sizes), "--list", "--json"])
    printed = capsys.readouterr().out
    assert not RAW.search(printed)
    assert json.loads(printed)[0]["label"] == GEMM["label"]


def test_an_unknown_argument(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "old", "new", TEXT])
    assert SHOWN in capsys.readouterr().err


def test_an_unexpected_exception_is_no_verdict(monkeypatch, capsys):
    monkeypatch.setattr("halfproof.cli.compare.run", Mock(side_effect=RuntimeError(TEXT)))
    assert main(["compare", "old", "new"]) == 2
    assert f"RuntimeError: {SHOWN}" in capsys.readouterr().err

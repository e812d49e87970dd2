"""The flags for work and memory, and the table of what changed."""

import json
import re

import pytest
import torch
from documents import MACHINE, failing, save, scored, timed
from torch import nn

import halfproof as hp
from halfproof.candidates.configuration import Configuration
from halfproof.check.speed import run_speed
from halfproof.cli import main

X = torch.randn(48, 64, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """No option changes its FP32 outputs."""

    def __init__(self, passes=1, scratch=0, spare=0, upcast=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 16)
        self.register_buffer("spare", torch.zeros(spare))
        self.passes, self.scratch, self.upcast = passes, scratch, upcast

    def forward(self, x):
        torch.empty(self.scratch)
        for _ in range(self.passes):
            hidden = None  # so that more passes hold no more memory
            hidden = self.first(x)
        if not self.upcast:
            return self.last(hidden)
        with torch.autocast("cpu", enabled=False):
            return self.last(hidden.float())


def rows_of(model, size=16):
    """An accuracy row, and a speed row that is skipped, as under xdist."""
    case = hp.Case("net", model, [(x, None) for x in X.split(size)], hp.Outputs())
    speed = run_speed(case, Configuration.of("bf16", threads=1), 1, budget=None)
    return [hp.check_accuracy(case, "bf16").to_dict(), speed.to_dict()]


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Compares each run with those before it. It returns the last one's comparison."""
    monkeypatch.chdir(tmp_path)

    def run(*runs, accept=None, **of_the_last):
        for day, rows in enumerate(runs, 1):
            more = of_the_last if day == len(runs) else {}
            file = save(
                tmp_path / f"runs/{day}.json", rows, run={"date": f"2027-01-0{day}"}, **more
            )
            if day == accept:
                assert main(["compare", "runs", file, "--accept"]) == 0
        capsys.readouterr()
        status = main(["compare", "runs", file, "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["flags"])
        return found | {"kinds": sorted(flag["kind"] for flag in found["flags"])}

    return run


@pytest.mark.parametrize(
    ("change", "kinds", "message"),
    [
        ({}, [], ""),
        ({"passes": 2}, ["work"], "the multiply-adds rose by 80%"),
        ({"scratch": 10**6}, ["memory"], r"the peak memory grew from \S+ kB to 4.0\d MB"),
        ({"spare": 250}, ["weights"], "the weights grew from 20.8 kB to 21.8 kB"),
        ({"upcast": True}, ["share"], "computed in bf16 fell from 100% to 80%"),
    ],
)
def test_each_count_is_flagged_once_with_no_clock(compare, change, kinds, message):
    found = compare(rows_of(Net()), rows_of(Net(**change)))
    assert found["kinds"] == kinds
    assert re.search(message, str(found["flags"]))
    (line,) = found["figures"]
    assert line["flagged"] == [kind.replace("memory", "peak") for kind in kinds]


def test_a_larger_batch_is_no_growth_but_larger_weights_are(compare):
    found = compare(rows_of(Net(), size=2), rows_of(Net(spare=250), size=48))
    assert found["kinds"] == ["weights"]
    assert "counted on other batches" in found["notes"][0]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layer = nn.Embedding(100, 16), nn.Linear(16, 16)

    def forward(self, ids):
        return (self.layer(self.embed(ids)) * (ids != 0)[..., None]).sum(1)


def test_more_padding_on_the_same_examples_is_more_work(compare):
    ids = torch.randint(1, 100, (48, 8), generator=torch.Generator().manual_seed(0))

    def rows(padding):
        case = hp.Case(
            "net", Pooled(), [(nn.functional.pad(ids, (0, padding)), None)], hp.Outputs()
        )
        return [hp.check_accuracy(case, "bf16").to_dict()]

    found = compare(rows(0), rows(8))
    assert found["kinds"] == ["work"]
    assert "rose by 100%" in str(found["flags"])


def test_an_accepted_change_is_the_new_baseline(compare):
    small, large = rows_of(Net()), rows_of(Net(passes=2, scratch=10**6))
    assert compare(small, large, large, accept=2)["kinds"] == []


def test_an_accepted_gain_is_flagged_when_it_is_lost(compare):
    small, large = rows_of(Net()), rows_of(Net(scratch=10**6))
    assert compare(large, small, large, accept=2)["kinds"] == ["memory"]


def test_other_batches_are_gone_by_once_they_are_accepted(compare):
    runs = rows_of(Net()), rows_of(Net(), size=8), rows_of(Net(passes=2), size=8)
    assert compare(*runs, accept=2)["kinds"] == ["work"]


def counted(row, work=1000, peak=4_000_000):
    counts = {"audit": {"multiply_adds": {"bf16": work}}, "workload": {"examples": 1, "digest": 7}}
    return row | counts | {"memory": {"weights_bytes": 1_000_000, "peak_bytes": peak}}


def test_each_thread_count_has_a_line_and_the_work_is_on_the_first(compare):
    rows = [counted(scored(), 500), *(counted(timed(threads=count)) for count in (2, 1))]
    first, second = compare(rows, rows)["figures"]
    assert (first["threads"], first["figures"]["work"]["after"]) == (1, 500)
    assert (second["threads"], {"work", "score"} & set(second["figures"])) == (2, set())


def test_growth_that_creeps_is_flagged(compare):
    nights = [[counted(timed(), peak=peak)] for peak in (100, 106, 112)]
    assert compare(*nights)["kinds"] == ["memory"]


def test_an_earlier_release_has_no_counts_until_a_good_run_adds_them(compare):
    earlier = [timed(memory={"peak_bytes": 1})]
    found = compare(earlier, [counted(timed())])
    assert found["kinds"] == []
    assert "since the baseline lacks them" in found["notes"][0]
    assert compare(earlier, [counted(timed())], [counted(timed(), 2000)])["kinds"] == ["work"]


def test_a_skipped_row_that_comes_and_goes_is_not_flagged(compare):
    skipped = failing(counted(timed()), "not-timed", "skipped")
    assert compare([scored(), skipped], [scored()])["kinds"] == []


def test_an_upgrade_shows_every_figure_and_the_versions_that_differ(tmp_path, capsys):
    def run(name, torch_version, runtime, f1, speedup, work, peak):
        sources = {"versions": {"torch": torch_version, "onnxruntime": runtime}}
        rows = [scored(f1, sources=sources), counted(timed(speedup), work, peak)]
        return save(tmp_path / name, rows, machine=MACHINE | {"versions": {"torch": torch_version}})

    old = run("old.json", "2.13.0", "1.20", 0.89, 1.6, 1_500_000, 4_000_000)
    new = run("new.json", "2.14.0", "1.21", 0.8895, 1.62, 1_400_000, 4_100_000)
    assert main(["compare", old, new]) == 0
    shown = capsys.readouterr().out
    assert "ner, BF16 onednn, 1 thread" in shown
    for text in (
        "F1 score 0.8900 to 0.8895",
        "1,600 to 1,620",
        "1.60x to 1.62x",
        "4 MB to 4.1 MB",
        "1.5 M to 1.4 M",
        "torch went from 2.13.0 to 2.14.0",
        "onnxruntime went from 1.20 to 1.21",
    ):
        assert shown.count(text) == 1, text
    assert max(map(len, shown.splitlines())) <= 100

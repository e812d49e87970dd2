"""The baseline over many nights: how it fills, freezes, is carried and is accepted."""

import json
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest
from documents import MACHINE, failing, gemm, save, scored, timed
from gates import SPEED, results

from halfproof.baselines.baseline import read_baseline
from halfproof.baselines.compare import compared
from halfproof.baselines.slowdowns import Bands
from halfproof.cli import main
from halfproof.record.files import load, to_json

ELSEWHERE = MACHINE | {"cpu": "Other CPU"}


class Nights:
    """Keeps every run, passing or not, and judges each against the last file or all of them."""

    def __init__(self, by_folder):
        self.folder, self.by_folder, self.count = Path("runs"), by_folder, 0
        self.folder.mkdir()

    @property
    def last(self):
        return self.folder / f"{self.count}.json"

    def store(self, *rows, **more):
        self.count += 1
        run = {"date": str(date(2027, 1, 1) + timedelta(self.count))}
        return save(self.last, list(rows), run=run, **more)

    def __call__(self, *rows, accept=False, **more):
        old = self.folder if self.by_folder else self.last
        baseline = self.count and read_baseline(old, "old")
        self.store(*rows, **more)
        if not baseline:
            return []
        run = compared(load(self.last), baseline, Bands(), accept=accept)
        self.last.write_text(to_json(run))
        self.comparison = run.comparison
        return [flag.kind for flag in self.comparison.flags]

    def settle(self, *rows, **more):
        assert [self(*rows, **more) for _ in range(5)] == [[]] * 5


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["file", "folder"])
def night(request):
    return Nights(request.param == "folder")


@pytest.fixture
def past():
    return Nights(by_folder=True)


def status(old, *rows):
    return main(["compare", str(old), save(Path("tonight.json"), list(rows))])


@pytest.mark.parametrize(("step", "first_flagged"), [(0.91, 2), (0.96, 5), (0.99, 13)])
def test_a_creeping_slowdown_is_flagged_and_stays_so(night, step, first_flagged):
    flags = [night(timed(2 * step**n)) for n in range(first_flagged + 3)]
    assert flags == [[]] * first_flagged + [["speed-up"]] * 3


def test_a_creeping_score_is_flagged(night):
    flags = [night(scored(0.89 - 0.0006 * n)) for n in range(8)]
    assert flags == [[]] * 6 + [["score"]] * 2


def test_the_baseline_is_the_median_of_the_first_five_nights(night):
    for ratio in (2.0, 2.1, 3.0, 1.9, 2.05, 4, 4, 4, 4, 4, 4):
        assert night(timed(ratio)) == []
    assert night(timed(1.86)) == []
    assert night(timed(1.83)) == ["speed-up"]
    assert "fell from 2.05x (1.99 to 2.11) to 1.83x" in night.comparison.flags[0].message
    assert "has 5 of them, starting on 2027-01-02." in " ".join(night.comparison.notes)


def test_what_a_run_carries_stops_growing(night):
    for _ in range(9):
        night(scored(), timed(), gemm(threads=2))
    assert [len(each.measurements) for each in load(night.last).baseline] == [3, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("other", "how"),
    [
        (scored(0.5), {}),  # flagged
        (scored(), {"complete": False}),
        (scored(), {"problems": ["a test raised."]}),
    ],
)
def test_a_night_that_did_not_pass_never_joins(night, other, how):
    night(timed(2), scored())
    for _ in range(4):
        night(timed(1.85), other, **how)
    assert night(timed(1.75), scored()) == ["speed-up"]


def test_a_new_row_gets_five_nights_of_its_own(night):
    night.settle(scored())
    for ratio in (2, 3, 3, 3):
        assert night(scored(), timed(ratio)) == []
    assert night(scored(), timed(2)) == ["speed-up"]


def test_a_new_metric_gets_five_nights_of_its_own(night):
    def by(name, error):
        score = {"fp32": 0, "value": error, "limit": 0.05, "higher_is_better": False}
        return scored(metrics={name: score})

    night.settle(by("old", 0.001))
    night.settle(by("new", 0.02))
    assert night(by("new", 0.04)) == ["score"]


def test_the_speedup_over_stock_is_carried_and_compared(night):
    def over_stock(ratio):
        return timed(mode="candidate", stock_speedup=timed(ratio)["speedup"])

    night.settle(timed(mode="candidate"))
    night.settle(over_stock(3))
    assert night(over_stock(2.8)) == []
    assert night(over_stock(2.5)) == ["speed-up"]
    assert "the speed-up over stock FP32 fell from 3.00x" in night.comparison.flags[0].message


def test_a_night_on_which_a_row_was_skipped_loses_nothing(night):
    night(scored(), gemm())
    night.settle(scored(), failing(gemm(), "over-budget", "skipped"))
    assert night(scored(), gemm(100)) == ["efficiency"]
    assert night(scored()) == ["vanished"]


def test_each_machine_keeps_its_own_speeds_and_they_share_their_scores(night):
    night.settle(scored(), timed(3), timed(3, threads=4))
    assert night(scored(0.88), timed(1.5), machine=ELSEWHERE) == ["score"]
    assert night(scored(), timed(1.5), machine=ELSEWHERE) == []
    assert "Speed is not judged across different hardware" in night.comparison.notes[0]
    assert "Speed was not compared" in load(night.last).unjudged[0]
    assert night(scored(), timed(1.2), machine=ELSEWHERE) == ["speed-up"]
    assert load(night.last).unjudged == ()
    assert night(scored(), timed(2), timed(3, threads=4)) == ["speed-up"]
    assert night(scored(), timed(3)) == ["vanished"]
    assert night(scored(), machine=ELSEWHERE) == ["vanished"] * 2


def test_a_fixed_failure_is_held_to_its_passing_nights(night):
    night.settle(failing(scored(0.5, waiver="being fixed"), "accuracy"))
    assert night(failing(scored(0.4, waiver="being fixed"), "accuracy")) == ["score"]
    assert night(scored()) == []
    assert night(scored(0.88)) == ["score"]


def test_other_data_is_no_excuse_and_is_named(night):
    def rows(f1, ratio, data, examples):
        return scored(f1, data_fingerprint=data), timed(ratio, examples=examples)

    night.settle(*rows(0.89, 2, "aa", 500))
    assert sorted(night(*rows(0.8, 1.5, "bb", 50))) == ["score", "speed-up"]
    assert list(night.comparison.changes) == [
        "the data fingerprint of ner went from aa to bb",
        "the number of examples in a timed pass of ner went from 500 to 50",
    ]
    night(*rows(0.89, 2, "bb", 50), accept=True)
    night(*rows(0.89, 2, "bb", 50))
    assert list(night.comparison.changes) == []


def test_accepting_starts_anew_only_the_rows_that_changed(night):
    night.settle(timed(2), timed(2, case="creeping"), scored(case="dropped"))
    assert night(timed(1.5), timed(1.85, case="creeping"), accept=True) == []
    assert [flag.kind for flag in night.comparison.accepted] == ["vanished", "speed-up"]
    assert night(timed(1.5), timed(1.85, case="creeping")) == []
    assert night(timed(1.3), timed(1.75, case="creeping")) == ["speed-up"] * 2


def test_a_gain_is_noted_and_is_held_once_accepted(night):
    night.settle(timed(2), scored(0.8))
    assert night(timed(3), scored(0.89)) == []
    assert "2 rows beat the baseline" in night.comparison.notes[-1]
    night(timed(3), scored(0.89), accept=True)
    assert night(timed(2), scored(0.8)) == ["score", "speed-up"]


def test_a_run_that_fails_cannot_accept(night):
    night.settle(timed(2), scored())
    assert night(timed(1.5), failing(scored(), "error"), accept=True) == ["new failure", "speed-up"]
    assert night(timed(1.5), scored()) == ["speed-up"]


def test_the_first_nights_may_be_deleted_from_a_folder(past):
    past.settle(timed(2))
    past(timed(1.85))
    past(timed(1.75))
    for number in range(1, 7):
        (past.folder / f"{number}.json").unlink()
    assert past(timed(1.75)) == ["speed-up"]


def test_a_folder_is_read_by_date_and_without_its_failed_runs(past):
    for _ in range(7):
        past.store(timed(1), failing(scored(), "error"))
    for ratio in (2.4, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1):  # by name, 10.json comes before 8.json
        past.store(timed(ratio), scored())
    Path(past.folder, "out.json").write_text('{"benchmarks": []}')
    assert [status(past.folder, timed(ratio), scored()) for ratio in (1.9, 1.7)] == [0, 1]


def test_a_folder_of_reports_counts_no_run_twice(past, capsys):
    for number, ratio in enumerate((3, 2, 2)):
        Path(f"reports/{number}").mkdir(parents=True)
        shutil.move(past.store(timed(ratio)), f"reports/{number}/results.json")
    for copy in range(3):
        shutil.copytree("reports/0", f"reports/copy-{copy}")
    assert status("reports", timed(2)) == 0
    assert "has 3 of them" in capsys.readouterr().out


def test_the_new_run_may_already_be_in_the_folder(past):
    past.store(timed(2))
    assert main(["compare", "runs", past.store(timed(1.7))]) == 1


def test_a_folder_with_no_run_that_passed_is_refused(past, capsys):
    assert status(past.folder, timed()) == 2
    past.store(failing(timed(), "slow"))
    assert status(past.folder, timed()) == 2
    assert capsys.readouterr().err.count("holds no earlier run that passed") == 2


def test_a_corrupt_baseline_inside_a_run_is_refused(capsys):
    nights = [{"run": {}, "machine": {}, "measurements": [{"name": "ner"}]}]
    assert status(save(Path("old.json"), [timed()], baseline=nights), timed()) == 2
    assert "old.json is corrupt: baseline[0].measurements[0]" in capsys.readouterr().err


def test_the_command_accepts_a_run_in_its_own_results(past, capsys):
    past.settle(timed(2))
    row = timed(1.5, placement={"core_gflops": 9})
    row["speedup"]["later"] = [1]
    new = past.store(row, later={"key": None})
    before = json.loads(Path(new).read_text())
    assert main(["compare", "runs", new, "--accept"]) == 0
    assert "Accepted, speed-up: " in capsys.readouterr().out
    assert before.items() < json.loads(Path(new).read_text()).items()
    assert [status(old, timed(r)) for old in ("runs", new) for r in (1.5, 1.3)] == [0, 1, 0, 1]


def test_the_command_leaves_a_run_that_fails_as_it_is(past):
    past.store(timed(2))
    new = Path(past.store(failing(timed(0.5), "slow")))
    before = new.read_text()
    assert (main(["compare", "runs", str(new), "--accept"]), new.read_text()) == (2, before)


def test_the_documented_workflow_catches_a_creep_until_it_is_accepted(gate, pytester):
    def run(seconds, *options):
        source = SPEED.format(f"clock.case(0.06, {seconds})")
        outcome = gate(source, "--halfproof-baseline=baseline.json", *options)
        if outcome.ret == 0:
            shutil.copy("halfproof-report/results.json", "baseline.json")
        return outcome.ret

    pytester.chdir()
    assert [run(seconds) for seconds in (0.03, 0.033, 0.036)] == [0, 0, 1]
    assert (run(0.036, "--halfproof-accept"), run(0.036)) == (0, 0)
    assert len(results(pytester)["baseline"]) == 1


def test_a_run_takes_a_folder_of_past_runs(gate, pytester):
    def run(seconds, name):
        options = "--halfproof-baseline=runs", f"--halfproof-report=runs/{name}"
        return gate(SPEED.format(f"clock.case(0.06, {seconds})"), *options).ret

    pytester.chdir()
    assert [run(0.06, "a"), run(0.03, "b"), run(0.036, "c")] == [1, 0, 1]
    assert "there is no run that passed in" in results(pytester, "runs/b")["notes"][0]

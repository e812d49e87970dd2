import json

import pytest
from documents import MACHINE, failing, gemm, save, scored, timed
from gates import HEALTHY, results
from processes import run_pytest

from halfproof.cli import main

ELSEWHERE = MACHINE | {"cpu": "Other CPU"}


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(old, new, **of_the_new_run):
        files = save(tmp_path / "old.json", old), save(tmp_path / "new.json", new, **of_the_new_run)
        status = main(["compare", *files, "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["flags"])
        return found | {"kinds": [flag["kind"] for flag in found["flags"]]}

    return run


def relu(seconds, ratio):
    rates = {"gflops": None, "efficiency": None, "speedup": timed(ratio)["speedup"]}
    return gemm(op="activation", threads=1, samples=[seconds] * 10) | rates


def perplexity(value):
    score = {"fp32": 30, "value": value, "limit": 0.3, "higher_is_better": False}
    return scored(metrics={"perplexity": score})


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        (scored(), scored(0.889), []),
        (scored(), scored(0.885), ["score"]),
        (scored(0.885), scored(), []),
        (perplexity(30), perplexity(30.2), ["score"]),
        (perplexity(30.2), perplexity(30), []),
        (timed(), timed(1.6 / 1.2), ["speed-up"]),
        (timed(), timed(1.6 * 0.92), []),  # inside the band
        (timed(reach=0.2), timed(1.6 / 1.2, reach=0.2), []),  # inside the intervals
        (timed(), timed(2.5), []),
        (timed(), timed(1.6 / 1.2, cut_short=True), []),
        (timed(cut_short=True), timed(1.6 / 1.2), []),
        (timed(4), timed(1, cut_short=True), ["throughput"]),
        (gemm(), gemm(90), ["efficiency"]),
        (gemm(), gemm(160), []),
        (gemm(), gemm(180, peak=400), []),  # the peak rose
        (gemm(), gemm(99, peak=110), []),  # the whole machine was slower
        (gemm(), gemm(90, peak=100), ["throughput"]),  # or the peak's own product is
        (gemm(threads=1), gemm(90, threads=1), ["efficiency"]),
        (gemm(threads=2), gemm(18, threads=2), []),
        (gemm(threads=2, device="cuda"), gemm(90, threads=2, device="cuda"), ["efficiency"]),
        (gemm(threads=2), failing(gemm(threads=2), "accuracy"), ["new failure"]),
        (relu(1, 2.0), relu(1.9, 1.05), ["speed-up"]),
        (relu(1, 2.0), relu(2, 2.0), ["throughput"]),
        (relu(1, 2.0), relu(1.9, 2.0), []),
        (timed(), timed(throughput={"value": 800}), ["throughput"]),
        (timed(), timed(throughput={"value": 820}), []),
        (timed(speedup=None), timed(speedup=None, throughput={"value": 160}), ["throughput"]),
        (timed(4), timed(1), ["speed-up", "throughput"]),
        (timed(4), timed(1, speedup={"value": 1}), ["throughput"]),  # too slow for an interval
        (scored(), perplexity(30), []),  # it is measured another way now
        (scored(), failing(scored(), "nonfinite"), ["new failure"]),
        (scored(), failing(scored(), "too-few-examples", "inconclusive"), ["new failure"]),
        (failing(scored(), "error"), failing(scored(), "error"), []),
        (failing(scored(), "error"), failing(scored(), "nonfinite"), ["new failure"]),
        (scored(), failing(scored(waiver="being fixed"), "error"), []),
        (timed(), failing(timed(), "noisy", "inconclusive"), []),
        (timed(), failing(timed(), "not-timed", "skipped"), ["no longer judged"]),
        (gemm(), failing(gemm(), "over-budget", "skipped"), []),
        (scored(), scored(case="renamed"), ["vanished"]),
        (timed(), timed(threads=2), ["vanished"]),
        (scored(), failing(scored(case="new"), "error"), ["new failure", "vanished"]),
    ],
)
def test_what_is_flagged(compare, old, new, flags):
    steady = scored(case="steady")  # so that there is always something to compare
    assert compare([old, steady], [new, steady])["kinds"] == flags


@pytest.mark.parametrize(("cut_short", "flags"), [(False, ["speed-up"] * 2), (True, [])])
def test_a_candidate_that_was_cut_short_shows_its_speedup_unflagged(compare, cut_short, flags):
    def row(speedup, **more):
        return timed(speedup, mode="candidate", stock_speedup=timed(speedup)["speedup"], **more)

    found = compare([row(1.6)], [row(1.2, cut_short=cut_short)])
    assert found["kinds"] == flags
    speedup = found["figures"][0]["figures"]["speedup"]
    assert (speedup["before"], speedup["after"]) == (1.6, 1.2)


def test_flags_that_the_table_cannot_show_come_first(compare):
    old = [scored(), timed(), scored(case="gone")]
    new = [scored(0.8), failing(timed(), "not-timed", "skipped")]
    assert compare(old, new)["kinds"] == ["no longer judged", "vanished", "score"]


def test_the_noise_bands_are_given_only_if_a_speed_was_compared(compare):
    untimed = [scored(), failing(timed(), "not-timed", "skipped")]
    assert "speed may fall" not in str(compare(untimed, untimed)["notes"])
    assert "speed may fall" in str(compare([timed()], [timed()])["notes"])


def test_a_fall_in_fp32_too_is_a_fall(compare):
    damaged = scored(metrics={"f1": {"fp32": 0.85, "value": 0.85, "drop": 0}})
    assert "f1 went from 0.8900 to 0.8500" in compare([scored()], [damaged])["flags"][0]["message"]


@pytest.mark.parametrize("name", ["MSE", "relative_error", "speedup"])
@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_users_metric_falls_in_its_own_direction(compare, name, higher_is_better):
    def row(value):
        score = {"fp32": 2e-6, "value": value, "drop": 2e-6 - value, "limit": 2e-8}
        return scored(metrics={name: score | {"higher_is_better": higher_is_better}})

    best, worst = (row(value) for value in sorted([2e-6, 3e-6], reverse=higher_is_better))
    assert compare([worst], [best])["kinds"] == []
    (flag,) = compare([best], [worst])["flags"]
    assert f"{name} went from {'3' if higher_is_better else '2'}.000e-06" in flag["message"]


def test_rows_with_one_key_pair_up_in_order(compare):
    assert compare([scored(), scored(0.5)], [scored(), scored(0.5)])["kinds"] == []
    assert compare([scored(), scored(0.5)], [scored()])["kinds"] == ["vanished"]


def test_other_hardware_is_judged_on_scores_alone(compare):
    old = [scored(), timed(), timed(threads=4), gemm()]
    new = [scored(0.88), failing(timed(0.8, threads=2), "slow"), gemm(20)]
    found = compare(old, new, machine=ELSEWHERE)
    assert found["kinds"] == ["score"]
    assert "not judged across different hardware: cpu went from Bench CPU to" in found["notes"][0]


def test_it_says_when_operators_were_not_compared(compare):
    rows = [gemm(threads=1), gemm(threads=2), gemm(threads=4), timed(threads=2)]
    assert "The speed of 2 operators was not compared" in compare(rows, rows)["notes"][0]
    assert "not compared" not in str(compare(rows[:1], rows[:1])["notes"])


@pytest.mark.slow
def test_the_suite_times_its_operators_on_one_thread(pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    files = [f"tests/perf/test_{name}_speed.py" for name in ("operator", "gelu")]
    listed = run_pytest("--collect-only", "-q", "-m", "bf16 and cpu", "--nightly", *files)
    assert listed.ret == 0
    assert {line[-5:] for line in listed.outlines if "::" in line} == {"u-1t]"}


@pytest.mark.parametrize(("stalls", "kinds"), [(12, ["efficiency"]), (13, [])])
def test_a_few_stalls_in_the_baseline_do_not_hide_a_fall_in_efficiency(compare, stalls, kinds):
    old = gemm(samples=[5.0] * stalls + [1.0] * (40 - stalls))
    assert compare([old], [gemm(100, samples=[1.8] * 10)])["kinds"] == kinds


def test_it_says_what_changed_around_the_run(compare):
    upgraded = MACHINE | {"versions": {"torch": "2.14.0"}}
    old, new = ([scored(data_fingerprint=digest)] for digest in ("aa", "bb"))
    assert compare(old, new, machine=upgraded, run={"commit": "c0ffee"})["changes"] == [
        "torch went from 2.13.0 to 2.14.0",
        "commit went from none to c0ffee",
        "the data fingerprint of ner went from aa to bb",
    ]


def test_a_broken_new_run_is_flagged(compare):
    found = compare([scored()], [scored()], complete=False, problems=["a test raised."])
    assert found["kinds"] == ["problem", "incomplete"]


def test_the_band_is_a_setting(compare, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.halfproof]\nnoise-band = 0.3\n")
    found = compare([timed()], [timed(1.6 / 1.2)])
    assert (found["kinds"], "fall by 30%" in found["notes"][-1]) == ([], True)


@pytest.mark.parametrize(("rate", "kinds"), [(700, []), (600, ["throughput"])])
def test_a_band_of_over_a_half_holds_for_throughput_too(compare, tmp_path, rate, kinds):
    (tmp_path / "pyproject.toml").write_text("[tool.halfproof]\nnoise-band = 0.6\n")
    assert compare([timed()], [timed(throughput={"value": rate})])["kinds"] == kinds


def test_a_baseline_fails_a_run_that_slowed_but_still_meets_its_limit(gate, pytester):
    gate(HEALTHY, "--halfproof-report=last")
    assert gate(HEALTHY, "--halfproof-baseline=last").ret == 0
    run = gate(HEALTHY.replace("0.015", "0.018"), "--halfproof-baseline=last/results.json")
    run.assert_outcomes(passed=2, deselected=4)
    run.stdout.fnmatch_lines(
        ["Flag, speed-up: *fell from 2.00x *", "*to 1.67x *", "The gate fails. * has 1 flag."]
    )
    assert run.ret == 1
    for name in ("report.md", "report.html"):
        assert "fell from 2.00x" in (pytester.path / "halfproof-report" / name).read_text()


@pytest.mark.parametrize("baseline", ["halfproof-report", "halfproof-report/results.json"])
def test_a_run_refuses_to_replace_its_own_baseline(gate, pytester, baseline):
    gate(HEALTHY)
    before = results(pytester)
    run = gate(HEALTHY, f"--halfproof-baseline={baseline}")
    run.stderr.fnmatch_lines(["*is also the baseline*"])
    assert (run.ret, results(pytester)) == (2, before)


@pytest.mark.parametrize(("rows", "complete"), [([], True), ([scored()], False)])
def test_a_required_baseline_must_vouch_for_something(gate, pytester, rows, complete):
    baseline = save(pytester.path / "old.json", rows, complete=complete)
    run = gate(HEALTHY, f"--halfproof-baseline={baseline}", "--halfproof-require=baseline")
    assert run.ret == 2


def test_paths_may_start_at_the_home_folder(gate, pytester):
    gate(HEALTHY, "--halfproof-report=~/last")
    assert results(pytester, "last")["complete"]
    assert gate(HEALTHY.replace("0.015", "0.018"), "--halfproof-baseline=~/last").ret == 1


def test_cases_of_one_name_pair_up_in_whatever_order_they_finish(compare):
    rows = [scored(0.89, data_fingerprint="aa"), scored(0.5, data_fingerprint="bb")]
    found = compare(rows, rows[::-1])
    assert (found["kinds"], found["changes"]) == ([], [])


def test_a_missing_baseline_is_reported_and_can_be_required(gate, pytester):
    assert gate(HEALTHY, "--halfproof-baseline=gone.json").ret == 0
    assert "The baseline is missing" in results(pytester)["notes"][0]
    assert gate(HEALTHY, "--halfproof-baseline=gone.json", "--halfproof-require=baseline").ret == 2


def test_a_corrupt_baseline_stops_the_run_before_any_work(gate, pytester):
    pytester.makefile(".json", old='{"schema": 1, "resu')
    run = gate(HEALTHY, "--halfproof-baseline=old.json")
    assert (run.ret, results(pytester)["results"]) == (2, [])
    run.stderr.fnmatch_lines(["*old.json is corrupt*"])


def test_an_empty_baseline_option_is_a_missing_baseline(gate, pytester):
    gate(HEALTHY, "--halfproof-baseline=")
    assert "The baseline is missing" in results(pytester)["notes"][0]


def test_rows_that_the_baseline_skipped_are_noted(compare):
    found = compare([scored(), failing(timed(), "not-timed", "skipped")], [scored(), timed(1)])
    assert (
        "The baseline has no verdict on 1 row of the 2 that the new run judged." in found["notes"]
    )


def test_a_run_is_not_compared_with_a_copy_of_itself(tmp_path, capsys):
    run = {"date": "2027-01-02T02:00:00+00:00"}
    old, new = (save(tmp_path / name, [scored()], run=run) for name in ("old.json", "new.json"))
    assert main(["compare", old, new]) == 2
    assert "hold the same run" in capsys.readouterr().err


def test_runs_given_the_wrong_way_round_are_noted(tmp_path, capsys):
    first, second = (
        save(tmp_path / f"{day}.json", [scored()], run={"date": f"2027-01-0{day}"})
        for day in (1, 2)
    )
    for files, noted in (((first, second), False), ((second, first), True)):
        main(["compare", *files])
        assert ("is older than its baseline" in capsys.readouterr().out) == noted


@pytest.mark.slow
def test_an_untimed_operator_is_no_longer_judged_and_has_not_vanished(pytester):
    pytester.makefile(".yaml", ops="- {op: gemm, m: 8, n: 8, k: 8}")
    pytester.makepyfile(
        "import halfproof as hp\n"
        "@hp.parametrize(*hp.read_ops('ops.yaml'), precisions=['fp32'], devices=['cpu'])\n"
        "def test_speed(trial, benchmark): trial.assert_speedup(benchmark)"
    )
    run_pytest("--halfproof-report=last")
    run_pytest("--halfproof-baseline=last", "--benchmark-disable")
    (flag,) = results(pytester)["comparison"]["flags"]
    assert flag["kind"] == "no longer judged"

import json
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from gates import ACCURACY, HEALTHY, PREAMBLE, SPEED, causes, results
from processes import run_pytest
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[3]


def test_a_passing_run_prints_the_tables_and_writes_every_file(gate, pytester):
    run = gate(HEALTHY, "--benchmark-json=new/out.json", "--halfproof-require=bf16,cpu")
    run.assert_outcomes(passed=2, deselected=4)
    run.stdout.fnmatch_lines(
        [
            "CPU: *",
            "*torch *, oneDNN *",
            "plain_bf16, BF16 native autocast on cpu: *",
            "Accuracy * 0.897* pass",
            "*Native FP32*FP32*BF16*BF16/FP32*",
            "FPS (* 1666.67 * 1666.67 * 3333.33 * 2.00 * 2.00 to 2.00 * 1.2 * pass",
            "Verdicts: 2 pass.",
        ]
    )
    assert run.ret == 0
    assert (results(pytester)["schema"], results(pytester)["complete"]) == (1, True)
    assert "| FPS (" in (pytester.path / "halfproof-report/report.md").read_text()
    (row,) = json.loads((pytester.path / "new/out.json").read_text())["benchmarks"]
    assert row["stats"]["data"] == pytest.approx([0.015] * 10)
    assert row["extra_info"]["baseline_samples"] == pytest.approx([0.03] * 10)
    assert row["extra_info"]["speedup"]["lower"] == pytest.approx(2)
    assert row["extra_info"]["verdict"] == "pass"


def test_emulation_on_two_examples_is_not_ranked_against_a_full_pass(gate, pytester):
    source = SPEED.format("clock.case(0.03, 0.015)") + (
        "\n@pytest.fixture(autouse=True)\n"
        "def fake_clock(monkeypatch): clock.install(monkeypatch, native=False)\n"
    )
    run = gate(source, "-m", "fp32 or bf16", "--benchmark-json=out.json")
    run.assert_outcomes(passed=1, skipped=1, deselected=1)
    rows = json.loads((pytester.path / "out.json").read_text())["benchmarks"]
    assert {row["params"]["precision"]: row["group"] for row in rows} == {
        "fp32": "timed, 50 examples a pass",
        "bf16": "timed, 2 examples a pass",
    }


def test_the_gate_fails_when_bf16_stays_fp32(gate, pytester):
    gate(ACCURACY.format("specimen('autocast_disabled')")).assert_outcomes(failed=1, deselected=2)
    assert causes(pytester) == ["not-low-precision"]


def test_the_gate_fails_for_a_slower_candidate_and_keeps_its_timings(gate, pytester):
    run = gate(SPEED.format("clock.case(0.02, 0.03)"), "--benchmark-json=out.json")
    run.assert_outcomes(failed=1, deselected=2)
    run.stdout.fnmatch_lines(["*fail, slow: the speed-up is 0.67x*", "Reproduce:  pytest *"])
    (row,) = json.loads((pytester.path / "out.json").read_text())["benchmarks"]
    assert row["extra_info"]["cause"] == "slow"


def unwrapped(run):
    return " ".join(run.stdout.str().split())


@pytest.mark.slow
def test_the_suite_fails_for_damaged_weights(pytester):
    for part in ("models", "datasets", "tests/accuracy"):
        shutil.copytree(ROOT / part, pytester.path / part)
    shutil.copy(ROOT / "conftest.py", pytester.path)
    path = pytester.path / "models/weights/gru-ner.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["emit.weight"][:, :128] = 0
    save_file(weights, path)
    run = run_pytest("-m", "bf16", "-k", "gru-ner and onednn")
    assert (run.ret, causes(pytester)) == (1, ["accuracy"])
    assert re.search(r"FP32 itself has .* against a reference of 0\.8", unwrapped(run))


def test_inconclusive_fails_unless_allowed(gate):
    source = ACCURACY.format("specimen('plain_bf16', batches=1)")
    run = gate(source)
    run.assert_outcomes(failed=1, deselected=2)
    assert "examples; there are 250." in unwrapped(run)
    gate(source, "--halfproof-allow-inconclusive").assert_outcomes(xfailed=1, deselected=2)


def test_limits_can_be_replaced_from_the_command_line(gate, pytester):
    gate(HEALTHY, "--halfproof-max-drop=0.01%", "--halfproof-min-speedup=bf16,native=3")
    assert causes(pytester) == ["too-few-examples", "slow"]
    gate(HEALTHY, "--halfproof-min-speedup=onednn=3")
    assert causes(pytester) == [None, None]


@pytest.mark.parametrize(
    ("scope", "cause"), [("bf16, native", "slow"), ("bf16,natve", None), ("bf16,fp16", None)]
)
def test_a_speed_limits_scope_applies_or_is_noted(gate, pytester, scope, cause):
    gate(SPEED.format("clock.case(0.03, 0.015)"), f"--halfproof-min-speedup={scope}=3")
    assert causes(pytester) == [cause]
    notes = [f"--halfproof-min-speedup={scope}=3 matches no model's speed test in this run."]
    assert results(pytester)["notes"] == ([] if cause else notes)


def test_an_untimed_run_is_skipped_and_leaves_no_old_timings(gate, pytester):
    gate(HEALTHY, "--benchmark-json=out.json")
    run = gate(HEALTHY, "--benchmark-json=out.json", "--benchmark-disable")
    run.assert_outcomes(passed=1, skipped=1, deselected=4, warnings=0)
    assert causes(pytester) == [None, "not-timed"]
    assert json.loads((pytester.path / "out.json").read_text())["benchmarks"] == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--halfproof-require=bf16", "--benchmark-disable"], "*was skipped (not-timed)."),
        (["--halfproof-require=bf16", "--benchmark-skip"], "*test_speed* was skipped."),
        (["--halfproof-require=bf16,fp16"], "fp16 is required, but no test judged it."),
        (["--halfproof-require=bf16", "-k", "nothing"], "bf16 is required, but no test judged it."),
    ],
)
def test_require_fails_a_run_that_proved_too_little(gate, arguments, complaint):
    run = gate(HEALTHY, "-v", *arguments)
    assert run.ret == 1
    assert fnmatchcase(" ".join(run.stdout.str().split()), f"*{complaint}*")  # it may be wrapped


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import pytest, halfproof\npytest.importorskip('gone')\ndef test(trial): pass", 1),
        ("import pytest\npytest.importorskip('gone')\ndef test_unrelated(): pass", 0),
        (PREAMBLE + ACCURACY.format("specimen('plain_bf16')") + "    pytest.skip()", 1),
        (PREAMBLE + ACCURACY.format("specimen('plain_bf16'), backends=['ipex']"), 1),
        (PREAMBLE + ACCURACY.format("hp.read_ops('huge.yaml')[0]"), 0),
    ],
    ids=[
        "a whole file",
        "an unrelated file",
        "after a verdict",
        "a missing backend",
        "a huge GEMM",
    ],
)
def test_require_sees_a_skip_beside_tests_that_pass(gate, pytester, source, status):
    pytester.makepyfile(test_second=source)
    pytester.makefile(".yaml", huge="- {op: gemm, m: 60000, n: 60000, k: 60000}")
    assert gate(HEALTHY, "--halfproof-require=bf16").ret == status
    assert "".join(results(pytester)["problems"]).count("was skipped") == status


def test_a_test_that_breaks_before_its_verdict_is_in_the_report(gate, pytester):
    gate(
        ACCURACY.format("specimen('plain_bf16', batches=0)") + SPEED.format("clock.case(0.2, 0.1)")
    )
    (problem,) = results(pytester)["problems"]
    assert problem.endswith(
        "test_accuracy[plain_bf16-bf16-native-autocast-cpu] failed without a verdict."
    )


@pytest.mark.parametrize("stop", ["pytest.exit('enough')", "assert False"])
def test_a_run_that_stops_early_is_marked_incomplete(gate, pytester, stop):
    source = HEALTHY.replace("trial.assert_speedup(benchmark, 1.2)", stop)
    gate(source + "\n@pytest.mark.bf16\ndef test_last(): pass", "-x")
    assert (results(pytester)["complete"], causes(pytester)) == (False, [None])


def test_ids_and_markers(gate):
    source = ACCURACY.format("clock.case(1, 1), backends=None, modes=['autocast', 'cast']")
    run = gate(source, "--collect-only", "-q", "-m", "not fp16", "-p", "no:benchmark")
    assert [line.partition("[")[2][:-1] for line in run.outlines if "::" in line] == [
        "timed-fp32-native-cpu",
        "timed-fp32-onednn-cpu",
        "timed-bf16-native-autocast-cpu",
        "timed-bf16-onednn-cpu",
        "timed-bf16-native-cast-cpu",
    ]
    run = gate(source, "--collect-only", "-q", "--halfproof-backend=onednn")
    assert [line for line in run.outlines if "::" in line] == [
        "test_gate.py::test_accuracy[timed-bf16-onednn-cpu]"
    ]


def test_other_peoples_runs_see_nothing_of_it(pytester):
    pytester.makepyfile(
        "import sys\n"
        "def test_light():\n"
        "    assert 'halfproof.plugin' in sys.modules\n"
        "    assert not {'torch', 'sklearn', 'numpy', 'pydantic_core'} & set(sys.modules)\n"
    )
    run = pytester.runpytest_subprocess("-q")
    run.assert_outcomes(passed=1)
    assert "halfproof" not in run.stdout.str()
    assert not (pytester.path / "halfproof-report").exists()


def test_reports_and_verdicts_need_no_torch():
    imports = "import sys, halfproof.cli, halfproof.report.render, halfproof.tasks.judging"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True
    )

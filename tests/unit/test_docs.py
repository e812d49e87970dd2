"""The guides' examples, run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def run(command):
    program, *arguments = shlex.split(command)
    program = Path(sys.executable).with_name(program)
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_gating_your_own_model(pytester):
    pytester.makepyfile(test_digits="\n".join(blocks("your-model.md", "python")))
    gate, check = blocks("your-model.md", "sh")
    everything = run(f"{gate} --benchmark-disable -m 'not fp16 and not fp32 and not cuda'")
    assert "5 passed, 1 skipped" in everything.stdout, everything.stdout
    assert "Verdicts: 1 pass." in run(check).stdout


def test_the_tasks_with_no_labels_numbers_and_speech():
    names = {}
    exec(blocks("your-model.md", "python")[0], names)
    for test in ("test_with_no_labels", "test_regression", "test_transcription"):
        (block,) = (block for block in blocks("tasks.md", "python") if f"def {test}(" in block)
        exec(block, names)
        names[test]()


def test_a_training_loop(pytester):
    (loop,) = blocks("training.md", "python")
    faulty = loop.replace("scaler.unscale_(optimizer)", "pass")
    pytester.makepyfile(test_fit=loop, faulty=faulty)
    gate, check = blocks("training.md", "sh")[0].splitlines()
    assert "2 passed" in run(gate).stdout
    failed = run(check.replace("test_fit.py", "faulty.py"))
    assert failed.returncode == 1
    assert blocks("training.md", "text")[0].strip() in " ".join(failed.stdout.split())


def test_judging_what_you_ship(pytester):
    model = blocks("your-model.md", "python")[0]
    pytester.makepyfile(test_digits="\n".join([model, *blocks("shipping.md", "python")]))
    everything = run("pytest -m 'not cuda'")
    assert "5 passed" in everything.stdout, everything.stdout
    assert "Verdicts: 1 pass." in run(blocks("shipping.md", "sh")[0]).stdout


def test_from_a_failure_to_a_plan(pytester):
    model, shipping = blocks("diagnosis.md", "python")
    pytester.makepyfile(sensor=model, ship=model + shipping)
    diagnosed = run(blocks("diagnosis.md", "sh")[0] + " --only accuracy")
    assert diagnosed.returncode == 1
    shown = [line for line in blocks("diagnosis.md", "text")[0].splitlines() if "Keep" in line]
    assert shown[0] in diagnosed.stdout
    assert run("python ship.py").returncode == 0

"""The workflow in the guide to pull requests, run on a small repository."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

GUIDE = Path(__file__).parents[3] / "docs/guide/pull-requests.md"
MODEL = """
import torch

class Embedder(torch.nn.Linear):
    def forward(self, x):
        torch.empty({scratch})
        return {sign}super().forward(x)
"""
GATE = """
import torch, halfproof as hp
from embedder import Embedder

torch.manual_seed(0)
case = hp.Case("embedder", Embedder(32, 32), [(torch.randn(50, 32), None)], hp.Outputs())
once = hp.parametrize(case, backends=["native"], devices=["cpu"], threads=[1])

@once
def test_accuracy(trial):
    trial.assert_accuracy()

@once
def test_speed(trial, benchmark):
    trial.assert_speedup(benchmark)
"""
# It installs nothing, and notes what it was asked to.
PIP = 'pip() { cat "$3" >> "$INSTALLED"; }\n'


def commit(repository, files):
    for name, text in files.items():
        (repository / name).write_text(text)
    git = ["git", "-C", repository, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Change", "--no-gpg-sign"]:
        subprocess.run([*git, *command], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.mark.slow
def test_the_recipe_puts_what_changed_in_the_summary_and_fails(tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    # Both models have the same length, as a stale .pyc file would need.
    before, after = MODEL.format(scratch="10**0", sign="+"), MODEL.format(scratch="10**6", sign="-")
    commit(repository, {"embedder.py": before, "test_it.py": GATE, "requirements.txt": "old\n"})
    head = commit(repository, {"embedder.py": after, "requirements.txt": "new\n"})

    job = yaml.safe_load(re.search(r"```yaml\n(.*?)```", GUIDE.read_text(), re.S)[1])["jobs"][
        "gate"
    ]
    steps = [step for step in job["steps"] if "run" in step]
    summary, installed = tmp_path / "summary.md", tmp_path / "installed.txt"
    variables = os.environ | {
        "CI": "true",
        "GITHUB_SHA": head,
        "GITHUB_STEP_SUMMARY": str(summary),
        "INSTALLED": str(installed),
        "OPTION": re.search(r"\|\| '(.*)'", steps[1]["env"]["OPTION"])[1],  # with no label
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_ADDOPTS": f"{job['env']['PYTEST_ADDOPTS']} --benchmark-disable",
    }
    runs = [
        subprocess.run(["bash", "-ec", PIP + step["run"]], cwd=repository, env=variables)
        for step in steps
    ]

    assert [run.returncode for run in runs] == [0, 1]
    assert installed.read_text() == "old\nnew\n"
    shown = summary.read_text()
    assert shown.count("## halfproof") == 1
    assert "The comparison with the baseline has 2 flags." in shown
    assert re.search(r"\| 40 of 40 moved \(flagged\) \|.* kB to 4.0\d MB \(flagged\) \|", shown)
    assert re.search(rf"commit went from \w{{12}} to {head[:12]}\.", shown)

"""The guide's worked example, run as it is written."""

import re
from pathlib import Path

import pytest
from processes import run_pytest

GUIDE = (Path(__file__).parents[3] / "docs/guide/kernels.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.S)


def without_figures(text):
    """Its words and sizes. The errors may vary by CPU."""
    return re.sub(r"\d+\.\d+", "", " ".join(text.split()))


def fixed_example():
    before, after = (line[1:] for line in blocks("diff")[0].splitlines())
    return blocks("python")[0].replace(before, after)


def test_the_bug_is_found_and_the_fix_passes(capsys):
    for code, shown in zip([blocks("python")[0], fixed_example()], blocks("text"), strict=True):
        exec(code, {})
        assert without_figures(capsys.readouterr().out) == without_figures(shown)


@pytest.mark.slow
def test_the_gate(pytester):
    pytester.makepyfile(test_norm=fixed_example() + blocks("python")[1])
    run_pytest("-m", "cpu and bf16", "--benchmark-disable").assert_outcomes(passed=1, skipped=1)

"""The guide's examples, run as they are written."""

import json
import re
import shlex
from pathlib import Path

import pytest
from processes import run_command

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs" / "guide"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (GUIDE / page).read_text(), re.S)


def digits_case():
    """The code that the other pages go on from."""
    return blocks("first-gate.md", "python")[0]


def run(command):
    return run_command(*shlex.split(command))


def verdicts(output):
    """Each verdict in `output`, with its cause. The scores vary by CPU, so they are left out."""
    pattern = r"\): (pass|fail|inconclusive|skipped)\b(, [a-z-]+)?"
    return re.findall(pattern, " ".join(output.split()))


def assert_same_verdicts(output, shown):
    assert verdicts(shown)
    assert verdicts(output) == verdicts(shown), output


@pytest.mark.slow
def test_the_first_gate(pytester):
    pytester.makepyfile(test_digits="\n".join(blocks("first-gate.md", "python")))
    check, gate = blocks("first-gate.md", "sh")
    assert_same_verdicts(run(check).stdout, blocks("first-gate.md", "text")[0])
    everything = run(f"{gate} --benchmark-disable -m 'not fp16 and not fp32 and not cuda'")
    assert "3 passed, 1 skipped" in everything.stdout, everything.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("page", "first"), [("verdicts.md", 1), ("tasks.md", 0)])
def test_the_printed_results(page, first, capsys):
    """`first` passes over the example that is run as a command, which the plan's test covers."""
    exec("\n".join([digits_case(), *blocks(page, "python")[first:]]), {})
    assert_same_verdicts(capsys.readouterr().out, "".join(blocks(page, "text")[first:]))


@pytest.mark.slow
def test_few_labels_and_slices(capsys):
    page = "labels-and-slices.md"
    exec("\n".join(blocks(page, "python")), {})
    shown = [text for text in blocks(page, "text") if text.startswith(("intent", "forecast"))]
    assert_same_verdicts(capsys.readouterr().out, "".join(shown))


@pytest.mark.slow
def test_from_a_failure_to_a_plan(pytester):
    sensor = blocks("verdicts.md", "python")[0]
    pytester.makepyfile(sensor=sensor)
    diagnosed = run(blocks("plans.md", "sh")[0])
    assert diagnosed.returncode == 1
    failure = blocks("verdicts.md", "text")[0]
    diagnosis = blocks("plans.md", "text")[0]
    assert_same_verdicts(diagnosed.stdout, failure + diagnosis)
    assert diagnosis.splitlines()[0] in diagnosed.stdout
    assert json.loads(Path("plan.json").read_text()) == json.loads(blocks("plans.md", "json")[0])

    pytester.makepyfile(test_plan="\n".join([sensor, *blocks("plans.md", "python")]))
    gated = run("pytest -m 'not cuda'")
    assert "1 passed" in gated.stdout, gated.stdout


@pytest.mark.slow
def test_exports_and_quantised_models(pytester):
    pytester.makepyfile(test_digits="\n".join([digits_case(), *blocks("exports.md", "python")]))
    everything = run("pytest -m 'not cuda'")
    assert "4 passed" in everything.stdout, everything.stdout

    pytester.makepyfile(test_digits=digits_case())  # the files are exported by now
    for commands, shown in zip(
        blocks("exports.md", "sh"), blocks("exports.md", "text"), strict=False
    ):
        assert_same_verdicts(run(commands.splitlines()[-1]).stdout, shown)


@pytest.mark.slow
def test_a_training_loop(pytester):
    loop = blocks("training.md", "python")[0]
    pytester.makepyfile(test_fit=loop)
    assert "2 passed" in run("pytest test_fit.py").stdout

    pytester.makepyfile(test_fit=loop.replace("scaler.unscale_(optimizer)", "pass"))
    failed = run(blocks("training.md", "sh")[0])
    assert failed.returncode == 1
    assert_same_verdicts(failed.stdout, blocks("training.md", "text")[1])


@pytest.mark.slow
def test_a_lora_loop(pytester):
    pytest.importorskip("peft")
    pytester.makepyfile(lora=blocks("training.md", "python")[1])
    checked = run(blocks("training.md", "sh")[1])
    assert_same_verdicts(checked.stdout, blocks("training.md", "text")[3])


def anchors(page):
    """The anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)

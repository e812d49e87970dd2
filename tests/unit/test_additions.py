"""What ARCHITECTURE.md says can be added from outside the package, with public names alone."""

import inspect

import pytest
import torch
from gates import results
from specimens import SPECIMENS

import halfproof as hp

SPECIMEN = SPECIMENS["plain_bf16"]
CASE = hp.Case("plain", SPECIMEN.build, SPECIMEN.batches()[:4], hp.Classification())


def add_a_candidate():
    def traced_in_bf16(model):
        return torch.jit.trace(model.bfloat16(), CASE.data[0][0].bfloat16())

    return hp.check_accuracy(CASE, hp.Candidate("traced", "bf16", traced_in_bf16))


def add_a_precision():
    fp64 = hp.Precision("fp64", torch.float64)
    result = hp.check_accuracy(CASE, fp64, mode="cast")
    assert (result.precision, list(result.audit["multiply_adds"])) == ("fp64", ["float64"])
    claimed = hp.Candidate("unchanged", fp64, lambda model: model)
    assert hp.check_accuracy(CASE, claimed).cause == "not-low-precision"
    return result


@pytest.mark.parametrize("add", [add_a_candidate, add_a_precision])
def test_an_addition_takes_under_40_lines(add):
    result = add()
    assert (result.verdict, result.low_precision_share) == ("pass", 1)
    assert len(inspect.getsourcelines(add)[0]) < 40


def test_a_precision_of_the_users_own_is_a_mark_and_reaches_the_report(gate, pytester):
    source = """
@on_cpu(specimen("plain_bf16"), precisions=[hp.Precision("fp64", torch.float64)], modes=["cast"])
def test_it(trial):
    trial.assert_accuracy()
"""
    gate(source, "--strict-markers", "-m", "fp64").assert_outcomes(passed=1)
    assert results(pytester)["results"][0]["precision"] == "fp64"
    assert "FP64" in (pytester.path / "halfproof-report/report.md").read_text()

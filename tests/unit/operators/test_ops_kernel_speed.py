import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from clockwork import Clock
from processes import run_pytest

import halfproof as hp
from halfproof.cli import main
from halfproof.hardware.machine import describe_machine
from halfproof.record.document import new_document
from halfproof.report.render import terminal


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(
        "halfproof.operators.kernel.speed.caching_allocator", lambda _: nullcontext(())
    )
    return Clock().install(monkeypatch)


def vector(width):
    return (torch.randn(width),)


def taking(clock, forward, backward):
    """A function that doubles its input, and takes that many seconds each way."""

    def spend(seconds, tensor):
        clock.now += seconds
        return 2 * tensor

    class Double(torch.autograd.Function):
        pass

    Double.forward = staticmethod(lambda context, x: spend(forward, x))
    Double.backward = staticmethod(lambda context, dy: spend(backward, dy))
    return Double.apply


@pytest.fixture
def kernel(clock, monkeypatch):
    def compile(reference):
        torch._dynamo.utils.counters["stats"]["unique_graphs"] += 1
        return taking(clock, 0.02, 0.04)

    monkeypatch.setattr(torch, "compile", compile)
    mine, eager = taking(clock, 0.01, 0.03), taking(clock, 0.04, 0.08)
    return hp.Kernel("double", mine, eager, vector, {"width": [8]})


def test_it_is_timed_each_way_against_each_form_of_the_reference(kernel):
    result = hp.check_op(kernel, "bf16", timed=True)
    assert result.verdict == "pass"
    assert {name: each.value for name, each in result.speedups.items()} == pytest.approx(
        {
            "forward over eager": 4,
            "forward and backward over eager": 3,
            "forward over compiled": 2,
            "forward and backward over compiled": 1.5,
        }
    )
    assert (result.speedup.value, result.samples[0]) == pytest.approx((1.5, 0.01))
    assert "forward over eager 4.00x, " in str(result)
    shown = terminal(new_document(describe_machine(), [result], complete=True), each_operator=True)
    assert "Forward and backward over compiled" in shown


def test_the_limit_must_hold_in_every_benchmark(kernel):
    assert hp.check_op(kernel, "bf16", min_speedup=1.4)
    slow = hp.check_op(kernel, "bf16", min_speedup=1.8)
    assert slow.cause == "slow"
    assert "For forward and backward over compiled, the speed-up is 1.50x" in slow.reason
    assert hp.check_op(replace(kernel, backward=False), "bf16", min_speedup=1.8)
    assert hp.check_op(replace(kernel, timed_against=["eager"]), "bf16", min_speedup=2.5)


def test_a_limit_is_not_met_against_a_reference_that_does_not_compile(kernel, monkeypatch):
    def no_compiler(x):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda reference: no_compiler)
    shown = hp.check_op(kernel, "bf16", timed=True)
    assert shown.verdict == "pass"
    assert shown.warnings == ("the compiled reference is not timed: no C++ compiler",)
    assert hp.check_op(kernel, "bf16", min_speedup=1.1).cause == "unmeasured"
    assert hp.check_op(kernel, "bf16", min_speedup=9).cause == "slow"

    monkeypatch.setattr(torch, "compile", lambda reference: reference)  # as when it is disabled
    assert hp.check_op(kernel, "bf16", min_speedup=1.1).cause == "unmeasured"


def test_a_wrong_kernel_is_not_timed_and_an_emulated_one_is_not_judged(kernel, clock, monkeypatch):
    wrong = hp.check_op(replace(kernel, function=torch.neg), "bf16", timed=True)
    assert (wrong.cause, wrong.speedups) == ("accuracy", {})
    clock.install(monkeypatch, native=False)
    emulated = hp.check_op(kernel, "bf16", min_speedup=9)
    assert (emulated.cause, len(emulated.speedups)) == ("no-hardware", 4)


def test_a_kernel_that_works_in_place_is_timed_on_the_same_values_each_time(kernel, clock):
    seen = []

    def in_place(x):
        seen.append(x.abs().max().item())
        clock.now += 0.01
        return x.mul_(2)

    assert hp.check_op(replace(kernel, function=in_place, in_place=[0]), "bf16", timed=True)
    assert set(seen[-20:]) == {seen[0]}


@pytest.mark.slow
def test_a_kernel_may_be_its_reference_compiled(clock, monkeypatch):
    def reference(x):
        return 2 * x

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr("halfproof.hardware.device.clock", count(0, 0.125).__next__)
    kernel = hp.Kernel("double", torch.compile(reference), reference, vector, {"width": [8]})
    result = hp.check_op(kernel, "bf16", min_speedup=0.5)
    assert (result.verdict, len(result.speedups)) == ("pass", 4)


@pytest.mark.slow
def test_kernels_share_the_markers_and_the_report(pytester):
    pytester.makepyfile(
        """
        import torch, halfproof as hp

        def kernel(function):
            inputs = lambda width: (torch.randn(width),)
            return hp.Kernel("double", function, lambda x: 2 * x, inputs, {"width": 8})

        @hp.parametrize(kernel(lambda x: x.view(-1, 2).mul(2).flatten()), kernel(lambda x: x / 0))
        def test_accuracy(trial):
            trial.assert_accuracy()
        """
    )
    run = run_pytest("-m", "bf16 and cpu")
    run.stdout.fnmatch_lines(
        [
            "Reproduce:  hp.check_op(kernel.only({'width': 1}), 'bf16')",
            "Kernels * BF16 * 1 fail (nonfinite), 1 pass*",
        ]
    )
    folder = pytester.path / "halfproof-report"
    rows = json.loads((folder / "results.json").read_text())["results"]
    assert [(row["op"], row["case"]) for row in rows] == [
        ("kernel", "double"),
        ("kernel", "double #2"),
    ]
    assert "declined width=1: RuntimeError" in (folder / "report.html").read_text()
    assert main(["report", str(folder / "results.json"), "-o", "again"]) == 0
    assert "Kernels at BF16" in (pytester.path / "again/report.html").read_text()

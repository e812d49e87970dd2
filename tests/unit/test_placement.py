import os
import subprocess
import sys
import time
from dataclasses import replace
from itertools import chain, repeat
from statistics import median

import pytest
import torch
from clockwork import Clock

import halfproof as hp
from halfproof.kernels.build import library_problem
from halfproof.measure.isolation import state_preserved
from halfproof.measure.machine import is_native
from halfproof.ops.shapes import Gemm

RELU = replace(hp.ACTIVATIONS["relu"], shape=(4, 4))
GEMM = Gemm(m=8, n=8, k=8)


@pytest.fixture(params=["model", "activation", "product", "product alone"])
def timed(request, monkeypatch):
    if request.param == "product" and not is_native("bf16", torch.device("cpu")):
        pytest.skip("an emulated product is not timed")

    def check(threads):
        if request.param == "model":
            case = Clock().install(monkeypatch, probed=True).case(0.02, 0.01)
            return hp.check_speed(case, "bf16", threads=threads)
        op = RELU if request.param == "activation" else GEMM
        precision = "fp32" if request.param == "product alone" else "bf16"
        return hp.check_op(op, precision, timed=True, threads=threads)

    return check


@pytest.fixture
def readings(monkeypatch):
    """Zero is a ring that broke."""
    assert library_problem() is None
    values = chain([0, 0, 0, 0, 0, 900, 160, 150, 26, 170], repeat(0))
    monkeypatch.setattr(torch.ops.halfproof, "core_latency_ns", lambda: next(values))
    monkeypatch.setattr(torch.ops.halfproof, "core_gflops", iter([9, 50, 55, 110, 56]).__next__)


def test_a_row_has_the_median_of_the_readings_between_its_samples(timed, readings):
    assert timed(threads=2).to_dict()["placement"] == {"core_latency_ns": 160, "core_gflops": 55}


def test_one_thread_has_no_reading(timed, readings):
    assert timed(threads=1).placement is None


def test_without_a_compiler_it_is_timed_all_the_same(timed, readings, monkeypatch):
    monkeypatch.setattr("halfproof.measure.placement.library_problem", lambda: "there is none")
    result = timed(threads=2)
    assert result.placement is None
    assert len(result.samples) >= 10


def test_waiting_for_the_build_does_not_spend_a_products_budget(monkeypatch):
    def slow_build():
        monkeypatch.setattr("halfproof.ops.budget.perf_counter", lambda: time.perf_counter() + 99)
        return library_problem()

    monkeypatch.setattr("halfproof.measure.placement.library_problem", slow_build)
    assert len(hp.check_op(GEMM, "fp32", timed=True, threads=2).samples) >= 10


def first_reading(tries, **environment):
    script = (
        "import torch; from halfproof.kernels.build import library_problem; library_problem();"
        "torch.set_num_threads(2);"
        f"readings = (torch.ops.halfproof.core_latency_ns() for _ in range({tries}));"
        "print(next(filter(None, readings), 0))"
    )
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | environment, timeout=300))


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_two_threads_complete_the_ring():
    """On a busy machine they may have to wait long for both cores at once."""
    assert first_reading(20_000, OMP_WAIT_POLICY="active") > 0


def test_the_compiler_has_not_dropped_the_arithmetic():
    assert library_problem() is None
    assert 0 < torch.ops.halfproof.core_gflops() < 1000  # no core comes near that


def test_the_rate_does_not_depend_on_what_ran_before():
    """Or a model that gained a slow scalar step would look like a move of the cores."""
    assert library_problem() is None

    def after_a_rest_over_straight_after():
        time.sleep(0.003)
        return torch.ops.halfproof.core_gflops() / torch.ops.halfproof.core_gflops()

    with state_preserved(torch.device("cpu")):
        torch.set_num_threads(1)
        assert median(after_a_rest_over_straight_after() for _ in range(101)) > 0.75


def test_threads_that_never_run_together_give_no_reading_and_do_not_hang():
    assert first_reading(200, OMP_THREAD_LIMIT="1") == 0

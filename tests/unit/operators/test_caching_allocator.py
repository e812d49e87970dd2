"""Page faults are counted, so nothing here hangs on the clock."""

import resource
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import halfproof as hp
from halfproof.engine.build import library_problem
from halfproof.operators.caching_allocator import SOURCES, caching_allocator

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LARGE = 10 * 2**20  # 40 MiB in FP32, which glibc does not keep
RELU = replace(hp.ACTIVATIONS["relu"], shape=(4, 4))


def faults_in(call):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_a_timed_activation_does_not_fault_its_result_in_again():
    faults = []

    def relu(x):
        if x.numel() == LARGE:
            faults.append(faults_in(x.relu))
        return x.relu()

    hp.check_op(replace(RELU, function=relu, shape=(LARGE,)), "bf16", timed=True)
    assert sorted(faults)[len(faults) * 3 // 4] < 10  # even in huge pages it would take 20


def test_live_tensors_never_share_a_block_and_outlive_the_recycling():
    with caching_allocator(CPU):
        freed = torch.ones(2**16).data_ptr()
        kept = [torch.full((2**16,), float(number)) for number in range(40)]
    assert kept[0].data_ptr() == freed
    with caching_allocator(CPU):
        del kept[20:]
        others = [torch.full((2**16,), -1.0) for _ in range(40)]
    kept[0].resize_(2**17)
    assert [tensor[: 2**16].unique().item() for tensor in kept] == list(range(20))
    assert torch.cat(others).unique().item() == -1


def test_onednn_can_allocate_through_it():
    x, weight = torch.randn(8, 16, 32, 32), torch.randn(64, 16, 3, 3)
    expected = F.conv2d(x, weight)
    before = x.to_mkldnn()
    with caching_allocator(CPU):
        del before
        during = x.to_mkldnn()
        assert all(torch.equal(F.conv2d(x, weight), expected) for _ in range(3))
    assert torch.equal(during.to_dense(), x)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_it_holds_a_bounded_number_of_blocks_and_none_afterwards():
    def blocks_resident():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize() / (4 * LARGE)

    start = blocks_resident()
    with caching_allocator(CPU):
        for extra in range(30):
            torch.ones(LARGE + extra)
        assert blocks_resident() - start < 18
    assert blocks_resident() - start < 2


def test_without_a_compiler_it_is_timed_with_a_warning(monkeypatch):
    monkeypatch.setattr(
        "halfproof.operators.caching_allocator.library_problem", lambda _: "there is none"
    )
    result = hp.check_op(replace(RELU, rivals={"A copy": torch.clone}), "bf16", timed=True)
    assert result.warnings == ("page faults may outweigh its arithmetic, since there is none",)
    assert len(result.samples) >= 10


def test_waiting_for_the_build_does_not_spend_the_budget(monkeypatch):
    def slow_build(_):
        monkeypatch.setattr(
            "halfproof.operators.budget.perf_counter", lambda: time.perf_counter() + 99
        )
        return library_problem(SOURCES)

    monkeypatch.setattr("halfproof.operators.caching_allocator.library_problem", slow_build)
    assert len(hp.check_op(RELU, "bf16", timed=True).samples) >= 10


def test_a_timed_activation_meets_its_input_at_several_aligned_addresses():
    inputs = {}

    def relu(x):
        if x.shape == RELU.shape and x.dtype == torch.bfloat16:
            inputs[x.data_ptr()] = x
        return x.relu()

    op = replace(RELU, function=relu)
    hp.check_op(op, "bf16")
    checked = len(inputs)  # its accuracy is checked at that shape too, before it is timed
    inputs.clear()
    hp.check_op(op, "bf16", timed=True)
    assert len({address % 4096 for address in list(inputs)[checked:]}) == 8
    assert all(address % 64 == 0 and x.is_contiguous() for address, x in inputs.items())

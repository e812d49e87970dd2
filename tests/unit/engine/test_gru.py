import copy
import pickle
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from watching import audited

import halfproof as hp
from halfproof.engine.gru import FusedGRU

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)

needs_bf16_kernel = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported() or platform.machine() != "x86_64",
    reason="oneDNN has no BF16 micro-kernel on this CPU",
)


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    gru = nn.GRU(
        input_size=draw(st.sampled_from([1, 2, 7, 32, 33, 128, 131])),
        hidden_size=draw(st.sampled_from([1, 3, 16, 31, 32, 65, 128])),
        num_layers=draw(st.integers(1, 3)),
        bias=draw(st.booleans()),
        batch_first=draw(st.booleans()),
        bidirectional=draw(st.booleans()),
    ).eval()
    batch, steps = draw(st.sampled_from([1, 2, 3, 9, 64, 65, 150])), draw(st.integers(1, 12))
    x = torch.randn(*((batch, steps) if gru.batch_first else (steps, batch)), gru.input_size)
    hx = torch.randn(gru.num_layers * (1 + gru.bidirectional), batch, gru.hidden_size)
    lengths = torch.randint(1, steps + 1, (batch,))
    match draw(st.sampled_from(["dense", "unbatched", "packed", "packed and sorted"])):
        case "unbatched":
            x, hx = torch.randn(gru.input_size, steps).T, hx[:, 0]
        case "packed":
            x = pack_padded_sequence(x, lengths, gru.batch_first, enforce_sorted=False)
        case "packed and sorted":
            x = pack_padded_sequence(x, lengths.sort(descending=True).values, gru.batch_first)
    return gru, x, hx if draw(st.booleans()) else None, draw(st.integers(1, 5))


def assert_fused_matches_stock(problem, precision, tolerance):
    gru, x, hx, threads = problem
    fast, before = hp.optimize(gru, precision), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        found = fast(x, hx)
    finally:
        torch.set_num_threads(before)
    with torch.no_grad():
        expected = gru(x, hx)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, check_dtype=False)
    assert audited(fast, x, hx).share(precision) == 1


def test_the_fp32_kernel_builds_and_passes_its_self_check():
    assert FusedGRU.why_unavailable(torch.float32) is None


@seeded
@given(problems())
def test_fp32_matches_stock(problem):
    assert_fused_matches_stock(problem, "fp32", 1e-5)


@needs_bf16_kernel
@seeded
@given(problems())
def test_bf16_stays_near_stock(problem):
    assert_fused_matches_stock(problem, "bf16", 0.04)


def test_the_fused_operator_is_what_runs():
    fast = hp.optimize(nn.GRU(8, 8, 2), "fp32")
    with torch.profiler.profile() as profile:
        fast(torch.randn(3, 2, 8))
    names = [event.name for event in profile.events()]
    assert names.count("halfproof::gru") == 1
    assert "aten::gru" not in names


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_tiny_and_saturating_inputs_keep_their_relative_accuracy(scale):
    torch.manual_seed(0)
    gru, x = nn.GRU(1, 20, bias=False), scale * torch.randn(1, 50, 1)
    expected = copy.deepcopy(gru).double()(x.double())[0]
    found = hp.optimize(gru, "fp32")(x)[0].double()
    assert (found - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16_kernel)])
def test_a_nan_reaches_the_output_of_its_own_sequence_only(precision):
    x = torch.randn(4, 3, 5)
    x[1, 2, 0] = torch.nan
    gru = nn.GRU(5, 7)
    assert torch.equal(hp.optimize(gru, precision)(x)[0].isnan(), gru(x)[0].isnan())


def test_bad_shapes_raise_what_stock_raises():
    fast = hp.optimize(nn.GRU(4, 6), "fp32")
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        fast(torch.randn(3, 2, 5))
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        fast(torch.randn(3, 2, 4), torch.zeros(1, 9, 6))


def test_new_weights_are_packed_again_and_copies_work():
    old, new, x = nn.GRU(4, 6), nn.GRU(4, 6), torch.randn(3, 2, 4)
    fast = hp.optimize(old, "fp32")
    fast(x)
    copies = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast.load_state_dict(new.state_dict())
    torch.testing.assert_close(fast(x), new(x))
    for twin in copies:
        torch.testing.assert_close(twin(x), old(x))

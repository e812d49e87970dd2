"""Every way of casting an RNN to BF16 flattens its weights. The GPU is a stand-in."""

import pytest
import torch
from torch import nn
from torch.backends import cudnn
from torch.backends.cudnn import rnn

import halfproof as hp
from halfproof.candidates.native import Native
from halfproof.casting.ship import prepare_in


@pytest.fixture
def flattened(monkeypatch):
    """The dtype of each set of weights that PyTorch's own flatten_parameters hands to cuDNN."""
    dtypes = []

    def flatten(weights, *sizes):
        dtypes.append(weights[0].dtype)

    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(cudnn, "version", lambda: 91300)
    monkeypatch.setattr(cudnn, "is_acceptable", lambda x: x.dtype in cudnn.CUDNN_TENSOR_DTYPES)
    monkeypatch.setattr(rnn, "get_cudnn_mode", lambda mode: 3)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", flatten)
    return dtypes


def row_code(model, device="cuda"):
    case = hp.Case("model", model, [(torch.ones(1, 4), None)], hp.Outputs())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        return Native("bf16", "cast").built_for(case).code(device)


def by_the_row(model):
    exec(row_code(model), {"torch": torch, "model": model})


def by_a_plan(model):
    hp.Plan("bf16", "cast").apply(model, inplace=True)


def by_a_short_file(model):
    prepare_in(hp.Plan("bf16", "cast").to_python())(model)


def by_a_file_with_the_runtime(model):
    prepare_in(hp.Plan("bf16", "cast", keep_fp32=["0"]).to_python())(model)


def recurrent():
    return nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4))


@pytest.mark.parametrize(
    "cast", [by_the_row, by_a_plan, by_a_short_file, by_a_file_with_the_runtime]
)
def test_bf16_weights_are_flattened_and_pytorch_is_left_as_it_was(flattened, cast):
    accepted = set(cudnn.CUDNN_TENSOR_DTYPES)
    cast(recurrent())
    assert flattened[-1] == torch.bfloat16
    assert accepted == cudnn.CUDNN_TENSOR_DTYPES


def test_an_older_cudnn_is_not_given_bf16(flattened, monkeypatch):
    monkeypatch.setattr(cudnn, "version", lambda: 91200)
    by_a_plan(recurrent())
    assert set(flattened) == {torch.float32}


def test_the_code_is_only_the_cast_where_there_is_nothing_to_flatten():
    assert row_code(nn.Linear(4, 4)) == "model.bfloat16()"
    assert row_code(recurrent(), "cpu") == "model.bfloat16()"

"""An FP16 row says when FP32's activations pass 65,504, whatever its verdict."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import halfproof as hp


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def checked(first, precision="fp16"):
    torch.manual_seed(0)
    layers = OrderedDict(first=Applies(first), squash=nn.Tanh(), head=nn.Linear(8, 4))
    case = hp.Case("x", nn.Sequential(layers), [(torch.randn(30, 8), None)], hp.Outputs())
    return hp.check_accuracy(case, precision, mode="cast")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_pass_shows_what_fp16_could_not_hold(sign):
    result = checked(lambda x: sign * x.abs() * 4e4)
    assert (result.verdict, result.fp16_overflow.module) == ("pass", "first")
    assert 65504 < result.to_dict()["fp16_overflow"]["peak"] < 2e5
    assert f"the output of first reaches {result.fp16_overflow.peak:,.0f}" in str(result)


@pytest.mark.parametrize("mask", [-1e9, -3e38, -torch.inf])
def test_a_mask_is_no_activation(mask):
    assert checked(lambda x: x + (x < 0).float().mul(mask).nan_to_num().to(x)).fp16_overflow is None


def test_other_rows_say_nothing():
    assert checked(lambda x: x * 4e4, "bf16").fp16_overflow is None
    assert "65,504" not in str(checked(lambda x: x * 1e4))

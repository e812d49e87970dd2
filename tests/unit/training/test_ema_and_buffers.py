"""What a loop changes beside the weights that it steps, and steps that no `backward` precedes."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import DTYPES, autocast, batches, mlp
from torch import nn
from torch.optim.swa_utils import AveragedModel

import halfproof as hp


def steps(model, precision):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in batches(12):
        optimizer.zero_grad()
        with autocast(precision):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        yield


def cause_of(loop, precision):
    return hp.check_training(hp.Training("digits", loop), precision).cause


@pytest.mark.parametrize(
    ("is_low", "weight", "cause"),
    [(False, 0.01, None), (True, 0.01, "lost-updates"), (True, 1.0, None)],
)
def test_an_average_in_16_bits_never_moves_but_a_copy_keeps_up(is_low, weight, cause):
    def loop(precision):
        model = mlp()
        average = copy.deepcopy(model).to(DTYPES.get(precision) if is_low else None)
        for _ in steps(model, precision):
            for mean, now in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(now.data.to(mean.dtype), weight)

    assert cause_of(loop, "bf16") == cause


@pytest.mark.parametrize(("is_low", "cause"), [(False, None), (True, "lost-updates")])
def test_an_average_that_is_rebuilt_at_each_step_beside_a_frozen_copy(is_low, cause):
    def loop(precision):
        model = mlp()
        frozen = copy.deepcopy(model).to(DTYPES[precision])
        dtype = DTYPES[precision if is_low else "fp32"]
        average = [weight.detach().to(dtype, copy=True) for weight in model.parameters()]
        for _ in steps(model, precision):
            pairs = zip(average, model.parameters(), strict=True)
            average = [mean.float().lerp(now.data, 0.01).to(dtype) for mean, now in pairs]
        return frozen, average

    assert cause_of(loop, "bf16") == cause


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize(("is_low", "cause"), [(False, None), (True, "lost-updates")])
def test_an_averaged_model_that_stands_still_after_its_first_copy(first_step, is_low, cause):
    def loop(precision):
        model = mlp()
        average = AveragedModel(model, avg_fn=lambda mean, now, _: 0.999 * mean + 0.001 * now)
        average.to(DTYPES[precision if is_low else "fp32"])
        for step, _ in enumerate(steps(model, precision)):
            if step >= first_step:
                average.update_parameters(model)

    assert cause_of(loop, "bf16") == cause


class RunningMean(nn.Module):
    def __init__(self, dtype, momentum):
        super().__init__()
        self.mean, self.momentum = nn.Buffer(torch.ones(10, dtype=dtype)), momentum

    def forward(self, x):
        self.mean.copy_(self.mean.float().lerp(x.detach().float().mean(0), self.momentum))
        return x


@pytest.mark.parametrize(
    ("is_low", "momentum", "cause"),
    [(False, 0.001, None), (True, 0.1, None), (True, 0.001, "lost-updates")],
)
def test_running_statistics_must_keep_up(is_low, momentum, cause):
    def loop(precision):
        statistics = RunningMean(DTYPES[precision if is_low else "fp32"], momentum)
        list(steps(nn.Sequential(mlp(), statistics), precision))

    result = hp.check_training(hp.Training("digits", loop), "bf16")
    assert (result.cause, "buffers of 1.mean" in result.reason) == (cause, bool(cause))


def test_batch_norm_with_other_statistics_is_drift():
    def loop(precision):
        norm = nn.BatchNorm1d(10, momentum=0.1 if precision == "fp32" else 0.01)
        list(steps(nn.Sequential(mlp(), norm), precision))

    assert cause_of(loop, "bf16") == "drift"


@pytest.mark.parametrize(("start", "cause"), [(1.0, None), (-1e9, None), (6e4, "nonfinite")])
def test_a_buffer_that_overflows_fails_and_a_mask_does_not(start, cause):
    def loop(precision):
        model = mlp()
        model.peak = nn.Buffer(torch.tensor(start).to(DTYPES.get(precision)))
        for _ in steps(model, precision):
            model.peak *= 1.1

    assert cause_of(loop, "fp16") == cause


def by_autograd_grad(growth_interval, precision):
    model = mlp()
    optimizer = torch.optim.SGD(weights := list(model.parameters()), 0.05)
    scaler = torch.amp.GradScaler("cpu", 2.0**18, 2, 0.5, growth_interval, precision == "fp16")
    for x, y in batches(12):
        with autocast(precision):
            loss = F.cross_entropy(model(x), y)
        gradients = torch.autograd.grad(scaler.scale(loss), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(("precision", "interval"), [("bf16", 2000), ("fp16", 2000), ("fp16", 2)])
def test_gradients_from_autograd_grad(precision, interval):
    assert cause_of(partial(by_autograd_grad, interval), precision) is None

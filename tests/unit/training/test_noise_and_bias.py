"""Noise that rounding explains passes, and a systematic error fails even when it is smaller."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import DTYPES, autocast, batches, mlp, relu_mlp, train, training
from torch import nn

import halfproof as hp
from halfproof.training.allowance import JudgedError
from halfproof.training.errors import Error, Subject


def check(function, **limits):
    return hp.check_training(hp.Training("digits", function), "bf16", **limits)


def test_an_error_splits_into_bias_and_noise_and_adds_up_over_shards():
    expected, difference = torch.tensor([10.0, 0.0]), torch.tensor([-3.0, 4.0])
    error = Error.of(difference, expected)
    assert (error.size, error.bias, error.noise) == pytest.approx((0.5, 0.3, 0.4))
    assert (error.cosine, error.elements) == pytest.approx((-0.6, 1))
    assert Error.total(map(Error.of, difference.split(1), expected.split(1))) == error
    assert Error.of(difference, torch.zeros(2)).size == math.inf


def noisy(precision, **options):
    train(precision, relu_mlp, partial(torch.optim.AdamW, **{"lr": 1e-3, **options}), steps=30)


def test_relu_with_adam_passes_over_its_limit_unless_that_was_tightened():
    result = check(noisy)
    error = result.metrics["update_error"]
    assert (result.cause, 0.03 < error.value < error.limit) == (None, True)
    assert f"rounding explains at most {error.limit:.3g}" in result.reason

    strict = check(noisy, max_update_error=0.02)
    assert (strict.cause, strict.metrics["update_error"].limit) == ("drift", 0.02)


def test_a_bias_fails_though_noise_of_its_size_would_pass():
    result = check(lambda precision: noisy(precision, lr=1e-3 if precision == "fp32" else 0.93e-3))
    assert (result.cause, "times as long" in result.reason) == ("drift", True)


def test_noise_that_rounding_does_not_explain_fails():
    def loop(precision):
        def build():
            model = mlp()
            if precision != "fp32":
                model[0].weight.register_hook(lambda gradient: gradient * next(factors))
            return model

        spread = torch.randn(12, 32, 64, generator=torch.Generator().manual_seed(0))
        spread[0] = 0
        factors = iter(1 + 0.3 * spread)
        train(precision, build, partial(torch.optim.SGD, lr=0.1))

    result = check(loop)
    assert (result.cause, "rounding explains at most" in result.reason) == ("drift", True)


@pytest.mark.parametrize(("decay", "cause"), [(0.0, "lost-updates"), (0.6, "drift")])
def test_other_weight_decay_fails_under_noise_that_is_larger(decay, cause):
    result = check(lambda name: noisy(name, weight_decay=0.3 if name == "fp32" else decay))
    assert all(score.value < score.limit for score in result.metrics.values())
    assert (result.cause, "along the weights" in result.reason) == (cause, True)
    assert "than rounding explains, but has a fault that grows" in result.reason


def test_inputs_that_rounding_destroys_are_no_pass_though_the_control_agrees():
    def build():
        model = mlp()
        model[0].weight.data -= model[0].weight.data.mean(1, keepdim=True)
        model.register_forward_pre_hook(lambda _, x: x[0] + 200)
        return model

    result = hp.check_training(training(build, partial(torch.optim.SGD, lr=1e-6)), "bf16")
    assert (result.cause, "large offset" in result.reason) == ("chaotic", True)


class Rounding(torch.optim.Optimizer):
    """Sign descent, in steps that are too small for BF16 weights."""

    def __init__(self, parameters, how):
        super().__init__(parameters, {})
        self.how = how

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            wanted = weight.float() - 1.5e-4 * weight.grad.sign().float()
            wanted -= self.state[weight].get("excess", 0)
            if self.how == "stochastic" and weight.dtype == torch.bfloat16:
                bits = wanted.view(torch.int32)
                bits += torch.randint_like(bits, 2**16)  # from the generator that dropout uses
                bits &= -(2**16)
            weight.copy_(wanted)
            if self.how == "kahan":
                self.state[weight]["excess"] = (weight - wanted).to(weight.dtype)


@pytest.mark.parametrize(
    ("how", "cause"), [("kahan", None), ("stochastic", None), ("nearest", "lost-updates")]
)
def test_16_bit_weights_pass_if_no_part_of_a_step_is_lost(how, cause):
    def build():
        return mlp().insert(3, nn.Dropout(0.3))

    loop = training(build, partial(Rounding, how=how), low_weights=True)
    assert hp.check_training(loop, "bf16").cause == cause


def test_one_small_tensor_in_16_bits_that_never_moves():
    class Scaled(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.body, self.scale = mlp(), nn.Parameter(torch.ones(10, dtype=dtype))

        def forward(self, x):
            return self.body(x) * self.scale

    def loop(precision):
        model = Scaled(DTYPES[precision])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in batches(12):
            optimizer.zero_grad()
            with autocast(precision):
                F.cross_entropy(model(x), y).backward()
            optimizer.step()

    result = check(loop)
    assert (result.cause, "weights of scale:" in result.reason) == ("lost-updates", True)
    assert "it is 0 times as long" in result.reason
    assert "100% of the elements that moved in FP32" in result.reason


def test_a_scalar_whose_gradient_nearly_cancels_has_noise_and_no_bias():
    def judged(difference):
        error = Error.of(torch.tensor([difference]), torch.ones(1))
        subject = Subject("tensor_error", "first gradient", "shift")
        return JudgedError(subject, error, 0.25, control_size=0.3, control_bias=0.3)

    assert (judged(0.5).is_over, judged(1.0).is_over) == (False, True)


class Adapted(nn.Module):
    """LoRA. `down` has no gradient until `up` has taken a step."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return F.relu(self.base(x) + self.up(self.down(x)))


@pytest.mark.parametrize(("factor", "cause"), [(1, None), (2, "drift")])
def test_each_tensors_first_gradient_is_judged_though_adam_hides_its_scale(factor, cause):
    def loop(precision):
        def build():
            model = nn.Sequential(Adapted(), Adapted(), nn.Linear(64, 10))
            if precision != "fp32":
                model[0].down.weight.register_hook(lambda gradient: factor * gradient)
            return model

        train(precision, build, steps=20)

    result = check(loop)
    assert result.cause == cause
    assert ("The first gradient of 0.down.weight" in result.reason) == bool(cause)

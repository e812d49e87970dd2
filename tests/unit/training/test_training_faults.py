"""Each fault is found, and given its own name."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import autocast, batches, mlp, relu_mlp, train, training
from torch import nn

import halfproof as hp

GENTLE = partial(torch.optim.AdamW, lr=1e-5)


def check(function, precision="bf16", **limits):
    return hp.check_training(hp.Training("digits", function), precision, **limits)


class Overflowing(nn.Module):
    """Overflows FP16 in the calls that `when` picks: forwards, or only on the way back."""

    def __init__(self, when, forward=True):
        super().__init__()
        self.model, self.calls, self.when, self.in_forward = mlp(), 0, when, forward

    def forward(self, x):
        self.calls += 1
        y = self.model(x)
        if self.when(self.calls) and self.in_forward:
            return y * 1e6 / 1e6
        if self.when(self.calls) and y.dtype == torch.float16:
            y.register_hook(lambda gradient: gradient * torch.inf)
        return y


def overflowing(when, forward=True, **more):
    return training(partial(Overflowing, when, forward), **more)


@pytest.mark.parametrize(
    ("loop", "precision", "cause", "words"),
    [
        (training(scale=None, loss_weight=1e-5), "fp16", "underflow", "with a GradScaler"),
        (training(scale=2, loss_weight=1e-6), "fp16", "underflow", "Raise the scaler's"),
        (training(mlp, GENTLE, low_weights=True), "bf16", "lost-updates", "1.weight"),
        (training(unscale=False), "fp16", "clipped-before-unscaling", "unscale_"),
        (training(round_the_loop=True), "bf16", "stale-cache", "0.weight, 3.weight"),
        (training(scale=None, low_weights=True), "fp16", "zero-epsilon", "eps of 1e-08"),
        (overflowing(lambda n: n == 5, scale=None), "fp16", "nonfinite", "after step 5"),
        (overflowing(lambda n: n == 5), "fp16", "nonfinite", "loss of backward pass 5"),
        (overflowing(lambda n: True), "fp16", "collapsed-scaler", "12 of 12 steps"),
        (overflowing(lambda n: n > 9, False), "fp16", "collapsed-scaler", "3 of 12 steps"),
        (overflowing(lambda n: n % 3 == 2, False), "fp16", "collapsed-scaler", "4 of 12 steps"),
        (training(scale=2.0**40), "fp16", "collapsed-scaler", "Lower init_scale"),
    ],
)
def test_the_cause_and_its_fix(loop, precision, cause, words):
    result = hp.check_training(loop, precision)
    assert (result.verdict, result.cause) == ("fail", cause), result
    assert words in result.reason


def test_a_stale_cache_fails_even_where_a_short_run_hides_it():
    result = hp.check_training(training(mlp, GENTLE, round_the_loop=True), "bf16")
    assert all(score.value < score.limit for score in result.metrics.values())
    assert result.cause == "stale-cache"


class CompactRmsprop(torch.optim.Optimizer):
    def __init__(self, parameters, dtype):
        super().__init__(parameters, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            squares = 0.999 * self.state[weight].get("squares", torch.zeros(())).float()
            squares = squares + 0.001 * weight.grad**2
            self.state[weight]["squares"] = squares.to(self.dtype)
            weight -= 1e-5 * weight.grad / (squares.sqrt() + 1e-4)


def test_state_that_cannot_decay_fails_before_it_shows_in_the_updates():
    def loop(precision):
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        train(precision, mlp, partial(CompactRmsprop, dtype=dtype))

    result = check(loop)
    assert all(score.value < score.limit for score in result.metrics.values())
    assert result.cause == "stuck-state"
    assert "squares for 0.weight" in result.reason


def test_a_faint_gradient_that_underflows_is_not_taken_for_noise():
    class Faint(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.faint = mlp(), nn.Linear(64, 10, bias=False)

        def forward(self, x):
            return self.main(x) + 1e-6 * self.faint(x)

    result = hp.check_training(training(Faint, scale=None), "fp16")
    assert (result.cause, result.tensors[0].name) == ("underflow", "faint.weight")


def test_gradients_that_are_never_unscaled():
    def loop(precision):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 256, enabled=precision == "fp16")
        for x, y in batches(5):
            optimizer.zero_grad()
            with autocast(precision):
                scaler.scale(F.cross_entropy(model(x), y)).backward()
            optimizer.step()

    assert "never unscaled" in check(loop, "fp16").reason


def test_what_else_changes_with_the_precision_is_drift():
    def loop(precision):
        rate = 1e-3 if precision == "fp32" else 1.2e-3
        train(precision, mlp, partial(torch.optim.AdamW, lr=rate), scale=2.0**21)

    assert check(loop).cause == "drift"
    skipping = check(loop, "fp16")  # the twin then follows the skips, but not this rate
    assert (skipping.cause, skipping.skipped_steps > 0) == ("drift", True)
    assert check(loop, max_update_error=0.5, max_tensor_error=0.5)


def test_stopping_early_is_no_pass():
    result = check(lambda precision: train(precision, steps=12 if precision == "fp32" else 11))
    assert (result.cause, "11 steps" in result.reason) == ("drift", True)


def test_raising_in_low_precision_is_a_result():
    result = check(lambda precision: train({"fp32": "fp32"}[precision]))
    assert (result.cause, result.reason) == ("error", "the loop raised KeyError: 'bf16'")


def test_a_kernel_that_onednn_lacks_comes_with_a_way_round():
    def loop(precision):
        if precision != "fp32":
            raise RuntimeError("could not create a primitive descriptor for the LSTM forward")
        train(precision)

    result = check(loop)
    assert (result.cause, "mkldnn.flags(enabled=False)" in result.reason) == ("error", True)


class Fp32Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient.float() @ weight, gradient.float().T @ x.float()


class Partly(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.wide, self.head, self.how, self.calls = nn.Linear(64, 64), nn.Linear(64, 10), how, 0

    def forward(self, x):
        self.calls += 1
        if self.how == "the backward pass":
            return self.head(Fp32Backward.apply(x, self.wide.weight))
        is_low = torch.is_autocast_enabled("cpu") and self.how == "the last step" and self.calls < 6
        with torch.autocast("cpu", enabled=is_low):
            x = self.wide(x)
        return self.head(x)


@pytest.mark.parametrize("phase", ["the forward pass", "the backward pass", "the last step"])
def test_a_loop_that_is_only_partly_low(phase):
    result = hp.check_training(training(partial(Partly, phase)), "bf16")
    assert (result.cause, phase in result.reason) == ("not-low-precision", True)


def test_a_loop_that_ignores_its_argument_or_only_evaluates_in_it():
    def loop(precision):
        with torch.no_grad(), autocast(precision):
            mlp()(torch.ones(5000, 64))
        train("fp32")

    assert check(loop).cause == "not-low-precision"
    assert check(lambda name: train(name.replace("fp16", "bf16")), "fp16").cause == (
        "not-low-precision"
    )


def test_fp32_that_does_not_repeat_is_not_blamed_on_the_precision():
    generator = torch.Generator().manual_seed(0)

    def build():
        model = mlp()
        model.register_forward_pre_hook(lambda _, x: x[0] + torch.rand(64, generator=generator))
        return model

    assert hp.check_training(training(build), "bf16").cause == "nondeterministic"


def test_nor_is_chaos():
    reckless = partial(torch.optim.Adam, lr=0.3)
    result = hp.check_training(training(relu_mlp, reckless, steps=40), "bf16")
    assert (result.verdict, result.cause) == ("inconclusive", "chaotic")
    assert "A fault could hide in that" in result.reason


def test_one_step_proves_too_little():
    result = hp.check_training(training(mlp, partial(torch.optim.SGD, lr=0.1), steps=1), "bf16")
    assert (result.verdict, result.cause) == ("inconclusive", "too-few-steps")

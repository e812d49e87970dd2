from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import halfproof as hp

both = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def check(name, function, precision, **changes):
    """A stock activation, known faults and all, with another function in its place."""
    return hp.check_op(replace(hp.ACTIVATIONS[name], function=function, **changes), precision)


@both
@pytest.mark.parametrize("name", ["gelu", "gelu-tanh", "sigmoid", "tanh"])
def test_a_correctly_rounded_function_needs_no_excuse(name, precision):
    def rounded_once(x):
        return hp.ACTIVATIONS[name].reference(x.double().clamp(-1e60, 1e60)).to(x.dtype)

    result = check(name, rounded_once, precision, known=(), backward=False)
    assert (result.verdict, result.findings) == ("pass", ())
    assert result.errors["forward"].checked == 65_536
    assert 0.45 < result.errors["forward"].ulps < 0.501


@both
def test_a_relu_gradient_with_no_mask_is_caught(precision):
    class Unmasked(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.relu())
        backward = staticmethod(lambda context, dy: dy)

    result = check("relu", Unmasked.apply, precision)
    assert (result.cause, result.errors["forward"].ulps) == ("accuracy", 0)
    assert result.reason.startswith("backward is off by up to 2 ")


def test_the_tanh_gelu_passed_off_as_erf_is_caught_in_fp16():
    result = check("gelu", hp.ACTIVATIONS["gelu-tanh"].function, "fp16", backward=False)
    assert result.cause == "accuracy"
    assert result.errors["forward"].ulps > 50


@both
@pytest.mark.parametrize("name", ["gelu", "sigmoid", "tanh", "silu", "elu", "leaky-relu"])
def test_truncation_in_place_of_rounding_is_caught(name, precision):
    def truncated(x):
        wide = hp.ACTIVATIONS[name].function(x.float())
        near = wide.to(x.dtype)
        return torch.where(near.abs() > wide.abs(), near.nextafter(torch.zeros_like(near)), near)

    assert check(name, truncated, precision, backward=False).verdict == "fail"


@both
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.where(x > 0, x, 0), "not NaN on"),
        (lambda x: x.relu().clamp(max=torch.finfo(x.dtype).max), "x = inf"),
        (lambda x: torch.where(x.abs() < torch.finfo(x.dtype).tiny, 0, x).relu(), "e-"),
        (lambda x: x.relu() + (x == 3), "on 1 of the inputs, x = 3."),
    ],
)
def test_special_values_and_a_single_wrong_input_are_caught(function, words, precision):
    result = check("relu", function, precision, backward=False)
    assert result.verdict == "fail"
    assert words in result.reason


def test_a_finding_excuses_only_its_own_inputs_size_direction_and_precision():
    def cause(**changes):
        finding = hp.Finding("a bump", "forward", lambda x: (x >= 2) & (x <= 3), max_error=0.3)
        result = check("relu", bumped, "bf16", known=[replace(finding, **changes)])
        return result.cause, result.findings

    def bumped(x):
        return x.relu() + 0.25 * ((x >= 2) & (x <= 3)).to(x.dtype)

    described = "forward is off by up to 0.25 on 65 of the inputs, x = 2 to 3: a bump"
    assert cause() == (None, (described,))
    assert cause(where=lambda x: x < 3)[0] == "accuracy"
    for narrower in ({"max_error": 0.2}, {"direction": "backward"}, {"precisions": ["fp16"]}):
        assert cause(**narrower) == ("accuracy", ())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.float().relu(), "not-low-precision"),
        (lambda x: x.relu()[:5], "error"),
        (lambda x: x.detach().relu(), "error"),
        (lambda x: (x * x).sqrt() * (x > 0), "nonfinite"),
        (F.relu_, None),
    ],
)
def test_a_users_function(function, cause):
    assert hp.check_op(hp.Activation("mine", function, F.relu), "fp16").cause == cause


def test_a_broken_reference_is_the_users_to_fix():
    with pytest.raises(hp.UsageError, match="the reference fails in float64"):
        hp.check_op(hp.Activation("mine", F.relu, lambda x: x.nothing), "bf16")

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


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6),
        lambda x: x.softmax(-1),
        lambda x: x.cumsum(-1),
        lambda x: x.flip(-1),
        lambda x: F.glu(x),
        lambda x: x * torch.ones(64),
    ],
)
def test_a_function_that_is_not_element_wise_is_sent_to_kernel(reference):
    with pytest.raises(hp.UsageError, match=r"Check any other with hp\.Kernel"):
        hp.check_op(hp.Activation("mine", lambda x: x * torch.nan, reference), "bf16")


def test_comparing_nothing_is_inconclusive():
    def never_finite(x):
        return x * torch.nan

    excuse = hp.Finding("everything", "forward", lambda x: torch.ones_like(x, dtype=torch.bool))
    for reference, known in (never_finite, ()), (F.relu, [excuse]):
        op = hp.Activation("mine", never_finite, reference, known, backward=False)
        result = hp.check_op(op, "bf16")
        assert (result.verdict, result.cause) == ("inconclusive", "cannot-fail")


def test_a_dropped_tail_is_caught_in_either_direction():
    def whole_vectors(x):
        return torch.arange(len(x)) < len(x) // 32 * 32

    forward = check("relu", lambda x: x.relu().where(whole_vectors(x), 0), "bf16")
    assert forward.reason.startswith("at shape [1], forward is off")
    backward = check("relu", lambda x: x.where(whole_vectors(x), x.detach()).relu(), "bf16")
    assert backward.reason.startswith("at shape [1], backward is off")


@pytest.mark.parametrize("index", [(0, 0), (40, 17), (-1, -1)])
@pytest.mark.parametrize("wrong", [0, 100, torch.nan])
def test_one_wrong_element_at_the_given_shape_is_caught(index, wrong):
    def function(x):
        y = x.relu()
        if x.dim() == 2:
            y[index] = wrong
        return y

    assert check("relu", function, "fp16", backward=False).verdict == "pass"
    result = check("relu", function, "fp16", backward=False, shape=(96, 64))
    assert (result.verdict, result.reason[:18]) == ("fail", "at shape [96, 64],")


def test_an_odd_length_may_be_declined_but_not_the_given_shape():
    def in_pairs(x):
        return x.view(-1, 2).relu().view(x.shape)

    result = check("relu", in_pairs, "bf16")
    assert (result.verdict, len(result.declined)) == ("pass", 7)
    assert check("relu", in_pairs, "bf16", shape=(7, 9)).cause == "error"
    assert check("relu", lambda x: x.relu()[: len(x) // 2 * 2], "bf16").cause == "error"


def test_a_shape_over_the_budget_is_skipped():
    assert check("relu", F.relu, "bf16", shape=(10**6, 10**6)).cause == "over-budget"


def test_a_broken_reference_is_the_users_to_fix():
    with pytest.raises(hp.UsageError, match="the reference fails in float64"):
        hp.check_op(hp.Activation("mine", F.relu, lambda x: x.nothing), "bf16")

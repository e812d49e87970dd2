import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import halfproof as hp

both = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def fused(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def norm_inputs(rows, width):
    return torch.randn(rows, width), 1 + torch.randn(width) / 10


def matrix(rows, width):
    return (torch.randn(rows, width),)


NORM = hp.Kernel("norm", fused, rms_norm, norm_inputs, {"rows": 4, "width": 40})
ONE_SIZE = {"rows": [512], "width": [64]}


def check(function=fused, precision="bf16", **changes):
    return hp.check_op(replace(NORM, function=function, **changes), precision)


def on_a_matrix(function, reference, precision="bf16", **changes):
    return check(function, precision, reference=reference, inputs=matrix, **changes)


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        pass

    Function.forward = staticmethod(lambda context, x: forward(x))
    Function.backward = staticmethod(lambda context, dy: backward(dy))
    return Function.apply


def double(x):
    return 2 * x


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_kernel_passes_on_every_output_and_gradient(precision):
    state = torch.get_rng_state()
    result = check(precision=precision)
    assert (result.verdict, result.op, result.declined) == ("pass", "kernel", ())
    assert list(result.errors) == ["output", "gradient of input 0", "gradient of input 1"]
    assert all(0 < worst.ratio < 1.5 for worst in result.errors.values())
    assert torch.equal(torch.get_rng_state(), state)
    assert check(precision=precision).to_dict() == result.to_dict()


def test_sizes_go_round_tile_edges_and_a_list_takes_only_its_values():
    shapes = set()

    def noting(x, weight):
        shapes.add(x.shape)
        return fused(x, weight)

    assert check(noting, sizes={"rows": [6, 3], "width": 40})
    assert {rows for rows, _ in shapes} == {3, 6}
    assert {width for _, width in shapes} >= {1, 2, 7, 8, 9, 31, 32, 33, 39, 40, 41}
    assert (3, 1) in shapes


def test_a_failure_is_shrunk_and_its_line_reproduces_it():
    def dropping_the_tail(x, weight):
        y = fused(x, weight)
        return y * (torch.arange(len(weight)) < max(len(weight) // 16 * 16, 16))

    kernel = replace(NORM, function=dropping_the_tail)
    result = hp.check_op(kernel, "bf16")
    assert result.cause == "accuracy"
    assert result.reason.startswith("at rows=1, width=17, output has ")
    assert " at [0, 16], not " in result.reason
    again = eval(result.reproduce, {"hp": hp, "kernel": kernel})
    assert result.reason.startswith(again.reason)
    assert eval(result.reproduce, {"hp": hp, "kernel": NORM})


@both
def test_one_bad_row_among_thousands_is_seen(precision):
    def one_bad_row(x, weight):
        y = fused(x, weight)
        y[3000] *= 1.1
        return y

    kernel = replace(NORM, function=one_bad_row, backward=False).only({"rows": 4096})
    result = hp.check_op(kernel, precision)
    assert result.cause == "accuracy"
    assert " at [3000, " in result.reason


@both
def test_faults_that_only_other_values_show(precision):
    epsilon = check(lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5), precision)
    assert (epsilon.cause, "values times 0.003" in epsilon.reason) == ("accuracy", True)

    def unguarded(x):
        return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)

    sizes = {"rows": 16, "width": 256}
    overflow = on_a_matrix(unguarded, lambda x: x.softmax(-1), precision, sizes=sizes)
    assert (overflow.cause, "values times 30" in overflow.reason) == ("nonfinite", True)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_few_values_overflow_an_unguarded_exp_whatever_the_seed(sign):
    def unguarded(x):
        powers = (sign * x.float()).exp()
        return (powers / (1 + powers)).to(x.dtype)

    sizes = {"rows": [4], "width": [16]}
    for seed in range(5):
        result = on_a_matrix(unguarded, lambda x: (sign * x).sigmoid(), sizes=sizes, seed=seed)
        assert (result.cause, "values times 30" in result.reason) == ("nonfinite", True)


def test_a_small_scale_adds_no_outliers():
    def bounded(x):
        assert x.abs().max() <= 2
        return 2 * x

    def inputs(rows, width):
        return (2 * torch.rand(rows, width) - 1,)

    assert check(bounded, reference=double, inputs=inputs, scales=[2])


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_a_random_reference_is_refused(share):
    with pytest.raises(hp.UsageError, match="two calls of the reference differ"):
        on_a_matrix(lambda x: x + 0, lambda x: F.dropout(x, share), sizes=ONE_SIZE)


def test_wrong_indices_are_counted_where_the_reference_has_near_ties():
    def route(x):
        return x.softmax(-1).argmax(-1)

    def one_out(x):
        return x.argmax(-1) ^ 1

    def inputs(rows, width):
        return (torch.randn(rows, width) / 10,)

    options = {"reference": route, "inputs": inputs, "sizes": ONE_SIZE, "scales": ()}
    healthy = check(lambda x: x.argmax(-1), **options)
    assert (healthy.verdict, "% off" in healthy.reason) == ("pass", False)
    assert "output is wrong in 512 of its 512 values" in check(one_out, **options).reason


def test_fp8_inputs_are_passed_as_they_are():
    def inputs(rows, width):
        return torch.randn(rows, width).to(torch.float8_e4m3fn), torch.rand(rows, 1)

    def reference(weight, scale):
        return weight.to(scale.dtype) * scale

    def dequantise(weight, scale):
        assert weight.dtype == torch.float8_e4m3fn
        return (weight.float() * scale.float()).to(scale.dtype)

    result = check(dequantise, reference=reference, inputs=inputs)
    assert (result.verdict, result.declined, result.warnings) == ("pass", (), ())
    assert list(result.errors) == ["output", "gradient of input 1"]


def test_ignored_strides_are_caught_in_inputs_and_in_the_upstream_gradient():
    def as_if_dense(x):
        return 2 * x.as_strided(x.shape, (x.shape[1], 1))

    def ignoring_only_gaps_between_rows(x):
        return as_if_dense(x) if x.stride(1) == 1 else 2 * x

    assert "input 0 transposed" in on_a_matrix(as_if_dense, double).reason
    assert "input 0 sliced" in on_a_matrix(ignoring_only_gaps_between_rows, double).reason
    backward = on_a_matrix(with_backward(double, as_if_dense), double)
    assert "the upstream gradient transposed, gradient of input 0" in backward.reason


def test_what_it_declines_is_listed_and_what_it_answers_is_judged():
    def choosy(x, weight):
        if len(weight) % 8:
            raise ValueError("the width must be a multiple of 8")
        assert x.is_contiguous()
        return fused(x, weight)

    result = check(choosy)
    assert result.verdict == "pass"
    assert "It declined " in result.reason
    sizes, layouts = result.declined
    assert sizes.startswith("width=1; width=2; width=3; ")
    assert sizes.endswith(": ValueError: the width must be a multiple of 8")
    assert layouts.startswith("input 0 transposed; ")

    def wrong_where_backward_declines(x):
        if x.requires_grad and len(x) == 1:
            raise NotImplementedError
        return 2 * x + (len(x) == 1)

    assert on_a_matrix(wrong_where_backward_declines, double).cause == "accuracy"


@pytest.mark.parametrize(
    "declines",
    [lambda x: True, lambda x: x.shape == (4, 40), lambda x: x.abs().max() > 20],
    ids=["everything", "the given sizes", "large values"],
)
def test_what_may_not_be_declined(declines):
    def function(x):
        if declines(x):
            raise ValueError("no")
        return 2 * x

    result = on_a_matrix(function, double)
    assert (result.cause, "it raised ValueError: no" in result.reason) == ("error", True)


def test_the_paths_with_and_without_gradients_are_both_judged():
    assert not on_a_matrix(lambda x: 2 * x + x.requires_grad, double)
    assert not on_a_matrix(lambda x: 2 * x + (not x.requires_grad), double)


def test_a_kernel_with_no_backward_pass_must_say_so():
    def refusing(dy):
        raise NotImplementedError

    for function in (lambda x: 2 * x.detach(), with_backward(double, refusing)):
        result = on_a_matrix(function, double)
        assert (result.cause, "backward=False" in result.reason) == ("error", True)
        assert on_a_matrix(function, double, backward=False)


def test_an_input_may_change_only_if_that_is_declared():
    def through_a_pointer(x):
        y = 2 * x
        x.data.zero_()
        return y

    for function in (through_a_pointer, lambda x: x.mul_(2)):
        result = on_a_matrix(function, double)
        assert (result.cause, "in_place=[0]" in result.reason) == ("changed-input", True)
        assert on_a_matrix(function, double, in_place=[0])

    reusing_its_gradient = with_backward(double, lambda dy: dy.mul_(2))
    assert on_a_matrix(reusing_its_gradient, double).cause == "changed-input"
    assert on_a_matrix(reusing_its_gradient, double, in_place=["upstream"])


def test_an_input_that_the_reference_overwrites_is_a_result():
    def times(factor):
        def function(x):
            x.mul_(factor)

        return function

    assert list(on_a_matrix(times(2), times(2), in_place=[0]).errors) == ["input 0"]
    assert on_a_matrix(times(1), times(2), in_place=[0]).cause == "accuracy"
    with pytest.raises(hp.UsageError, match="returns no tensor"):
        on_a_matrix(times(2), times(2))


def test_two_calls_may_differ_only_within_the_limit():
    def alternating(gain):
        gains = itertools.cycle([1, gain])
        return lambda x: 2 * x * next(gains)

    assert on_a_matrix(alternating(1.1), double).cause == "nondeterministic"
    assert on_a_matrix(alternating(1.003), double)


@pytest.mark.parametrize(
    ("function", "cause", "words"),
    [
        (lambda x: 2 * x.float(), "not-low-precision", "is torch.float32"),
        (lambda x: 2 * x.half(), "error", "is torch.float16"),
        (lambda x: 2 * x.squeeze(), "error", "the shape of output is [], not [1, 1]"),
        (lambda x: (2 * x, x + 1), "error", "it returns output[0], output[1], and"),
        (lambda x: None, "error", "it returns no tensor"),
        (lambda x: 0 * x, "accuracy", "It is 0 at [0, 0], not "),
        (lambda x: x * torch.nan, "nonfinite", "It is nan"),
    ],
)
def test_a_wrong_kind_of_output(function, cause, words):
    result = on_a_matrix(function, double)
    assert result.cause == cause
    assert words in result.reason


def test_every_one_of_several_outputs_is_judged():
    def statistics(x, count=0, mean=0.0):
        return {"mean": x.mean(-1) + mean, "more": ((x > 0).sum(-1) + count, x > 0, len(x))}

    assert on_a_matrix(lambda x: statistics(x), statistics)
    assert "output['mean']" in on_a_matrix(lambda x: statistics(x, mean=0.1), statistics).reason
    assert "output['more'][0]" in on_a_matrix(lambda x: statistics(x, count=1), statistics).reason


@both
def test_indices_masks_and_other_arguments_are_passed_as_they_are(precision):
    def inputs(rows, width):
        bias = torch.zeros(rows, width).masked_fill(torch.rand(rows, width) < 0.3, -torch.inf)
        keep = torch.rand(rows, 1) < 0.9
        return torch.randn(9, width), torch.randint(9, [rows]), bias, keep, 0.5

    def reference(table, ids, bias, keep, temperature):
        return (table[ids] / temperature + bias).log_softmax(-1).where(keep, 0)

    def function(table, ids, bias, keep, temperature):
        assert (ids.dtype, keep.dtype, bias.requires_grad) == (torch.int64, torch.bool, False)
        return reference(table.float(), ids, bias, keep, temperature).to(table.dtype)

    options = {"reference": reference, "inputs": inputs, "constants": [2]}
    result = check(function, precision, **options)
    assert (result.verdict, result.declined) == ("pass", ())
    finite = check(lambda *inputs: function(*inputs).clamp(min=-1e4), precision, **options)
    assert finite.cause == "nonfinite"


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: 0 * x, "zeros would have passed for output and gradient of input 0"),
        (lambda x: x.detach() + 0 * x, "zeros would have passed for gradient of input 0."),
        (lambda x: x + 3000 - 3000, "zeros would have passed for output."),
        (lambda x: x * torch.nan, "zeros would have passed"),
        (lambda x: 0 * x - torch.inf, "zeros would have passed"),
        (lambda x: x * 1e30 * 1e30 / 1e30 / 1e30, "the reference's own output is not finite"),
    ],
)
def test_a_check_that_could_not_fail_is_inconclusive(reference, words):
    result = on_a_matrix(lambda x: reference(x), reference)
    assert (result.verdict, result.cause) == ("inconclusive", "cannot-fail")
    assert words in result.reason


def test_a_result_that_cancels_may_keep_some_noise_but_not_be_wrong():
    def softmax_with_gradient_at_width_1(leak):
        return lambda x: x.softmax(-1) + (x - x.detach()) * leak * (x.shape[-1] == 1)

    assert on_a_matrix(softmax_with_gradient_at_width_1(1e-6), lambda x: x.softmax(-1))
    wrong = on_a_matrix(softmax_with_gradient_at_width_1(0.01), lambda x: x.softmax(-1))
    assert wrong.reason.startswith("at rows=1, width=1, gradient of input 0")


def test_a_reference_that_is_exact_by_luck_fails_no_healthy_kernel():
    def inputs(width):
        a, b, total = torch.randn(3, width)
        return a, b, total / 20 - a - b

    kernel = hp.Kernel(
        "sum", lambda a, b, c: a + (b + c), lambda a, b, c: a + b + c, inputs, {"width": 64}
    )
    trials = (replace(kernel, seed=seed, backward=False).only({"width": 1}) for seed in range(30))
    assert "fail" not in {hp.check_op(trial, "bf16").verdict for trial in trials}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_result_that_is_small_by_luck_fails_no_healthy_kernel(precision):
    def inputs(rows, width):
        return torch.randn(rows, width), torch.randn(width) / 10

    def reference(x, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) + bias

    def stock(x, bias):  # at width 1 this is the bias, and what x * 316 - x * 316 leaves in FP32
        return F.layer_norm(x, bias.shape, torch.ones_like(bias), bias)

    kernel = hp.Kernel("norm", stock, reference, inputs, {"rows": 16, "width": 64}, backward=False)
    trials = (replace(kernel, seed=seed).only({"width": 1}) for seed in range(20))
    assert "fail" not in {hp.check_op(trial, precision).verdict for trial in trials}


def test_attention_passes_where_its_gradients_underflow_or_have_few_rows():
    def inputs(queries, keys):
        return torch.randn(1, 2, queries, 32), *torch.randn(2, 1, 2, keys, 32)

    def reference(query, key, value):
        weights = (query @ key.mT / 32**0.5).softmax(-1, dtype=torch.float32)
        return weights.to(value.dtype) @ value

    sizes = {"queries": 256, "keys": 256}
    kernel = hp.Kernel("attention", F.scaled_dot_product_attention, reference, inputs, sizes)
    assert hp.check_op(kernel.only({}, scale=0.003), "fp16").verdict != "fail"
    few = (replace(kernel, sizes={"queries": 1, "keys": 2}, seed=seed) for seed in range(20))
    assert "fail" not in {hp.check_op(each.only({}), "bf16").verdict for each in few}


def test_notes_say_what_the_reference_could_not_judge():
    def in_pairs(x):
        return x.unflatten(-1, (-1, 2)).sum(-1) * 1000

    result = on_a_matrix(in_pairs, in_pairs, "fp16")
    assert result.verdict == "pass"
    notes = "\n".join(result.warnings)
    assert "not judged in full at width=1; rows=1, width=1: the reference fails in" in notes
    assert "at values times 30: the reference's own output is not finite" in notes
    assert "the kernel is its own reference" in notes


class RealTensors(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sizes": {"rows": 10**5, "width": 10**5}}, "GB"),
        ({"sizes": {"rows": 4, "width": [40, 10**9]}}, "GB"),
        ({"sizes": {"rows": 10**5, "width": 1}, "reference": lambda x, weight: x @ x.T}, "GB"),
        ({"sizes": {"rows": 2048, "width": 2048}}, "it would take about"),
    ],
)
def test_sizes_over_the_budget_are_skipped_before_anything_is_allocated(changes, words):
    with RealTensors() as made:
        result = hp.check_op(replace(NORM, **changes), "bf16", budget=2)
    assert (result.cause, words in result.reason) == ("over-budget", True)
    assert made.largest == 0


def test_inputs_that_read_their_values_can_still_be_checked():
    def inputs(rows, width):
        x = torch.randn(rows, width)
        return x, x.abs().max().item()

    assert check(lambda x, top: x * (1 / top), reference=torch.div, inputs=inputs)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inputs": lambda rows, width: torch.randn(rows, width)}, "must return a tuple"),
        ({"inputs": lambda rows: ()}, "inputs raised TypeError"),
        ({"inputs": (torch.ones(1),)}, "a function that makes the inputs"),
        ({"reference": lambda x, weight: x.nothing}, "the reference fails in torch.float64"),
        ({"reference": lambda x, weight: x * 1j, "backward": False}, "complex"),
        ({"sizes": {"rows": 1.5}}, "must be a whole number"),
        ({"sizes": {"rows": []}}, "must be a whole number"),
        ({"sizes": (4, 40)}, "must be a mapping"),
        ({"in_place": True}, "must be a list"),
        ({"constants": [2]}, "constants has 2"),
        ({"scales": [0]}, "must be positive"),
        ({"timed_against": ["jit"]}, "Unknown form"),
    ],
)
def test_mistakes_are_named(changes, words):
    with pytest.raises(hp.UsageError, match=words):
        check(**changes)


def test_a_custom_operator():
    @torch.library.custom_op("halfproof_tests::double", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert "backward=False" in on_a_matrix(operator, double).reason
    operator.register_autograd(lambda context, dy: 2 * dy)
    assert on_a_matrix(operator, double)


def compiled_wrongly_from(graph):
    """A compiled function whose code is wrong from that graph on, and whose eager code is right."""
    numbers = itertools.count(1)

    def backend(module, examples):
        gain = 1 if next(numbers) < graph else 2
        return lambda *inputs: [gain * output for output in module(*inputs)]

    return torch.compile(double, backend=backend, dynamic=False)


@pytest.mark.slow
def test_a_compiled_kernel_is_never_judged_by_its_eager_code(monkeypatch):
    limit = torch._dynamo.config.recompile_limit
    options = {"backward": False, "sizes": {"rows": [1], "width": 16}}
    assert on_a_matrix(compiled_wrongly_from(limit + 2), double, **options).cause == "accuracy"
    assert torch._dynamo.config.recompile_limit == limit

    monkeypatch.setattr("halfproof.operators.compiling._MOST_COMPILATIONS", limit)
    result = on_a_matrix(compiled_wrongly_from(limit + 2), double, **options)
    assert (result.cause, "would run it eagerly" in result.reason) == ("error", True)


TRITON = """
import sys, torch, triton, triton.language as tl, halfproof as hp

@triton.jit
def softmax_rows(x, y, row_stride, width, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns, columns < width, PADDING).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + row * width + columns, powers / tl.sum(powers, 0), columns < width)

def softmax(x, padding):
    assert x.stride(1) == 1
    y = x.new_empty(x.shape)
    block = triton.next_power_of_2(x.shape[1])
    softmax_rows[(len(x),)](x, y, x.stride(0), x.shape[1], padding, block)
    return y

for padding in -torch.inf, 0.0:
    kernel = hp.Kernel(
        "softmax", lambda x: softmax(x, padding), lambda x: x.softmax(-1),
        lambda rows, width: (torch.randn(rows, width),), {"rows": 2, "width": 16}, backward=False,
    )
    print(hp.check_op(kernel, "fp16"))
"""


@pytest.mark.slow
def test_a_triton_kernel_in_its_interpreter(pytester, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run = pytester.runpython(pytester.makepyfile(TRITON))
    run.stdout.fnmatch_lines(
        ["*: pass: *It declined 2 trials.", "*: fail, accuracy: at rows=1, width=3,*"]
    )

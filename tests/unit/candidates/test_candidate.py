import json
import re
import shlex

import pytest
import torch
from clockwork import Clock
from gates import results
from specimens import SPECIMENS
from torch import nn

import halfproof as hp
from halfproof.cli import main

SPECIMEN = SPECIMENS["plain_bf16"]
CASE = hp.Case("plain", SPECIMEN.build, SPECIMEN.batches()[:4], hp.Classification())


def judged(build, precision="bf16", case=CASE):
    return hp.check_accuracy(case, hp.Candidate("mine", precision, build))


def damaged(model):
    model.head.weight.data = model.head.weight.data.roll(1, 0)
    return model


def test_a_module_gets_inputs_of_its_own_dtype_and_is_judged_as_the_same_cast_is():
    result, cast = judged(nn.Module.bfloat16), hp.check_accuracy(CASE, "bf16", mode="cast")
    assert (result.verdict, result.metrics, result.audit) == ("pass", cast.metrics, cast.audit)
    assert (result.precision, result.mode, result.backend) == ("bf16", "candidate", "mine")


@pytest.mark.parametrize(
    ("precision", "build", "cause"),
    [
        ("bf16", torch.autocast("cpu"), None),
        ("bf16", lambda model: damaged(model).bfloat16(), "accuracy"),
        ("bf16", lambda model: model, "not-low-precision"),
        ("fp16", nn.Module.bfloat16, "not-low-precision"),
        ("bf16", lambda model: model.bfloat16().forward, "error"),
        ("fp32", lambda model: torch.jit.trace(model, CASE.data[0][0]), None),
        ("fp32", damaged, "accuracy"),
    ],
)
def test_any_callable_is_judged_against_the_cases_own_fp32(precision, build, cause):
    assert judged(build, precision).cause == cause


def in_numpy(dtype):
    def build(model):
        weight = model.weight.detach().numpy().astype(dtype)
        return lambda x: x.numpy().astype(dtype) @ weight.T

    return build


def test_what_cannot_be_audited_is_judged_unless_it_is_fp32_itself():
    case = hp.Case("linear", nn.Linear(16, 8, bias=False), [(torch.randn(50, 16),)], hp.Outputs())
    with pytest.warns(UserWarning, match="precision not verified"):
        result = judged(in_numpy("float16"), "fp16", case)
    assert (result.verdict, result.low_precision_share) == ("pass", None)
    claimed = hp.Candidate("claimed", "fp16", in_numpy("float32"))
    with pytest.warns(UserWarning, match="precision not verified"):
        assert hp.check_accuracy(case, claimed).cause == "not-low-precision"
    assert hp.check_speed(case, claimed).cause == "not-low-precision"


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: judged(lambda model: 1 / 0), "The build of mine raised ZeroDivisionError"),
        (lambda: judged(lambda model: None), "returns NoneType, .* return the model"),
        (lambda: judged(nn.Linear(2, 2)), "build must be a function of the FP32 model"),
        (lambda: judged(print, "int3"), "Unknown precision 'int3'"),
        (lambda: hp.check_accuracy(CASE, "int8"), "Bring the int8 model as an hp.Candidate"),
        (lambda: hp.diagnose(CASE, hp.Candidate("a", "bf16", print)), "a cannot be diagnosed"),
        (
            lambda: hp.check_accuracy(CASE, hp.Candidate("a", "bf16", print), mode="cast"),
            "takes no mode",
        ),
        (
            lambda: hp.Candidate("a", "bf16", print, baseline=hp.Candidate("b", "fp16", print)),
            "baseline must be an fp32 candidate",
        ),
    ],
)
def test_a_mistake_gets_one_clear_message(attempt, complaint):
    with pytest.raises(hp.UsageError, match=complaint):
        attempt()


@pytest.mark.parametrize(
    ("runtime_fp32", "own", "cause"),
    [(None, 0.02, None), (0.03, 0.02, None), (0.02, 0.02, "slow"), (0.09, 0.045, "slow")],
)
def test_it_races_stock_fp32_and_its_baseline_too(monkeypatch, runtime_fp32, own, cause):
    clock = Clock().install(monkeypatch)
    baseline = runtime_fp32 and hp.Candidate(
        "runtime", "fp32", lambda _: clock.case(runtime_fp32, None).build()
    )
    mine = hp.Candidate("mine", "bf16", nn.Module.bfloat16, baseline=baseline)
    result = hp.check_speed(clock.case(0.04, own), mine, min_speedup=1.2)
    assert result.cause == cause
    assert result.speedup.value == pytest.approx((runtime_fp32 or 0.04) / own)
    assert (result.stock_speedup or result.speedup).value == pytest.approx(0.04 / own)
    assert result.throughput.native_fp32 == pytest.approx(50 / 0.04)


def test_tf32_is_for_cuda_alone_and_its_switches_are_put_back():
    from halfproof.hardware.precision import PRECISIONS

    assert hp.check_accuracy(CASE, "tf32").cause == "unavailable"
    tf32 = PRECISIONS["tf32"]
    with tf32.switches():
        assert tf32.name_of_work("aten::mm", torch.float32) == "tf32"
        assert tf32.name_of_work("aten::mm", torch.float16) == "fp16"
    assert tf32.name_of_work("aten::mm", torch.float32) == "fp32"


MINE = """
import torch, halfproof as hp
from specimens import SPECIMENS
found = SPECIMENS["plain_bf16"]
case = hp.Case("plain", found.build, found.batches()[:4], hp.Classification())
good = hp.Candidate("good", "bf16", torch.nn.Module.bfloat16)
idle = hp.Candidate("idle", "int8", lambda model: model)
"""


def test_the_command_takes_a_candidate_and_its_line_reproduces_the_row(pytester, capsys):
    pytester.makepyfile(brought=MINE)
    arguments = ["check", "brought.py:case", "--only", "accuracy", "--json", "--candidate"]
    assert main([*arguments, "brought.py:idle"]) == 1
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert main([*shlex.split(row["reproduce"])[1:], "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["results"] == [row]
    assert main([*arguments, "brought.py:good"]) == 0
    assert main([*arguments, "brought.py:good", "--precision", "fp16"]) == 2


def test_pytest_marks_a_candidate_by_its_precision_and_settings_name_it(gate, pytester):
    waiver = 'case = "plain"\ncandidate = "idle"\ncause = "not-low-precision"\nreason = "Soon."'
    pytester.makepyprojecttoml(f"[[tool.halfproof.known-failures]]\n{waiver}")
    test = "@hp.parametrize(case, candidates=[good, idle], devices=['cpu'])\n"
    source = f"{MINE}{test}def test_it(trial):\n    trial.assert_accuracy()\n"
    gate(source).assert_outcomes(passed=1, deselected=1)
    gate(source, "-m", "int8").assert_outcomes(xfailed=1, deselected=1)
    (row,) = results(pytester)["results"]
    assert "--candidate test_gate:idle" in row["reproduce"]


@pytest.mark.filterwarnings("ignore:.*precision not verified")
@pytest.mark.parametrize(
    "serve",
    [lambda y: y.softmax(1), lambda y: y.log_softmax(1), torch.sigmoid, torch.Tensor.bfloat16],
)
def test_fp32_behind_a_serving_wrapper_is_still_fp32(serve):
    def served(dtype):
        def build(model):
            scores = in_numpy(dtype)(model)
            return lambda x: serve(torch.from_numpy(scores(x)).float())

        return build

    model, x = nn.Linear(16, 4, bias=False), 8 * torch.randn(2000, 16)
    case = hp.Case("linear", model, [(x, model(x).argmax(1))], hp.Classification())
    assert judged(served("float32"), "fp16", case).cause == "not-low-precision"
    assert judged(served("float16"), "fp16", case).cause is None


@pytest.mark.parametrize(("body", "head"), [("float32", torch.half), ("float16", torch.float)])
def test_a_head_in_sight_proves_nothing_of_a_quick_body_out_of_sight(body, head):
    def build(model):
        features, last = in_numpy(body)(model[0]), model[1].to(head)
        return lambda x: last(torch.from_numpy(features(x)).to(head))

    model = nn.Sequential(nn.Linear(32, 16, bias=False), nn.Linear(16, 4))
    case = hp.Case("hybrid", model, [(torch.randn(4, 32),)], hp.Outputs())
    with pytest.warns(UserWarning, match="precision not verified"):
        result = judged(build, "fp16", case)
    assert (result.verdict, result.low_precision_share) == ("pass", None)


def test_a_frozen_module_gets_inputs_of_its_constants_dtype():
    example = CASE.data[0][0].bfloat16()
    assert judged(lambda model: torch.jit.freeze(torch.jit.trace(model.bfloat16(), example)))


def test_a_build_does_not_change_the_next_ones_quantised_engine():
    def build(model):
        torch.backends.quantized.engine = "qnnpack"
        return model

    before = torch.backends.quantized.engine
    judged(build, "fp32")
    assert torch.backends.quantized.engine == before


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: 1 / 0, "mine raised ZeroDivisionError"),
        (lambda x: {"logits": None}, "its outputs cannot be read as FP32's are: .* 'logits'"),
    ],
)
def test_a_candidates_own_error_is_put_down_to_it(call, reason):
    assert re.match(reason, judged(lambda _: call, "fp32").reason)

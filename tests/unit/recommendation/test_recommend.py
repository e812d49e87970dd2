"""The choice among configurations, on a clock that only the model moves."""

import re
from collections import OrderedDict
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from clockwork import Clock
from specimens import Standardise
from torch import nn

import halfproof as hp
from halfproof.candidates import backend_named
from halfproof.candidates.candidate import Prepared
from halfproof.check.gate import gate_speed
from halfproof.record.shipping import widening
from halfproof.stats.paired import bound

NATIVE = {"backends": ["native"]}
SIXTEEN_BITS = {"precisions": ["bf16", "fp16"], **NATIVE}
LOW = (torch.bfloat16, torch.float16)
SECONDS = {torch.float32: 0.04, torch.bfloat16: 0.02, torch.float16: 0.03}


@pytest.fixture
def clock(monkeypatch):
    clock = Clock().install(monkeypatch)
    monkeypatch.setattr("halfproof.recommendation.budget.clock", clock)
    return clock


def sensor(clock, seconds=SECONDS, scale=1.0, examples=1500, batch=500):
    """At a scale of 400, its norm overflows FP16. `seconds` go by the dtype of the first layer."""

    def tick(module, inputs, output):
        clock.calls.append((output.dtype, float(inputs[0, 0])))
        cost = seconds[output.dtype]
        clock.now += cost() if callable(cost) else cost

    class Embed(nn.Linear):
        def forward(self, x):
            tick(self, x, y := super().forward(x))
            return y

    torch.manual_seed(0)
    layers = OrderedDict(embed=Embed(16, 64), norm=Standardise(), head=nn.Linear(64, 4))
    model = nn.Sequential(layers).eval()
    readings = scale * torch.randn(4 * examples, 16)
    top = model(readings).topk(2).values
    readings = readings[(top[:, 0] - top[:, 1]).topk(examples).indices]  # no close calls
    batches = [(x, model(x).argmax(1)) for x in readings.split(batch)]
    return hp.Case("sensor", model, batches, hp.Classification())


def lost(advice):
    return {(way.precision, way.mode, bool(way.plan)): way for way in advice.others}


def test_the_fastest_safe_configuration_is_the_answer(clock):
    advice = hp.recommend(sensor(clock), **SIXTEEN_BITS)
    assert advice
    assert (advice.precision, advice.mode, advice.code) == ("bf16", "cast", "model.bfloat16()")
    assert advice.speedup.value == pytest.approx(2)
    assert advice.memory.weights_bytes * 2 == advice.fp32_memory.weights_bytes
    assert lost(advice)["fp16", "cast", False].speedup.value == pytest.approx(4 / 3)
    text = str(advice).splitlines()
    assert text[0] == "Ship sensor as BF16 cast on cpu."
    assert len(text) <= 16
    assert max(map(len, text)) <= 100


@pytest.mark.parametrize("bf16_seconds", [0.02, 0.04])
def test_fp32_makes_one_pass_and_only_one_other_is_checked(clock, bf16_seconds):
    seconds = dict.fromkeys(SECONDS, 0.04) | {torch.bfloat16: bf16_seconds}
    case = sensor(clock, seconds, examples=1000, batch=20)
    clock.calls.clear()
    advice = hp.recommend(case, **SIXTEEN_BITS)
    in_a_late_batch = float(case.data[40][0][0, 0])
    assert clock.calls.count((torch.float32, in_a_late_batch)) == 1
    checked = [each for each in (advice, *advice.others) if each.harms and each.precision != "fp32"]
    assert [(each.precision, each.mode) for each in checked] == [("bf16", "cast")]


def test_a_function_builds_the_model_once(clock, tmp_path):
    case = sensor(clock)
    log = tmp_path / "builds"

    def build():
        with log.open("a") as file:
            file.write(".")
        return deepcopy(case.model)

    assert hp.recommend(replace(case, model=build), **SIXTEEN_BITS).precision == "bf16"
    assert log.read_text() == "."


def test_a_model_that_cannot_be_copied_is_built_for_each_check(clock):
    case = sensor(clock)

    def build():
        model = deepcopy(case.model)
        model.stream = (number for number in range(3))
        return model

    assert hp.recommend(replace(case, model=build), **SIXTEEN_BITS).precision == "bf16"


def test_each_result_is_printed_as_it_arrives(clock, capsys):
    hp.recommend(sensor(clock), precisions=["bf16"], progress=True, **NATIVE)
    printed = capsys.readouterr().err
    steps = [
        "Timing of BF16 cast: about 2.00x",
        "Accuracy of BF16 cast: pass",
        "Speed of BF16 cast: the",
    ]
    places = [printed.index(step) for step in steps]
    assert places == sorted(places)


def test_a_faster_configuration_that_fails_loses_and_its_plan_is_tried(clock):
    seconds = SECONDS | {torch.float16: 0.01}
    advice = hp.recommend(sensor(clock, seconds, scale=400), **SIXTEEN_BITS)
    assert (advice.precision, advice.plan["keep_fp32"]) == ("fp16", ["norm"])
    assert advice.speedup.value == pytest.approx(4)
    assert lost(advice)["fp16", "cast", False].cause == "accuracy"


def test_where_nothing_is_faster_the_answer_is_fp32(clock):
    advice = hp.recommend(sensor(clock, dict.fromkeys(SECONDS, 0.04)), **SIXTEEN_BITS)
    assert (advice.verdict, advice.precision, advice.speedup) == ("pass", "fp32", None)
    assert {way.cause for way in advice.others} == {"slow"}


def test_a_lucky_screening_is_not_confirmed(clock, monkeypatch):
    seconds = dict(SECONDS)

    def out_of_luck(*arguments, **keywords):
        seconds[torch.bfloat16] = 0.04
        return gate_speed(*arguments, **keywords)

    monkeypatch.setattr("halfproof.recommendation.steps.gate_speed", out_of_luck)
    advice = hp.recommend(sensor(clock, seconds), **SIXTEEN_BITS)
    assert advice.precision == "fp16"
    assert lost(advice)["bf16", "cast", False].speedup.value == pytest.approx(1)


def test_of_configurations_as_fast_the_simpler_is_shipped(clock):
    def hasty(model):
        model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now - 0.0005))
        return model.bfloat16()

    candidates = [hp.Candidate("hasty", "bf16", hasty)]
    advice = hp.recommend(sensor(clock), candidates=candidates, **SIXTEEN_BITS)
    assert advice.backend == "native"
    assert lost(advice)["bf16", "candidate", False].speedup.value > advice.speedup.value


def test_a_candidate_can_win(clock):
    candidates = [hp.Candidate("mine", "bf16", nn.Module.bfloat16)]
    advice = hp.recommend(sensor(clock), candidates=candidates, precisions=["fp16"], **NATIVE)
    assert advice.backend == "mine"


def test_slow_emulation_may_still_save_memory(clock, monkeypatch):
    clock.install(monkeypatch, native=False)
    advice = hp.recommend(sensor(clock, SECONDS | dict.fromkeys(LOW, 0.4)), **SIXTEEN_BITS)
    assert (advice.verdict, advice.precision, advice.smallest.precision) == ("pass", "fp32", "bf16")
    assert advice.smallest.speedup is None
    assert "BF16 cast would only save memory" in str(advice)


def test_emulation_that_is_proven_faster_is_shipped(clock, monkeypatch):
    clock.install(monkeypatch, native=False)
    advice = hp.recommend(sensor(clock), **SIXTEEN_BITS)
    assert (advice.precision, advice.speedup.value) == ("bf16", pytest.approx(2))


def test_luck_is_allowed_for_only_over_those_that_were_tried(clock):
    assert hp.recommend(sensor(clock, examples=390), **SIXTEEN_BITS).precision == "bf16"


def rough(clock, case, mistakes):
    """A candidate that is twice as fast as BF16, and gets the first few examples wrong."""
    marked = case.data[0][0][:mistakes].bfloat16()

    def spoil(module, inputs, scores):
        clock.now -= 0.01
        is_marked = (inputs[0][:, None] == marked).all(2).any(1)
        return torch.where(is_marked[:, None], -scores, scores)

    def build(model):
        model.register_forward_hook(spoil)
        return model.bfloat16()

    return hp.Candidate("rough", "bf16", build)


def test_a_pass_after_a_doubt_needs_more_evidence(clock):
    case = sensor(clock, examples=390)
    advice = hp.recommend(case, candidates=[rough(clock, case, 1)], **SIXTEEN_BITS)
    assert (bool(advice), advice.verdict, advice.cause) == (
        False,
        "inconclusive",
        "too-few-examples",
    )
    assert (
        "one of 2 configurations could pass by luck" in lost(advice)["bf16", "cast", False].reason
    )
    assert "Keep" not in str(advice)


def test_a_faster_configuration_that_is_unproven_is_shown_beside_the_answer(clock):
    case = sensor(clock, examples=1000)
    advice = hp.recommend(case, candidates=[rough(clock, case, 8)], **SIXTEEN_BITS)
    assert (advice.verdict, advice.backend) == ("pass", "native")
    text = " ".join(str(advice).split())
    assert re.search(r"Faster: BF16 rough is 4.00x, but .* takes about [\d,]+ examples", text)


def test_with_too_little_data_the_speed_on_offer_is_still_shown(clock):
    advice = hp.recommend(sensor(clock, examples=100), **SIXTEEN_BITS)
    assert advice.verdict == "inconclusive"
    assert "BF16 cast is 2.00x" in str(advice)


@pytest.mark.parametrize("examples", [500, 2000, 10_000])
def test_the_best_of_six_at_the_limit_is_rarely_passed(examples):
    flips = np.random.default_rng(0).binomial(examples, 0.01, (2000, 6))
    counts = range(flips.max() + 1)
    drops = np.array(counts) / examples
    upper = np.array([bound(n, n, n, 1) for n in counts]) / examples
    passes = drops + (upper - drops) * widening(6) <= 0.01
    assert passes[flips].any(1).mean() <= 0.05


def test_every_job_must_pass(clock):
    calm, wild = (sensor(clock, SECONDS | {torch.float16: 0.01}, scale) for scale in (1, 400))
    advice = hp.recommend([calm, replace(wild, name="wild")], precisions=["fp16"], **NATIVE)
    assert advice.plan["keep_fp32"] == ["norm"]
    assert {harm.case for harm in advice.harms} == {"sensor", "wild"}


def test_when_time_runs_out_it_does_not_say_to_keep_fp32(clock):
    case, start = sensor(clock, examples=1000, batch=10), clock.now
    advice = hp.recommend(case, budget=5, **SIXTEEN_BITS)
    assert clock.now - start < 5.5
    assert (bool(advice), advice.verdict, advice.cause) == (False, "inconclusive", "over-budget")
    text = " ".join(str(advice).split())
    assert "BF16 cast is 2.00x, but is not proven: the time ran out" in text
    assert "A larger budget would settle it" in text


def test_the_final_timing_has_its_share_when_accuracy_takes_all_of_its_own(clock):
    advice = hp.recommend(sensor(clock, examples=1000, batch=10), budget=11, **SIXTEEN_BITS)
    assert (advice.precision, advice.speedup.lower) == ("bf16", pytest.approx(2))


@pytest.mark.parametrize(("bf16_seconds", "is_tried"), [(0.01, False), (0.03, True)])
def test_a_compiler_is_tried_only_where_it_could_win(clock, monkeypatch, bf16_seconds, is_tried):
    monkeypatch.setattr("halfproof.candidates.compile.Compile.precisions", ("fp32",))
    monkeypatch.setattr(
        "halfproof.candidates.compile.Compile.prepare", lambda _, model, __: Prepared.of(model)
    )
    case = sensor(clock, SECONDS | {torch.bfloat16: bf16_seconds})
    advice = hp.recommend(case, precisions=["fp32", "bf16"], backends=["native", "compile"])
    assert advice.precision == "bf16"
    assert ("compile" in {other.backend for other in advice.others}) == is_tried


def test_a_missing_runtime_is_one_line(clock, monkeypatch):
    for backend in ("onnxruntime", "openvino"):
        monkeypatch.setattr(backend_named(backend), "why_unavailable", lambda _: "install it.")
    advice = hp.recommend(sensor(clock), backends=["onnxruntime", "openvino"])
    assert (advice.verdict, advice.precision) == ("pass", "fp32")
    assert str(advice).count("install it.") == 1


def test_damaged_weights_get_no_recommendation(clock):
    case = sensor(clock)
    wrong = [(x, (y + (torch.arange(len(y)) % 2)) % 4) for x, y in case.data]
    advice = hp.recommend(replace(case, data=wrong, reference={"accuracy": 0.99}), **SIXTEEN_BITS)
    assert (bool(advice), advice.verdict) == (False, "fail")
    assert sum(bool(other.harms) for other in advice.others) == 1
    assert str(advice).startswith("Nothing is recommended")
    assert "no faster than the answer" not in str(advice)


def test_a_budget_too_short_for_fp32_is_no_pass(clock):
    slow = dict.fromkeys(SECONDS, 10)
    assert hp.recommend(sensor(clock, slow), budget=5, **SIXTEEN_BITS).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"precisions": "bf16"}, "must be a list"),
        ({"backends": ["tvm"]}, "tvm"),
        ({"candidates": ["model.onnx"]}, "hp.Candidate"),
        ({"min_speedup": 0.5}, "1 or more"),
        ({"device": "cuda:7"}, "Nothing can run"),
    ],
)
def test_bad_options_are_named(clock, keywords, complaint):
    with pytest.raises(hp.UsageError, match=complaint):
        hp.recommend(sensor(clock), **keywords)

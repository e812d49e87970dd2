"""Each verdict shows the line that it is about."""

import pytest
import torch
from torch import nn

import halfproof as hp
from halfproof.candidates.variant import Variant

MODEL, X = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(2, 4)
CASE = hp.Case("two", MODEL, [(X, None)], hp.Outputs())


@pytest.mark.parametrize(
    ("precision", "how", "line"),
    [
        ("bf16", {}, 'with torch.autocast("cpu", torch.bfloat16): model(...)'),
        ("fp16", {"mode": "cast"}, "model.half()"),
        ("bf16", {"backend": "onednn"}, 'hp.optimize(model, "bf16")'),
        (
            "bf16",
            {"plan": hp.Plan("bf16", "cast", ["1"])},
            'hp.Plan("bf16", "cast", keep_fp32=["1"]).apply(model)',
        ),
    ],
)
def test_a_row_and_its_text_hold_the_line(precision, how, line):
    result = hp.check_accuracy(CASE, precision, **how)
    assert result.to_dict()["code"] == line
    assert line in str(result)


def test_no_two_ways_have_one_line_and_each_is_python():
    ways = [
        Variant.of(precision, mode, backend)
        for precision in ("bf16", "fp16")
        for backend in ("native", "compile")
        for mode in ("autocast", "cast", "pretrained")
    ]
    ways += [Variant.of(p, None, b) for p in ("fp32", "bf16") for b in ("onednn", "ipex")]
    ways += [Variant.of("fp32"), Variant.of("tf32"), Variant.of("fp32", backend="compile")]
    lines = {way.candidate.code("cuda") for way in ways}
    assert len(lines) == len(ways)
    for line in lines:
        compile(line, "line", "exec")


def test_a_module_name_stays_text():
    plan = hp.Plan("fp16", "cast", ['"]); boom(["', "a\nb", "it's"], ["a\nb"])
    line = Variant.of("fp16", plan=plan).candidate.code("cpu")
    assert eval(line.removesuffix(".apply(model)")) == plan

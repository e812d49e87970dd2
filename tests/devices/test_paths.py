"""What the suite does not reach, on each device present. `make gpu-check` runs the GPU's."""

import json
import runpy
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from printed_code import run_printed
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import halfproof as hp
from halfproof.cli import main
from models.cases import bert_block_on_gpu

CONVOLUTIONS = hp.read_ops(Path(__file__).parents[2] / "datasets/convolution_features.yaml")
PRESENT = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
needs_a_gpu = pytest.mark.skipif("cuda" not in PRESENT, reason="there is no GPU")


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in PRESENT])
def device(request):
    torch.manual_seed(0)
    return request.param


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.speakers, self.gru = nn.Embedding(4, 32), nn.GRU(32, 32, batch_first=True)

    def forward(self, frames, speaker, lengths):
        frames = frames + self.speakers(speaker)[:, None]
        return self.gru(pack_padded_sequence(frames, lengths, True, False))[1][0]


def reader():
    inputs = torch.randn(16, 9, 32), torch.randint(4, [16]), torch.randint(1, 10, [16])
    return hp.Case("reader", Reader(), [(inputs, None)], hp.Outputs())


class Norm(nn.Module):
    def forward(self, x):
        return x / x.square().mean(-1, keepdim=True).sqrt()


def overflowing():
    model = nn.Sequential(OrderedDict(embed=nn.Linear(16, 64), norm=Norm(), head=nn.Linear(64, 8)))
    return hp.Case("overflowing", model, [(900 * torch.randn(64, 16), None)], hp.Outputs())


def test_lengths_stay_on_the_cpu_and_ids_do_not(device):
    assert hp.check_accuracy(reader(), "fp16", mode="cast", device=device)


@pytest.mark.parametrize(
    "how", [{"mode": "autocast"}, {"mode": "cast"}, {"plan": hp.Plan("fp16", "cast", ["1"])}]
)
def test_the_printed_code_gives_the_outputs_that_were_judged(device, how):
    model, x = nn.Sequential(nn.Linear(8, 8), Norm(), nn.Linear(8, 8)), torch.randn(4, 8)
    judged = []
    model.register_forward_hook(lambda module, inputs, output: judged.append(output))
    case = hp.Case("norm", model, [(x, None)], hp.Outputs())
    result = hp.check_accuracy(case, "fp16", device=device, **how)
    last = [output for output in judged if output.dtype == torch.float16][-1]
    assert torch.equal(run_printed(result, model, nn.Module.__call__, x.to(device)), last)


def test_a_failure_is_diagnosed(device):
    diagnosis = hp.diagnose(overflowing(), "fp16", mode="cast", device=device)
    assert diagnosis.plan.keep_fp32 == ["norm"]


def test_a_recommendation_has_its_memory(device):
    advice = hp.recommend(overflowing(), precisions=["fp32"], backends=["native"], device=device)
    assert advice
    assert advice.fp32_memory.peak_bytes > advice.fp32_memory.weights_bytes > 0


def fit(device, weights, precision):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    model = model.to(weights if precision == "fp16" else torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for x in torch.randn(10, 256, 32).to(device):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=precision == "fp16"):
            loss = (model(x).float() - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(("weights", "verdict"), [(torch.float32, "pass"), (torch.float16, "fail")])
def test_training(device, weights, verdict):
    training = hp.Training("mlp", partial(fit, device, weights))
    assert hp.check_training(training, "fp16").verdict == verdict


def test_gelu_compiles_and_differentiates(device):
    x = torch.randn(64, 256, device=device, requires_grad=True)
    compiled = torch.compile(hp.gelu, backend="aot_eager", fullgraph=True)
    stock = partial(nn.functional.gelu, approximate="tanh")
    ours, theirs = (torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def gelu_kernel(function):
    stock = partial(nn.functional.gelu, approximate="tanh")

    def inputs(rows, width):
        return (torch.randn(rows, width),)

    return hp.Kernel("gelu", function, stock, inputs, {"rows": 16, "width": 256})


def test_a_right_kernel_passes(device):
    result = hp.check_op(gelu_kernel(hp.gelu), "bf16", device=device)
    assert result.verdict == "pass", str(result)


def test_a_kernel_that_drops_its_last_block_fails(device):
    def whole_blocks_only(x):
        columns = torch.arange(x.shape[1], device=x.device)
        return hp.gelu(x) * (columns < x.shape[1] // 32 * 32)

    result = hp.check_op(gelu_kernel(whole_blocks_only), "bf16", device=device)
    assert (result.verdict, result.cause) == ("fail", "accuracy")


@pytest.mark.parametrize("direction", ["forward", "backward-data", "backward-filter"])
def test_the_convolution_that_pytorch_chooses(device, direction):
    convolution = replace(CONVOLUTIONS[0], direction=direction)
    result = hp.check_op(convolution, "bf16", device=device)
    assert result.verdict == "pass", str(result)


def test_a_kernel_is_checked_and_timed(device):
    def inputs(rows, width):
        return (torch.randn(rows, width),)

    def reference(x):
        return x * x.sigmoid()

    sizes = {"rows": [4], "width": 16}
    kernel = hp.Kernel(
        "silu", nn.functional.silu, reference, inputs, sizes, timed_against=["eager"]
    )
    assert hp.check_op(kernel, "fp16", device=device)
    assert len(hp.check_op(kernel, "fp32", device=device, timed=True).speedups) == 2
    assert (
        hp.check_op(replace(kernel, function=torch.relu), "fp16", device=device).verdict == "fail"
    )


def test_tuning(device, tmp_path):
    sizes, tuning = tmp_path / "sizes.yaml", tmp_path / "tuning.json"
    sizes.write_text("- {op: gemm, m: 256, n: 256, k: 256}\n")
    options = ["--precision", "fp32", "--device", device, "--budget", "5", "-o", str(tuning)]
    assert main(["tune", str(sizes), *options]) == 0
    assert len(json.loads(tuning.read_text())["sizes"]) == 1


@pytest.mark.cuda
@needs_a_gpu
def test_an_rnn_under_bf16_autocast_is_told_the_cause():
    result = hp.check_accuracy(reader(), "bf16", device="cuda")
    assert result.cause == "not-low-precision"
    assert "RNN, GRU and LSTM in FP16" in result.reason


@pytest.mark.cuda
@needs_a_gpu
@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("how", [{"mode": "cast"}, {"plan": hp.Plan("bf16", "cast")}])
def test_a_bf16_rnn_has_its_weights_flattened(how):
    result = hp.check_accuracy(reader(), "bf16", device="cuda", **how)
    assert result, str(result)


@pytest.mark.cuda
@needs_a_gpu
def test_16_bits_are_recommended_for_a_bert_block_and_saved(tmp_path):
    options = {"precisions": ["bf16", "fp16"], "backends": ["native"], "budget": 60}
    advice = hp.recommend(bert_block_on_gpu, device="cuda", save=tmp_path / "saved", **options)
    assert advice, str(advice)
    assert advice.precision in options["precisions"], str(advice)

    prepare = runpy.run_path(str(tmp_path / "saved/ship.py"))["prepare"]
    x = torch.randn(2, 16, 768, device="cuda")
    with torch.no_grad():
        exact = bert_block_on_gpu.build().to(x.device).eval()(x)
        shipped = prepare(bert_block_on_gpu.build())(x)
    assert 0 < (shipped - exact).square().mean().sqrt() < 0.05 * exact.std()


@pytest.mark.cuda
@needs_a_gpu
def test_a_kernel_is_timed_forward_and_backward():
    kernel = gelu_kernel(hp.gelu).only({"rows": 1024, "width": 4096})
    result = hp.check_op(kernel, "bf16", device="cuda", timed=True)
    assert result.verdict == "pass", str(result)
    assert "forward and backward over compiled" in result.speedups, str(result)


if "cuda" in PRESENT:
    WIDE = hp.Case("wide", nn.Linear(512, 512), [(torch.randn(256, 512), None)], hp.Outputs())

    @hp.parametrize(
        WIDE, precisions=["tf32", "fp16"], backends=["native", "compile"], devices=["cuda"]
    )
    def test_tf32_and_compiled_code(trial):
        trial.assert_accuracy()

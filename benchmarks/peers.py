"""Races halfproof against its peers, and prints a Markdown table: make bench

Every path gets the same weights, inputs and threads, and its output is checked against FP32.
The paths take turns, so each ratio is a median of ratios within a round.
"""

import argparse
import io
import os
import runpy
import time
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import openvino
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import halfproof as hp
from halfproof.hardware.machine import is_native
from models.cases import seeded_block

Paths = dict[str, Callable[[], Any]]
Race = tuple[str, Tensor, Paths]  # its name, the right output, and the paths with ours first

# An emulated precision is slow on every path, and would take most of the run.
PRECISIONS = [name for name in ("bf16", "fp16", "fp32") if is_native(name, "cpu")]
ROUNDS, CALLS, LEAST_SECONDS = 15, 3, 0.02
# Each turn starts with untimed calls: the last path's threads still spin, and its own are asleep.
SETTLING = 0.06
LOW_PRECISION_ERROR = 0.02
FROZEN: dict[str, Any] = {"freezing": True}


class States(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(128, 128, 2, bidirectional=True)

    def forward(self, x: Any) -> Any:
        return self.gru(x)[0]


def pytorch_paths(model: nn.Module, x: Any) -> Paths:
    paths: Paths = {
        f"halfproof {name.upper()}": partial(hp.optimize(model, name), x) for name in PRECISIONS
    }
    paths["stock FP32"] = partial(model, x)
    if "bf16" in PRECISIONS:
        paths["stock BF16 autocast"] = partial(hp.Plan("bf16").apply(model), x)
    return paths


def exported_paths(model: nn.Module, x: Tensor, threads: int) -> Paths:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    paths: Paths = {"ONNX Runtime FP32": onnxruntime_path(file.getvalue(), x, threads)}
    for name in PRECISIONS:
        paths[f"OpenVINO {name.upper()}"] = openvino_path(file, name, x, threads)
    return paths


def onnxruntime_path(model: bytes, x: Tensor, threads: int) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, inputs)[0]


def openvino_path(
    model: io.BytesIO | Path, precision: str, x: Tensor, threads: int
) -> Callable[[], Any]:
    settings = {
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # or it pins the thread that every other path runs on
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    inputs = x.numpy()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def recommended_path(model: nn.Module, x: Tensor, threads: int) -> Paths:
    """What `hp.recommend` picks for this input, from the folder that it saves."""
    case = hp.Case("race", model, [(x, None)], hp.Outputs(max_error=LOW_PRECISION_ERROR))
    # It warns that the saved gate cannot import this case, but only the model is used.
    with TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        advice = hp.recommend(case, threads=threads, save=folder)
        if not advice:
            raise RuntimeError(f"Nothing is recommended. Is the machine idle?\n{advice}")
        # An export is loaded here, since ship.py would let its runtime take every core.
        if advice.backend == "onnxruntime":
            path = onnxruntime_path((folder / "model.onnx").read_bytes(), x, threads)
        elif advice.backend == "openvino":
            hint = "fp32" if advice.precision == "int8" else advice.precision
            path = openvino_path(folder / "model.xml", hint, x, threads)
        else:
            prepare = runpy.run_path(str(folder / "ship.py"))["prepare"]
            path = partial(prepare(deepcopy(model)), x)  # which may work in place
    return {f"recommended: {advice.precision.upper()} {advice.backend}": path}


def model_paths(model: nn.Module, x: Tensor, threads: int) -> Paths:
    exported = exported_paths(model, x, threads)
    return pytorch_paths(model, x) | exported | recommended_path(model, x, threads)


def gru_races(threads: int) -> Iterator[Race]:
    model = States().eval()
    for batch in (50, 1):
        x = torch.randn(32, batch, 128)
        paths = model_paths(model, x, threads)
        yield f"BiGRU, {batch} x 32", model(x), paths
    lengths = torch.randint(1, 64, (50,)).tolist()
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 128) for n in lengths], False)
    yield "BiGRU, 50 x 1 to 63", model(packed).data, pytorch_paths(model, packed)


def bert_races(threads: int) -> Iterator[Race]:
    model = seeded_block().eval()
    for batch, length in ((8, 128), (1, 32)):
        x = torch.randn(batch, length, 768)
        paths = model_paths(model, x, threads)
        if "bf16" in PRECISIONS:
            # Freezing lets the compiler pack weights and fuse into oneDNN, as the others do.
            cast = hp.Plan("bf16", "cast").apply(model)
            paths["torch.compile BF16"] = partial(torch.compile(cast, options=FROZEN), x)
        yield f"BERT-base block, {batch} x {length}", model(x), paths


def mlp_races(threads: int) -> Iterator[Race]:
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 10)).eval()
    for batch in (1, 500):
        x = torch.rand(batch, 64)
        paths = model_paths(model, x, threads)
        yield f"Digits MLP, batch {batch}", model(x), paths


def gelu_races(threads: int) -> Iterator[Race]:
    stock = partial(F.gelu, approximate="tanh")
    for name, dtype in (("FP16", torch.float16), ("BF16", torch.bfloat16)):
        x = torch.randn(1792, 4096).to(dtype)
        paths: Paths = {
            "halfproof fast": partial(hp.gelu, x, fast_math=True),
            "halfproof plain": partial(hp.gelu, x),
            "stock": partial(stock, x),
            "torch.compile": partial(torch.compile(lambda x: stock(x), dynamic=False), x),
            "a copy": stock(x).clone,
        }
        yield f"{name} GELU, 1792 x 4096", stock(x.float()), paths


def compare(expected: Tensor, paths: Paths) -> Iterator[tuple[str, float, float, float]]:
    errors = {}
    for name, path in paths.items():
        output = path()
        output = torch.as_tensor(
            output.data if isinstance(output, nn.utils.rnn.PackedSequence) else output
        )
        errors[name] = float((output.float() - expected).norm() / expected.norm())
        if not errors[name] < (1e-5 if "FP32" in name else LOW_PRECISION_ERROR):
            raise RuntimeError(f"{name} is wrong: its relative error is {errors[name]:.2g}.")

    times: dict[str, list[float]] = {name: [] for name in paths}
    for number in range(ROUNDS):
        for name in list(paths)[:: 1 if number % 2 else -1]:
            settled = time.perf_counter() + SETTLING
            while time.perf_counter() < settled:
                paths[name]()
            calls = max(CALLS, int(LEAST_SECONDS / _seconds(paths[name])))
            times[name].append(median(_seconds(paths[name]) for _ in range(calls)))
    ours = next(iter(times.values()))
    for name, samples in times.items():
        ratio = median(theirs / own for theirs, own in zip(samples, ours, strict=True))
        yield name, median(samples) * 1e3, ratio, errors[name]


def _seconds(path: Callable[[], Any]) -> float:
    start = time.perf_counter()
    path()
    return time.perf_counter() - start


RACES = {"gru": gru_races, "bert": bert_races, "mlp": mlp_races, "gelu": gelu_races}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RACES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    cells: dict[tuple[str, str], list[str]] = {}
    errors = {}
    for threads in args.threads:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        torch.manual_seed(0)
        for races in [RACES[args.only]] if args.only else RACES.values():
            for work, expected, paths in races(threads):
                for name, milliseconds, ratio, errors[work, name] in compare(expected, paths):
                    cells.setdefault((work, name), []).extend(
                        [f"{milliseconds:.3g}", f"{ratio:.2f}"]
                    )
    headers = [
        f"{unit}, {n} thread{'s' * (n > 1)}" for n in args.threads for unit in ("ms", "ratio")
    ]
    rows = [[*key, *row, f"{errors[key]:.0e}"] for key, row in cells.items()]
    print(tabulate(rows, ["work", "path", *headers, "error"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()

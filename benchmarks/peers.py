"""Races halfproof against its peers, and prints a Markdown table: make bench

Every path gets the same weights, inputs and threads, and its output is checked against FP32.
The paths take turns, so each ratio is a median of ratios within a round.
"""

import argparse
import io
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import openvino
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import halfproof as hp
from models.cases import seeded_block

Paths = dict[str, Callable[[], Any]]
Race = tuple[str, Tensor, Paths]  # its name, the right output, and the paths with ours first

ROUNDS, CALLS = 15, 3
# Each turn starts with untimed calls: the last path's threads still spin, and its own are asleep.
SETTLING = 0.06


class States(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(128, 128, 2, bidirectional=True)

    def forward(self, x: Any) -> Any:
        return self.gru(x)[0]


def pytorch_paths(model: nn.Module, x: Any) -> Paths:
    return {
        "halfproof BF16": partial(hp.optimize(model, "bf16"), x),
        "halfproof FP32": partial(hp.optimize(model, "fp32"), x),
        "stock FP32": partial(model, x),
        "stock BF16 autocast": partial(hp.Plan("bf16").apply(model), x),
    }


def exported_paths(model: nn.Module, x: Tensor, threads: int) -> Paths:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    paths: Paths = {"ONNX Runtime FP32": lambda: session.run(None, {"x": x.numpy()})[0]}
    core = openvino.Core()
    for name, hint in (("BF16", "bf16"), ("FP32", "f32")):
        settings = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # or it pins the thread that every other path runs on
        }
        request = core.compile_model(core.read_model(file), "CPU", settings).create_infer_request()
        infer = partial(request.infer, x.numpy(), share_inputs=True, share_outputs=True)
        paths[f"OpenVINO {name}"] = partial(lambda infer: infer()[0], infer)
    return paths


def gru_races(threads: int) -> Iterator[Race]:
    model = States().eval()
    for batch in (50, 1):
        x = torch.randn(32, batch, 128)
        paths = pytorch_paths(model, x) | exported_paths(model, x, threads)
        yield f"BiGRU, {batch} x 32", model(x), paths
    lengths = torch.randint(1, 64, (50,)).tolist()
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 128) for n in lengths], False)
    yield "BiGRU, 50 x 1 to 63", model(packed).data, pytorch_paths(model, packed)


def bert_races(threads: int) -> Iterator[Race]:
    model, x = seeded_block().eval(), torch.randn(8, 128, 768)
    # Freezing lets the compiler pack weights and fuse into oneDNN, as the others do.
    compiled = torch.compile(hp.Plan("bf16", "cast").apply(model), options={"freezing": True})
    paths = pytorch_paths(model, x) | {"torch.compile BF16": partial(compiled, x)}
    yield "BERT-base block, 8 x 128", model(x), paths | exported_paths(model, x, threads)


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


def race(expected: Tensor, paths: Paths) -> Iterator[tuple[str, float, float, float]]:
    errors = {}
    for name, path in paths.items():
        output = path()
        output = torch.as_tensor(
            output.data if isinstance(output, nn.utils.rnn.PackedSequence) else output
        )
        errors[name] = float((output.float() - expected).norm() / expected.norm())
        if not errors[name] < (1e-5 if "FP32" in name else 0.02):
            raise RuntimeError(f"{name} is wrong: its relative error is {errors[name]:.2g}.")

    times: dict[str, list[float]] = {name: [] for name in paths}
    for number in range(ROUNDS):
        for name in list(paths)[:: 1 if number % 2 else -1]:
            settled = time.perf_counter() + SETTLING
            while time.perf_counter() < settled:
                paths[name]()
            times[name].append(median(_seconds(paths[name]) for _ in range(CALLS)))
    ours = next(iter(times.values()))
    for name, samples in times.items():
        ratio = median(theirs / own for theirs, own in zip(samples, ours, strict=True))
        yield name, median(samples) * 1e3, ratio, errors[name]


def _seconds(path: Callable[[], Any]) -> float:
    start = time.perf_counter()
    path()
    return time.perf_counter() - start


RACES = {"gru": gru_races, "bert": bert_races, "gelu": gelu_races}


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
                for name, milliseconds, ratio, errors[work, name] in race(expected, paths):
                    cells.setdefault((work, name), []).extend(
                        [f"{milliseconds:.2f}", f"{ratio:.2f}"]
                    )
    headers = [
        f"{unit}, {n} thread{'s' * (n > 1)}" for n in args.threads for unit in ("ms", "ratio")
    ]
    rows = [[*key, *row, f"{errors[key]:.0e}"] for key, row in cells.items()]
    print(tabulate(rows, ["work", "path", *headers, "error"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()

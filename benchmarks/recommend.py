"""What `halfproof recommend` costs on DistilBERT, and how its answer compares with NNCF's INT8.

python -m benchmarks.recommend amazon_cells_labelled.txt imdb_labelled.txt yelp_labelled.txt

It exits 1 if the command takes over 5 FP32 passes, or if the saved model is over 10% slower.
"""

import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

import halfproof as hp
from halfproof.candidates.export.libraries import imported
from halfproof.timing.benchmark import benchmark_pair, unjudged

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ("input_ids", "attention_mask")
MOST_PASSES = 5
LEAST_RATIO = 0.9
CALIBRATION_BATCHES = 64
TIMED_BATCHES = 12
SECONDS = 60

Inputs = dict[str, torch.Tensor]


def command_seconds(files: Sequence[str], folder: Path) -> float:
    command = [sys.executable, "-m", "halfproof", "recommend", f"hf:{MODEL}", "--save", str(folder)]
    for file in files:
        command += ["--data", file]
    start = perf_counter()
    subprocess.run(command, check=True)
    return perf_counter() - start


def fp32_pass_seconds(model: torch.nn.Module, batches: Sequence[Inputs]) -> float:
    start = perf_counter()
    with torch.no_grad():
        for inputs in batches:
            model(**inputs)
    return perf_counter() - start


def nncf_model(model: torch.nn.Module, batches: Sequence[Inputs]) -> Callable[[Any], Any]:
    """INT8 as NNCF's own guide makes it."""
    nncf, openvino = imported("nncf"), imported("openvino")  # with no telemetry
    converted = openvino.convert_model(model, example_input=batches[0])
    calibration = nncf.Dataset([as_arrays(inputs) for inputs in batches[:CALIBRATION_BATCHES]])
    quantised = nncf.quantize(
        converted,
        calibration,
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=CALIBRATION_BATCHES,
    )
    return openvino.Core().compile_model(quantised, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def as_arrays(inputs: Inputs) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def saved_model(folder: Path, model: torch.nn.Module) -> Callable[[Any], Any]:
    """What was saved, as a function of a batch's arrays."""
    ship = runpy.run_path(str(folder / "ship.py"))
    if "prepare" in ship:
        prepared = torch.no_grad()(ship["prepare"](model))
        return lambda arrays: prepared(**{k: torch.from_numpy(v) for k, v in arrays.items()})
    loaded = ship["load"]()
    return partial(loaded.run, None) if (folder / "model.onnx").exists() else loaded


def run_all(model: Callable[[Any], Any], batches: Sequence[Any]) -> None:
    for arrays in batches:
        model(arrays)


def main(files: Sequence[str]) -> int:
    case = hp.hub_case(MODEL, files)
    model = case.build().eval()
    batches = [{name: batch.inputs[name] for name in INPUTS} for batch in case.batches()]
    one_pass = fp32_pass_seconds(model, batches)

    with TemporaryDirectory() as folder:
        whole = command_seconds(files, Path(folder))
        theirs = nncf_model(model, batches)
        ours = saved_model(Path(folder), model)
        timed = [as_arrays(inputs) for inputs in islice(batches, TIMED_BATCHES)]
        calls = partial(run_all, theirs, timed), partial(run_all, ours, timed)
        ratio, _ = unjudged(benchmark_pair(*calls, torch.device("cpu"), SECONDS), widest=1.05)

    passes = whole / one_pass
    print(
        f"One FP32 pass takes {one_pass:.0f} s, and the command {whole:.0f} s: {passes:.1f} passes."
    )
    print(
        f"The saved model is {ratio.value:.2f}x as fast as NNCF's INT8 on OpenVINO "
        f"({ratio.lower:.2f} to {ratio.upper:.2f})."
    )
    return 0 if passes <= MOST_PASSES and ratio.value >= LEAST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

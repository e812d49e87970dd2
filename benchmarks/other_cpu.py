"""How near another CPU's rounding comes to the flag for changed outputs, on real models.

python -m benchmarks.other_cpu

Each model is checked twice on its first few examples: as this CPU runs it, and on one thread with
PyTorch, oneDNN and MKL held to SSE4, whose kernels add up in other orders.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import accumulate

from tabulate import tabulate

import halfproof as hp
from halfproof.baselines.outputs import distances_in_fp32, movement
from halfproof.record.sketch import Sketch
from models import cases, pretrained

EXAMPLES = 40
PRECISIONS = {
    "gru-ner": ["bf16"],
    "bert-ner": ["bf16", "fp16", "int8"],
    "distilbert-sst2": ["int8"],
    "distilgpt2": ["fp32"],
}
OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "OMP_NUM_THREADS": "1",
}


def shortened(name: str) -> hp.Case:
    own = {case.name: case for case in cases.CASES}
    case = own[name] if name in own else pretrained.case(name)
    batches = list(case.batches())
    counts = accumulate((batch.size for batch in batches), initial=0)
    most = 1 if isinstance(case.task, hp.LanguageModel) else EXAMPLES  # whose examples are long
    data = [
        (b.inputs, b.targets) for b, count in zip(batches, counts, strict=False) if count < most
    ]
    return replace(case, data=data, reference=None, order=())


def sketches() -> dict[tuple[str, str], Sketch | None]:
    found = {}
    for name, precisions in PRECISIONS.items():
        case = shortened(name)
        for precision in precisions:
            found[name, precision] = hp.check_accuracy(case, precision).sketch
    return found


def in_new_process(variables: dict[str, str]) -> dict[tuple[str, str], Sketch | None]:
    os.environ.update(variables)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(sketches).result()


def main() -> None:
    here, there = in_new_process({}), in_new_process(OLDER_CPU)
    lines = []
    for key, old in here.items():
        new = there[key]
        assert old
        assert new
        moves = movement(old, new), movement(new, old)
        flagged = any(moved is None or moved.is_beyond_rounding for moved in moves)
        lines.append([*key, max(distances_in_fp32(old, new).values()), flagged])
    print(tabulate(lines, ["model", "precision", "FP32's share of the threshold", "flagged"]))


if __name__ == "__main__":
    main()

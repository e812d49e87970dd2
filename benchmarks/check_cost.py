"""What an accuracy check costs beyond its bare passes, and how that grows with the data.

python benchmarks/check_cost.py en_ewt-ud-test.iob2
"""

import resource
import sys
from dataclasses import replace
from itertools import chain, repeat
from statistics import median
from time import perf_counter

import torch

import halfproof as hp

BATCHES = 50


def bare_passes(case: hp.Case) -> float:
    model, start = case.build().eval(), perf_counter()
    with torch.no_grad():
        for batch in case.batches():
            model(**batch.inputs)
            with torch.autocast("cpu", torch.bfloat16):
                model(**batch.inputs)
    return perf_counter() - start


def check(case: hp.Case) -> float:
    start = perf_counter()
    hp.check_accuracy(case, "bf16")
    return perf_counter() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(data: str) -> None:
    whole = hp.hub_case("dslim/distilbert-NER", data, label_map={"MISC": "O"})
    batches = [(batch.inputs, batch.targets) for batch in whole.batches()][:BATCHES]
    case = replace(whole, data=batches, example_text=None)
    check(case)  # loads scikit-learn, and lets oneDNN generate its code

    rounds = [(bare_passes(case), check(case)) for _ in range(3)]
    bare, checked = (median(column) for column in zip(*rounds, strict=True))
    ratio = median(full / passes for passes, full in rounds)
    print(f"{BATCHES} batches: bare {bare:.1f} s, check {checked:.1f} s, {ratio:.2f}x")

    before = peak_megabytes()
    tenfold = check(replace(case, data=lambda: chain.from_iterable(repeat(batches, 10))))
    print(f"{10 * BATCHES} batches: check {tenfold:.1f} s, {tenfold / checked:.1f}x as long")
    print(f"peak memory: {before:.0f} MB, then {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])

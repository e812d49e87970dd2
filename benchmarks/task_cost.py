"""How the time and memory of each task's check grow with ten times the examples.

python -m benchmarks.task_cost
"""

import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import halfproof as hp

BATCHES, ROWS, WIDTH = 40, 50, 32
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def streamed(batches: int, draw: Callable[[], Any]) -> Callable[[], Iterator[Any]]:
    def data() -> Iterator[Any]:
        for seed in range(batches):
            torch.manual_seed(seed)
            yield draw()

    return data


def regression(batches: int) -> hp.Case:
    data = streamed(batches, lambda: (torch.randn(ROWS, WIDTH), torch.randn(ROWS, 2)))
    return hp.Case("regression", nn.Linear(WIDTH, 2), data, hp.Regression())


def ranking(batches: int) -> hp.Case:
    data = streamed(batches, lambda: (torch.randn(ROWS, 20, WIDTH), None))
    return hp.Case("ranking", nn.Linear(WIDTH, 1), data, hp.Ranking())


def retrieval(batches: int) -> hp.Case:
    task = hp.Retrieval(torch.randn(1000, WIDTH).split(ROWS))
    data = streamed(batches, lambda: (torch.randn(ROWS, WIDTH), None))
    return hp.Case("retrieval", nn.Linear(WIDTH, WIDTH), data, task)


def generation(batches: int) -> hp.Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    ids: dict[str, Any] = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=WIDTH, n_layer=1, n_head=2, **ids))
    data = streamed(batches, lambda: (torch.randint(3, 500, (8, 8)), None))
    return hp.Case("generation", model, data, hp.Generation(max_new_tokens=8))


def transcription(batches: int) -> hp.Case:
    def transcribe(model: nn.Module, frames: Tensor) -> list[str]:
        return [" ".join(WORDS[at] for at in clip) for clip in model(frames).argmax(2).tolist()]

    data = streamed(batches, lambda: (torch.randn(ROWS, 12, WIDTH), None))
    model = nn.Linear(WIDTH, len(WORDS))
    return hp.Case("transcription", model, data, hp.Transcription(), call=transcribe)


JOBS = (regression, ranking, retrieval, generation, transcription)


def measure(job: Callable[[int], hp.Case]) -> str:
    torch.set_num_threads(1)
    costs = []
    for batches in (BATCHES, BATCHES, 10 * BATCHES):  # the first loads the libraries
        case, start = job(batches), perf_counter()
        hp.check_accuracy(case, "bf16")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        costs.append((perf_counter() - start, peak))
    _, (seconds, before), (tenfold, after) = costs
    return f"{job.__name__}: {tenfold / seconds:.1f}x the time, {before:.0f} MB then {after:.0f} MB"


if __name__ == "__main__":
    # A process each, since a peak never falls.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print(*pool.map(measure, JOBS), sep="\n")

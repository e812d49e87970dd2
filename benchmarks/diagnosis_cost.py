"""What a diagnosis costs, with one culprit among more and more modules.

python benchmarks/diagnosis_cost.py

Work is rows times modules, in passes over the data. The hidden culprit looks healthy when it is
profiled, which is the worst case: the ranking is no help, and the search has to bisect.
"""

from collections import Counter
from time import perf_counter

import torch
from tabulate import tabulate
from torch import Tensor, nn

import halfproof as hp

WIDTH, BATCHES, BATCH = 128, 12, 250
rows_run: Counter[str] = Counter()


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH / 4)

    def forward(self, x: Tensor) -> Tensor:
        rows_run["rows"] += len(x)
        return x + x @ self.weight


class Overflows(Layer):
    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return x.sign() * (x * 1024).square().sqrt() / 1024


class Hidden(Layer):
    """Ruins the last feature, which is too small to show in this module's own error."""

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return torch.cat([x[:, :-1], (x[:, -1:] * 1e-5).square().sqrt() * 1e5], 1)


def build(modules: int, culprit: type[Layer]) -> nn.Module:
    torch.manual_seed(0)
    layers = [culprit() if at == modules * 2 // 3 else Layer() for at in range(modules)]
    for layer in layers:  # the last feature passes through untouched
        layer.weight.data[-1] = layer.weight.data[:, -1] = 0
    head = nn.Linear(WIDTH, 2)
    head.weight.data[1, -1] = 6e4
    return nn.Sequential(*layers, head)


def measure(modules: int, culprit: type[Layer]) -> tuple[object, ...]:
    model = build(modules, culprit)
    scale = torch.tensor([1.0] * (WIDTH - 1) + [1e-4])
    data = [((torch.rand(BATCH, WIDTH) + 1) * scale, None) for _ in range(BATCHES)]
    rows_run.clear()
    start = perf_counter()
    diagnosis = hp.diagnose(hp.Case("stack", model, data, hp.Outputs(0.05)), "fp16", mode="cast")
    seconds, passes = perf_counter() - start, rows_run["rows"] / (modules * BATCHES * BATCH)
    assert diagnosis.plan == hp.Plan("fp16", "cast", [str(modules * 2 // 3)]), diagnosis
    return culprit.__name__, modules, diagnosis.experiments, passes, seconds


if __name__ == "__main__":
    table = [
        measure(size, kind) for kind in (Overflows, Hidden) for size in (25, 50, 100, 200, 400)
    ]
    print(tabulate(table, ["culprit", "modules", "experiments", "passes", "s"], floatfmt=".1f"))

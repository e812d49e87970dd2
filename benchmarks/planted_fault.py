"""Plants an FP16 overflow in a real model, and diagnoses it.

python benchmarks/planted_fault.py en_ewt-ud-test.iob2
"""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import halfproof as hp

GAIN = 2.0**15  # a power of two, so that FP32's results do not change at all


class Undone(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x / GAIN)


def main(data: str, mode: str = "autocast") -> None:
    case = hp.hub_case("dslim/distilbert-NER", data, label_map={"MISC": "O"})
    model = case.build()
    ffn: Any = next(m for name, m in model.named_modules() if name.endswith("layer.3.ffn"))
    with torch.no_grad():
        ffn.lin1.weight *= GAIN
        ffn.lin1.bias *= GAIN
    ffn.activation = Undone(ffn.activation)
    diagnosis = hp.diagnose(replace(case, model=model), "fp16", mode=mode, progress=True)
    print(diagnosis.result, diagnosis, f"{diagnosis.experiments} experiments", sep="\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The code that `Plan.to_python` writes."""

import torch
from torch import nn

from halfproof.candidates.candidate import Candidate, Prepared
from halfproof.lowering.plan import Plan
from halfproof.lowering.ship import prepare_in


class Shipped(Candidate):
    """Runs `source` itself. A model that its `prepare` refuses is a UsageError."""

    def __init__(self, plan: Plan, name: str = "ship.py") -> None:
        self.source = plan.to_python()
        super().__init__(name, plan.precision, prepare_in(self.source))

    def code(self, device: str) -> str:
        return "ship.prepare(model)"

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        super().prepare(model, device)
        return Prepared(model, model)  # it casts its own inputs, or needs them as they are

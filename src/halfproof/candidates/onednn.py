"""hp.optimize."""

import torch
from torch import nn

from halfproof.candidates.backend import Backend
from halfproof.candidates.candidate import Prepared
from halfproof.candidates.code import written
from halfproof.engine.optimize import optimize_in_place
from halfproof.record.rows import PACKED


class Onednn(Backend):
    devices, own_mode, takes_plan = ("cpu",), PACKED, True

    def why_unavailable(self) -> str | None:
        has_it = torch.backends.mkldnn.is_available()
        return None if has_it else "this PyTorch was built without oneDNN."

    def code(self, device: str) -> str:
        plan = f", {written(self.plan)}" if self.plan else ""
        return f'hp.optimize(model, "{self.precision.name}"{plan})'

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        lowering, fallbacks = optimize_in_place(model, self.precision.dtype, self.plan)
        return Prepared(model, model, fallbacks, lowering)

"""Stock PyTorch."""

import torch
from torch import nn

from halfproof.candidates.backend import Backend
from halfproof.candidates.candidate import Prepared
from halfproof.candidates.code import lowered, written
from halfproof.hardware.precision import FP32
from halfproof.lowering.modes import Lowering


class Native(Backend):
    takes_plan = True

    @property
    def is_reference(self) -> bool:
        return self.precision == FP32

    def code(self, device: str) -> str:
        if self.plan:
            return f"{written(self.plan)}.apply(model)"
        return lowered(self.precision, self.mode, device)

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        lowering = Lowering(model.to(device), self.precision.dtype, self.mode)
        if self.plan:
            lowering.lower_every_method()
            lowering.keep(self.plan.keep_fp32, self.plan.fp32_output)
        return Prepared(model, model, lowering=lowering, enter=lowering.in_place_of_forward)

"""torch.compile over the native backend."""

from dataclasses import replace

import torch
from torch import nn

from halfproof.candidates.backend import Backend
from halfproof.candidates.candidate import Prepared
from halfproof.candidates.code import lowered
from halfproof.candidates.native import Native
from halfproof.engine.crf import CRF


class Compile(Backend):
    runs_alone = True

    def code(self, device: str) -> str:
        wrapper = 'torch.compile({}, options={"freezing": True})'
        return lowered(self.precision, self.mode, device, wrapper)

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        # Copies share their code, and past a few compilations of it, it silently runs eager.
        torch.compiler.reset()
        prepared = Native(self.precision, self.mode, self.plan).prepare(model, device)
        for module in model.modules():
            if isinstance(module, CRF):  # its loop would be unrolled anew for each sentence length
                vars(module)["forward"] = torch.compiler.disable(module.forward)
        # Freezing lets the compiler convert and pack the weights once, as the other backends do.
        model.compile(options={"freezing": True})
        return replace(prepared, lowering=None)

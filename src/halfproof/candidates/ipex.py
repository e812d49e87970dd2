"""Intel Extension for PyTorch, whose last release is 2.8."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import nn

from halfproof.candidates.backend import Backend
from halfproof.candidates.candidate import Prepared
from halfproof.candidates.code import lowered
from halfproof.errors import UsageError
from halfproof.lowering.modes import Lowering
from halfproof.record.rows import PACKED


class Ipex(Backend):
    devices, own_mode, emulates = ("cpu",), PACKED, False
    # Importing it replaces operators and autocast rules for good.
    needs_own_process = runs_alone = True

    def why_unavailable(self) -> str | None:
        """Reads only metadata: beside another torch, importing IPEX raises or ends the process."""
        try:
            ipex, ours = (version(name) for name in ("intel_extension_for_pytorch", "torch"))
        except PackageNotFoundError:
            return "IPEX is not installed. It is the extra halfproof[ipex], and needs torch 2.8."
        if ipex.split(".")[:2] != ours.split(".")[:2]:
            return f"IPEX {ipex} works only with the same release of torch, not {ours}."
        return None

    def code(self, device: str) -> str:
        wrapper = f"ipex.optimize({{}}, dtype={self.precision.dtype})"
        return lowered(self.precision, "autocast", device, wrapper)

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        if self.plan:
            raise UsageError("The ipex backend takes no plan: it converts every layer's weights.")
        ipex, dtype = import_module("intel_extension_for_pytorch"), self.precision.dtype
        tuned = Lowering(ipex.optimize(model, dtype=dtype, inplace=True), dtype, "autocast")
        return Prepared(tuned.model, tuned.model, enter=tuned.in_place_of_forward)

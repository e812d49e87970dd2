"""torch.compile over the native backend."""

import torch
from torch import nn

from halfproof.backends import native
from halfproof.crf import CRF
from halfproof.variant import Variant


def prepare(copy: nn.Module, variant: Variant) -> native.Prepared:
    # Copies of a model share their code, and past a few compilations of it, it silently runs eager.
    torch.compiler.reset()
    prepared = native.prepare(copy, variant)
    for module in prepared.model.modules():
        if isinstance(module, CRF):  # its loop would be unrolled anew for each sentence length
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
    # Freezing lets the compiler convert and pack the weights once, as the other backends do.
    prepared.model.compile(options={"freezing": True})
    return prepared

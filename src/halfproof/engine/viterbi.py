"""hp.CRF on the fused decoder in viterbi.cpp."""

from contextlib import suppress

import torch
from torch import Tensor

from halfproof.engine.build import library_problem
from halfproof.engine.crf import CRF
from halfproof.engine.tuned import Tuned, is_dense, is_eager


class FusedCRF(Tuned, CRF):
    @staticmethod
    def why_unavailable(dtype: torch.dtype) -> str | None:
        return library_problem()

    def forward(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_eager() and is_dense(emissions) and not library_problem():
            # The kernel checks the mask itself. If it objects, the plain decoder explains why.
            with suppress(ValueError):
                return torch.ops.halfproof.viterbi.default(
                    emissions,
                    self._mask_for(emissions, mask),
                    self.start,
                    self.transitions,
                    self.end,
                )
        return super().forward(emissions, mask)

"""hp.CRF on the fused decoder in viterbi.cpp."""

import torch
from torch import Tensor

from halfproof.crf import CRF
from halfproof.kernels.build import library_problem
from halfproof.kernels.tuned import Tuned


class FusedCRF(Tuned, CRF):
    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        return library_problem()

    def _viterbi(self, emissions: Tensor, mask: Tensor) -> Tensor:
        if not emissions.is_cpu or library_problem():
            return super()._viterbi(emissions, mask)
        scores = (parameter.detach() for parameter in self._parameters_in_fp32())
        return torch.ops.halfproof.viterbi(emissions, mask.sum(1), *scores)

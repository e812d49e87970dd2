"""nn.Linear on weights that oneDNN has packed once."""

from functools import cache

import torch
from torch import Tensor, nn

from halfproof.kernels.tuned import Tuned

# oneDNN picks the weights' layout for a number of rows. This one serves small and large inputs.
_TYPICAL_ROWS = 1024


class PackedLinear(Tuned, nn.Linear):
    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        return _probe(dtype) if torch.backends.mkldnn.enabled else "oneDNN is switched off"

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.usable_dtype(input, self.weight)
        if dtype is None or input.shape[-1:] != (self.in_features,) or not self.out_features:
            return nn.Linear.forward(self, input)
        weight, bias = self.packed(dtype, (self.weight, self.bias), self._pack)
        rows = input.to(dtype).reshape(-1, self.in_features)
        return _multiply(rows, weight, bias).view(*input.shape[:-1], self.out_features)

    def _pack(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias is None else self.bias.to(dtype).contiguous()
        return _reorder(self.weight.to(dtype)), bias


def _reorder(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@cache
def _probe(dtype: torch.dtype) -> str | None:
    ones = torch.ones(2, 2, dtype=dtype, device="cpu")
    try:
        _multiply(ones, _reorder(ones), None)
    except (RuntimeError, AttributeError):
        return f"oneDNN has no {dtype} product on this CPU"
    return None

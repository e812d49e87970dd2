"""nn.Linear on weights that oneDNN has packed once."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from halfproof.kernels.panels import panels_obstacle, to_panels
from halfproof.kernels.tuned import Tuned

if TYPE_CHECKING:
    from halfproof.ops.tuning import LayerTuning

# oneDNN picks the weights' layout for a number of rows. This one serves small and large inputs.
_TYPICAL_ROWS = 1024
# Up to this many weights, linear.cpp wins: setting up oneDNN's primitive takes up to 0.2 ms a call.
_SMALL_WEIGHT = 256 * 256


class PackedLinear(Tuned, nn.Linear):
    tuning: "LayerTuning | None" = None  # set by hp.optimize, before the first call

    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        if not torch.backends.mkldnn.enabled:
            return "oneDNN is switched off"
        panels_obstacle(dtype)  # so that its build and self-check are not part of a later call
        return _probe(dtype)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.usable_dtype(input, self.weight)
        if dtype is None or input.dim() < 2 or input.shape[-1] != self.in_features:
            return nn.Linear.forward(self, input)
        return self.packed(dtype, self._pack)(input)

    def _pack(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        untuned = self._pack_untuned(dtype)
        if self.tuning is None:
            return untuned
        return self.tuning.follow(self.weight.to(dtype), self.bias, untuned)

    def _pack_untuned(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        weight = self.weight.to(dtype)
        if weight.numel() <= _SMALL_WEIGHT and not panels_obstacle(dtype):
            panels = to_panels(weight)
            offsets = self.weight.new_zeros(len(weight)) if self.bias is None else self.bias.clone()
            return lambda x: torch.ops.halfproof.linear.default(x, panels, offsets)
        weight = _reorder(weight)
        bias = None if self.bias is None else self.bias.to(dtype).contiguous()
        return lambda x: _multiply(x.to(dtype), weight, bias)


def _reorder(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


@cache
def _probe(dtype: torch.dtype) -> str | None:
    ones = torch.ones(2, 2, dtype=dtype, device="cpu")
    try:
        _multiply(ones, _reorder(ones), None)
    except (RuntimeError, AttributeError):
        return f"oneDNN has no {dtype} product on this CPU"
    return None

"""nn.Linear on weights that oneDNN has packed once."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from halfproof.kernels.panels import panels_obstacle, to_panels
from halfproof.kernels.tuned import Tuned, is_plain

if TYPE_CHECKING:
    from halfproof.ops.tuning import LayerTuning

Way = Literal["panels", "onednn-packed", "blas"]

# oneDNN picks the weights' layout for a number of rows. This one serves small and large inputs.
_TYPICAL_ROWS = 1024
# Up to this many weights, linear.cpp wins: setting up oneDNN's primitive takes up to 0.2 ms a call.
_SMALL_WEIGHT = 256 * 256
# With the tiles in tiles.h, it wins up to 1 MB of FP32 weights.
_TILED_WEIGHT = 256 * 1024
# linear.cpp keeps 64 input rows and 64 weight rows in L2. Past 1 MB it took 1.7x as long on a Xeon.
_LONGEST_ROW = 2**20 // 128  # bytes


class PackedLinear(Tuned, nn.Linear):
    tuning: "LayerTuning | None" = None  # set by hp.optimize, before the first call
    may_fuse, defers = True, False  # what fusion.py has learnt about this layer

    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        if not torch.backends.mkldnn.enabled:
            return "oneDNN is switched off"
        panels_obstacle(dtype)  # so that its build and self-check are not part of a later call
        return _probe(dtype)

    def forward(self, input: Tensor) -> Tensor:
        if has_torch_function_unary(input):  # lets fusion.py see this as one call
            return handle_torch_function(PackedLinear.forward, (input,), self, input)
        dtype = self.dtype_for(input)
        return nn.Linear.forward(self, input) if dtype is None else self.multiply(input, dtype)

    def dtype_for(self, x: Tensor) -> torch.dtype | None:
        dtype = self.usable_dtype(x, self.weight)
        return dtype if dtype and x.dim() > 1 and x.shape[-1] == self.in_features else None

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.packed(dtype, self._plain)(x)

    def multiply_then_gelu(self, x: Tensor, dtype: torch.dtype, form: str) -> Tensor | None:
        """`form` is F.gelu's `approximate`. None if the two are better left apart."""
        if form not in ("none", "tanh"):
            return None
        way = self._way(dtype)
        if way == "onednn-packed":
            return _multiply(x.to(dtype), *self.packed(dtype, self._for_primitive), "gelu", form)
        if way == "blas" or not _tiles_win(dtype):
            return None
        panels, bias = self.packed(dtype, self._for_panels)
        return torch.ops.halfproof.linear_gelu.default(x, panels, bias, form == "tanh")

    def multiply_then_add(self, x: Tensor, dtype: torch.dtype, residual: Tensor) -> Tensor | None:
        fits = is_plain(residual, dtype) and residual.shape == (*x.shape[:-1], self.out_features)
        fits = fits and residual.is_contiguous()  # or the stock sum would have other strides
        fits = fits and self.in_features * dtype.itemsize <= _LONGEST_ROW
        # linear.cpp matches oneDNN's blocking on AVX-512. It is untried on AMX, which needs more.
        way = self._way(dtype)
        wins = way == "panels" or (way == "onednn-packed" and not _has_amx())
        if not (fits and wins) or panels_obstacle(dtype):
            return None
        panels, bias = self.packed(dtype, self._for_panels)
        return torch.ops.halfproof.linear.default(x, panels, bias, residual)

    def _way(self, dtype: torch.dtype) -> Way:
        return untuned_way(self.out_features, self.in_features, dtype)

    def _plain(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        untuned = self._untuned(dtype)
        if self.tuning is None:
            return untuned
        return self.tuning.follow(self.weight.to(dtype), self.bias, untuned)

    def _untuned(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        way = self._way(dtype)
        if way == "blas":
            stock = self.weight, self.bias  # holding self would make a reference cycle
            return lambda x: F.linear(x.to(dtype), *stock)
        if way == "panels" and not panels_obstacle(dtype):
            panels, offsets = self.packed(dtype, self._for_panels)
            return lambda x: torch.ops.halfproof.linear.default(x, panels, offsets)
        weight, bias = self.packed(dtype, self._for_primitive)
        return lambda x: _multiply(x.to(dtype), weight, bias)

    def _for_panels(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        bias = self.weight.new_zeros(self.out_features) if self.bias is None else self.bias.clone()
        return to_panels(self.weight.to(dtype)), bias

    def _for_primitive(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias is None else self.bias.to(dtype).contiguous()
        return _reorder(self.weight.to(dtype)), bias


def untuned_way(outputs: int, inputs: int, dtype: torch.dtype) -> Way:
    """What `halfproof tune` calls the way that such a layer runs without a tuning file."""
    if outputs * inputs <= (_TILED_WEIGHT if _tiles_win(dtype) else _SMALL_WEIGHT):
        return "panels"
    return "blas" if dtype == torch.float32 and _blas_wins() else "onednn-packed"


def _tiles_win(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and not panels_obstacle(dtype) and _has_fast_tiles()


@cache
def _has_fast_tiles() -> bool:
    return bool(torch.ops.halfproof.tiles_win())


def _reorder(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def _multiply(
    rows: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none", form: str = ""
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, then, [], form)


@cache
def _blas_wins() -> bool:
    """On AVX2 oneDNN's large FP32 products are no faster than MKL's, and its GELU is slower."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@cache
def _has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


@cache
def _probe(dtype: torch.dtype) -> str | None:
    ones = torch.ones(2, 2, dtype=dtype, device="cpu")
    try:
        _multiply(ones, _reorder(ones), None)
    except (RuntimeError, AttributeError):
        return f"oneDNN has no {dtype} product on this CPU"
    return None

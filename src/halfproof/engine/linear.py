"""nn.Linear on weights that oneDNN has packed once."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from math import inf
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfproof.engine.panels import to_panels, why_no_onednn, why_no_panels
from halfproof.engine.tuned import Tuned, is_plain

if TYPE_CHECKING:
    from halfproof.engine.tuning import LayerTuning

Untuned = Literal["panels", "onednn-packed", "blas"]

# oneDNN picks the weights' layout for a number of rows. This one serves small and large inputs.
_TYPICAL_ROWS = 1024
# For so few, setting up oneDNN's primitive, or MKL's packing, is much of the time.
_FEW_ROWS = 64
# Up to this many weights, linear.cpp wins: setting up oneDNN's primitive takes up to 0.2 ms a call.
_SMALL_WEIGHT = 256 * 256
# With the tiles in tiles.h, it wins up to 1 MB of FP32 weights.
_TILED_WEIGHT = 256 * 1024
# linear.cpp keeps 64 input rows and 64 weight rows in L2. Past 1 MB it took 1.7x as long on a Xeon.
_LONGEST_ROW = 2**20 // 128  # bytes


class PackedLinear(Tuned):
    stock_forward = staticmethod(nn.Linear.forward)
    tuning: "Mapping[tuple[int, int], LayerTuning]" = MappingProxyType({})  # by the weight's shape

    @staticmethod
    def why_unavailable(dtype: torch.dtype) -> str | None:
        if why := why_no_onednn():
            return why
        why_no_panels(dtype)  # so that its build and self-check are not part of a later call
        return _probe(dtype)

    def stock_weights(self) -> Sequence[Tensor]:
        module = self.module
        own = module._parameters  # nn.Module's own look-up takes ten times as long
        if "weight" in own and "bias" in own and _has_no_such_attribute(module):
            weight, bias = own["weight"], own["bias"]
        else:
            weight, bias = module.weight, module.bias
        return (weight,) if bias is None else (weight, bias)

    def forward(self, input: Tensor) -> Tensor | None:
        packed = self.packed_for(input)
        return None if packed is None else packed.multiply(input)

    def packed_for(self, x: Tensor) -> "PackedWeights | None":
        """None if the stock operator has to run."""
        with torch._C.DisableTorchFunction():  # or each look at a tensor is a call into a mode
            packed = self.packed(x, self._pack)
            fits = packed and len(shape := x.shape) > 1 and shape[-1] == packed.inputs
            return packed if fits else None

    def _pack(
        self, dtype: torch.dtype, weight: Tensor, bias: Tensor | None = None
    ) -> "PackedWeights | None":
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        outputs, inputs = weight.shape
        return PackedWeights(weight, bias, dtype, self.tuning.get((outputs, inputs)))


def _has_no_such_attribute(module: nn.Module) -> bool:
    """One of the class or the instance would hide a parameter."""
    attributes = module.__dict__
    return type(module) is nn.Linear and "weight" not in attributes and "bias" not in attributes


class PackedWeights:
    """One state of a layer's weights, in each layout that its matmuls turn out to need."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, tuning: "LayerTuning | None"
    ) -> None:
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.outputs, self.inputs = weight.shape
        self.algorithm = untuned_algorithm(self.outputs, self.inputs, dtype)
        self._has_panels = not why_no_panels(dtype)
        self._suits_panels = _suits_panels(self.inputs, dtype)
        self._tuned = tuning.follow(*self._copies()) if tuning else None

    def multiply(self, x: Tensor) -> Tensor:
        if self._tuned and (y := self._tuned(x)) is not None:
            return y
        if self._runs_on_panels(x):
            return _kernels().linear(x, *self._for_panels)
        if self.algorithm == "blas":
            return F.linear(x, self.weight, self.bias)
        return _multiply(x.to(self.dtype), *self._for_primitive)

    def multiply_then_gelu(self, x: Tensor, form: str) -> Tensor | None:
        """`form` is F.gelu's `approximate`. None if the two are better left apart."""
        if self._runs_on_panels(x):
            return _kernels().linear_gelu(x, *self._for_panels, form == "tanh")
        if self.algorithm != "onednn-packed":
            return None
        return _multiply(x.to(self.dtype), *self._for_primitive, "gelu", form)

    def multiply_then_add(self, x: Tensor, residual: Tensor) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            fits = (
                is_plain(residual, self.dtype)
                and residual.shape == (*x.shape[:-1], self.outputs)
                and residual.is_contiguous()  # or the stock sum would have other strides
            )
        # linear.cpp matches oneDNN's blocking on AVX-512, and adds for free.
        matches = self.algorithm == "onednn-packed" and self._suits_panels
        if not (fits and (matches or self._runs_on_panels(x))):
            return None
        return _kernels().linear(x, *self._for_panels, residual)

    def _runs_on_panels(self, x: Tensor) -> bool:
        if self.algorithm == "panels":
            return self._has_panels
        with torch._C.DisableTorchFunction():
            return self._suits_panels and x.numel() <= _FEW_ROWS * self.inputs

    @cached_property
    def _for_panels(self) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight.detach(), self.bias
        offsets = weight.new_zeros(self.outputs) if bias is None else bias.detach().clone()
        return to_panels(weight.to(self.dtype)), offsets

    @cached_property
    def _for_primitive(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._copies()
        return _reorder(weight), bias

    def _copies(self) -> tuple[Tensor, Tensor | None]:
        """oneDNN asks for its operands' memory as if to write to it, which would count as one."""
        weight, bias = self.weight, self.bias
        return (
            weight.detach().to(self.dtype, copy=True),
            None if bias is None else bias.detach().to(self.dtype, copy=True),
        )


def _suits_panels(inputs: int, dtype: torch.dtype) -> bool:
    """For a layer that is not small. They are untried on AMX, which needs more blocking."""
    is_shallow = inputs * dtype.itemsize <= _LONGEST_ROW or _tiles_win(dtype)
    return is_shallow and not why_no_panels(dtype) and not _has_amx()


def untuned_algorithm(outputs: int, inputs: int, dtype: torch.dtype, rows: float = inf) -> Untuned:
    """The algorithm that such a layer runs without a tuning file."""
    if rows <= _FEW_ROWS and _suits_panels(inputs, dtype):
        return "panels"
    if _tiles_win(dtype) and _blas_wins():  # on AVX2 they beat both libraries at any size
        return "panels"
    if outputs * inputs <= (_TILED_WEIGHT if _tiles_win(dtype) else _SMALL_WEIGHT):
        return "panels"
    return "blas" if dtype == torch.float32 and _blas_wins() else "onednn-packed"


@cache
def _kernels() -> SimpleNamespace:
    """Without torch.ops' layers of Python. They exist only once the library is loaded."""
    ops = torch.ops.halfproof
    return SimpleNamespace(linear=ops.linear.default._op, linear_gelu=ops.linear_gelu.default._op)


def _tiles_win(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and not why_no_panels(dtype) and _has_fast_tiles()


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
    """On AVX2 oneDNN's large FP32 matmuls are no faster than MKL's, and its GELU is slower."""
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
        return f"oneDNN has no {dtype} matmul on this CPU"
    return None

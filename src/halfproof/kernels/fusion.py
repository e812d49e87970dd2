"""Fuses across calls in a model's own code, with no tracing and no list of known classes.

While an optimized model runs, every torch call passes through `_Watcher`. When a linear layer's
output goes straight into a GELU or a residual sum, that is computed as one kernel, and the layer
is marked. From then on a marked layer returns a placeholder, and its product is left to the fused
kernel. If anything else touches the placeholder, it is first filled in and the mark withdrawn.
Its values are NaN until then, so code that bypasses torch cannot quietly get a wrong result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from halfproof.backends.forwards import Forward
from halfproof.kernels.attention import fused_attention
from halfproof.kernels.linear import PackedLinear
from halfproof.tensors import tensors_in

_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
_WRITES = frozenset(["__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])


class Fusing(Forward):
    """Watching costs a little on every torch call, so it stops if the first pass fuses nothing."""

    worthwhile: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if self.worthwhile is False:
                return self.__wrapped__(*args, **kwargs)
            watcher = _Watcher()
            with watcher:
                outputs = self.__wrapped__(*args, **kwargs)
            watcher.fill(list(watcher.owed))
        self.worthwhile = self.worthwhile or watcher.fused
        return outputs


@dataclass(frozen=True)
class _Product:
    layer: PackedLinear
    x: Tensor
    dtype: torch.dtype


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.fused = False
        self.owed = WeakIdKeyDictionary()  # placeholder -> product, for as long as it is in use
        self._latest: tuple[Tensor, _Product] | None = None  # if the last call was a linear layer

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._latest:
            if (
                func is F.dropout
                and args[0] is self._latest[0]
                and not kwargs.get("training", True)
            ):
                return args[0]
            (output, product), self._latest = self._latest, None
            if (fused := self._fuse(output, product, func, args, kwargs)) is not None:
                if not product.layer.defers:
                    product.layer.forget_packed()  # the unfused layout is no longer needed
                self.fused = product.layer.defers = True
                return fused
            self.fill([output])
        if self.owed:
            self.fill(list(self.owed if _may_write(func, kwargs) else tensors_in((args, kwargs))))

        if func is PackedLinear.forward:
            return self._linear(*args)
        is_attention = func is F.scaled_dot_product_attention
        if is_attention and (attended := fused_attention(*args, **kwargs)) is not None:
            self.fused = True
            return attended
        return func(*args, **kwargs)

    def fill(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if product := self.owed.pop(tensor, None):
                tensor.set_(product.layer.multiply(product.x, product.dtype))
                product.layer.defers = product.layer.may_fuse = False

    def _linear(self, layer: PackedLinear, x: Tensor) -> Tensor:
        dtype = layer.dtype_for(x)
        if dtype is None or not layer.may_fuse or layer.tuning:
            return PackedLinear.forward(layer, x)
        product = _Product(layer, x, dtype)
        if layer.defers:
            output = x.new_full((), torch.nan, dtype=dtype).expand(
                *x.shape[:-1], layer.out_features
            )
            self.owed[output] = product
        else:
            output = layer.multiply(x, dtype)
        self._latest = output, product
        return output

    def _fuse(
        self,
        output: Tensor,
        product: _Product,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Tensor | None:
        layer, x, dtype = product.layer, product.x, product.dtype
        if (
            func is F.gelu
            and len(args) == 1
            and args[0] is output
            and set(kwargs) <= {"approximate"}
        ):
            return layer.multiply_then_gelu(x, dtype, kwargs.get("approximate", "none"))
        if func in _SUMS and len(args) == 2 and not kwargs:
            others = [operand for operand in args if operand is not output]
            if len(others) == 1 and isinstance(others[0], Tensor):
                self.fill(others)
                return layer.multiply_then_add(x, dtype, others[0])
        return None


def _may_write(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """A write might change the input of a product that is still owed."""
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITES or "out" in kwargs or bool(kwargs.get("inplace"))

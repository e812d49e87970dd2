"""Fuses across calls in a model's own code, with no tracing and no list of known classes.

While an optimized model runs, every torch call passes through `_Watcher`. When a linear layer's
output goes straight into a GELU or a residual sum, that is computed as one kernel, and the layer
is marked. From then on a marked layer returns a placeholder, and its product is left to the fused
kernel. If anything else touches the placeholder, it is first filled in and the mark withdrawn.
Its values are NaN until then, so that code which bypasses torch fails loudly if it reads them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from halfproof.backends.forwards import Forward
from halfproof.kernels.attention import fused_attention
from halfproof.kernels.linear import PackedLinear
from halfproof.kernels.tuned import is_dense
from halfproof.tensors import tensors_in

_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
_WRITES = frozenset(["__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"])


class Fusing(Forward):
    """Watching costs a little on every torch call, so it stops if the first pass fuses nothing."""

    worthwhile: bool | None  # None until the first pass

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(module, dtype)
        parts = list(module.modules())
        # Being watched turns off nn.MultiheadAttention's fast path, which should not come and go.
        self.worthwhile = any(isinstance(part, nn.MultiheadAttention) for part in parts) or None
        if any(isinstance(part, torch.jit.ScriptModule) for part in parts):  # its calls are unseen
            self.worthwhile = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if self.worthwhile is False:
                return self.__wrapped__(*args, **kwargs)
            watcher = _Watcher()
            with watcher:
                outputs = self.__wrapped__(*args, **kwargs)
            watcher.finish()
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
            intact = output in self.owed or not _touched_unseen(output)
            if intact and (fused := self._fuse(output, product, func, args, kwargs)) is not None:
                if not product.layer.defers:
                    product.layer.forget_packed()  # the unfused layout is no longer needed
                    product.layer.defers = True
                self.fused = True
                return fused
            self.fill([output])
            product.layer.may_fuse = False  # so later calls skip all this
        if self.owed:
            operands = list(tensors_in((args, kwargs)))
            self.fill(operands)
            if _may_write(func, kwargs):
                self.fill([key for key, owed in self.owed.items() if _overlaps(owed.x, operands)])

        if func is PackedLinear.forward:
            return self._linear(*args)
        is_attention = func is F.scaled_dot_product_attention
        if is_attention and (attended := fused_attention(*args, **kwargs)) is not None:
            self.fused = True
            return attended
        return func(*args, **kwargs)

    def finish(self) -> None:
        if self._latest:
            self._latest[1].layer.may_fuse = False
        self.fill(list(self.owed))

    def fill(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if product := self.owed.pop(tensor, None):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.set_(product.layer.multiply(product.x, product.dtype))
                product.layer.defers = product.layer.may_fuse = False

    def _linear(self, layer: PackedLinear, x: Tensor) -> Tensor:
        dtype = layer.dtype_for(x)
        if dtype is None or not layer.may_fuse:
            return PackedLinear.forward(layer, x)
        product = _Product(layer, x, dtype)
        if layer.defers:
            output = x.new_full((), torch.nan, dtype=dtype).expand(
                *x.shape[:-1], layer.out_features
            )
            self.owed[output] = product
        else:
            with torch.inference_mode(False), torch.no_grad():  # so that it counts its writes
                output = layer.multiply(x, dtype).clone()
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


def _touched_unseen(output: Tensor) -> bool:
    """Whether something that bypasses torch has written to it, or holds its storage."""
    storage = output.untyped_storage()
    return output._version > 0 or torch._C._storage_Use_Count(storage._cdata) > 2


def _overlaps(x: Tensor, operands: Sequence[Tensor]) -> bool:
    address = x.untyped_storage().data_ptr()
    return any(is_dense(each) and each.untyped_storage().data_ptr() == address for each in operands)


def _may_write(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """A write might change the input of a product that is still owed."""
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITES or "out" in kwargs or bool(kwargs.get("inplace"))

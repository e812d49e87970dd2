"""What the tuned modules share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from halfproof.engine.writes import stamp

Packed = TypeVar("Packed")


def ambient_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def is_eager() -> bool:
    """False while calls are traced or transformed, which only the stock operators support."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel that computes in `dtype`, and has no derivative, can take it."""
    return (
        is_dense(x)
        and x.numel() > 0
        and x.dtype in (dtype, torch.float32)
        and not (x.requires_grad and torch.is_grad_enabled())
    )


def is_dense(x: Tensor) -> bool:
    """A subclass's storage may not hold its values, as with PyTorch's own causal masks."""
    is_ordinary = type(x) in (Tensor, nn.Parameter)
    return is_ordinary and x.is_cpu and x.layout == torch.strided and not x.is_nested


class Tuned(nn.Module):
    """A faster forward pass for a stock module. Its parameters, name and hooks stay as they are.

    It computes in autocast's dtype, or FP32 where autocast is off, just as the stock module would.
    So code that switches autocast off for a delicate layer keeps that layer in FP32.
    """

    @staticmethod
    def why_unavailable(dtype: torch.dtype) -> str | None:
        """Why the stock operator has to run in this dtype, if it has to."""
        raise NotImplementedError

    def stock_weights(self) -> Sequence[Tensor]:
        """What it packs, read as the stock module reads it."""
        raise NotImplementedError

    def packed(self, x: Tensor, pack: Callable[..., Packed]) -> Packed | None:
        """`pack(dtype, *weights)`, kept until a weight changes. None if `x` has to run stock."""
        # Pruning and parametrizations compute a new weight for each call.
        if self.training or self._forward_pre_hooks or "parametrizations" in self._modules:
            return None
        dtype = ambient_dtype()
        if not is_plain(x, dtype) or self.why_unavailable(dtype):
            return None
        weights, stamps = self.stock_weights(), []
        for weight in weights:
            if not is_plain(weight, torch.float32) or (latest := stamp(weight)) is None:
                self.__dict__.pop("_packed", None)
                return None
            stamps.append((id(weight), latest))
        remembered = self.__dict__.setdefault("_packed", {})
        entry = remembered.get(dtype)
        if entry is None or entry[0] != stamps:
            entry = remembered[dtype] = stamps, pack(dtype, *weights)
        return entry[1]

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights are opaque and tied to this CPU, so a copy packs its own."""
        return {key: value for key, value in super().__getstate__().items() if key != "_packed"}

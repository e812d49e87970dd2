"""What the tuned modules share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from halfproof.lowering.methods import Method
from halfproof.lowering.writes import stamp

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


class Tuned(Method):
    """A faster `forward` for a stock module. Its class, parameters and hooks stay as they are.

    It computes in autocast's dtype, or FP32 where autocast is off, just as the stock module would.
    So code that switches autocast off for a delicate layer keeps that layer in FP32.
    """

    stock_forward: ClassVar[Callable[..., Any]]
    module: Any

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "forward")
        self._packed: dict[torch.dtype, tuple[list[Any], Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.forward(*args, **kwargs) if self.applies() else None
        return self.call_wrapped(args, kwargs) if outputs is None else outputs

    def applies(self) -> bool:
        """The module's class may have been swapped or patched since."""
        return is_eager() and type(self.module).forward is self.stock_forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """None if the stock module has to run."""
        raise NotImplementedError

    @staticmethod
    def why_unavailable(dtype: torch.dtype) -> str | None:
        """Why the stock operator has to run in this dtype, if it has to."""
        raise NotImplementedError

    def stock_weights(self) -> Sequence[Tensor]:
        """What it packs, read as the stock module reads it."""
        raise NotImplementedError

    def packed(self, x: Tensor, pack: Callable[..., Packed]) -> Packed | None:
        """`pack(dtype, *weights)`, kept until a weight changes. None if `x` has to run stock."""
        module = self.module
        # Pruning and parametrizations compute a new weight for each call.
        if module.training or module._forward_pre_hooks or "parametrizations" in module._modules:
            return None
        dtype = ambient_dtype()
        if not is_plain(x, dtype) or self.why_unavailable(dtype):
            return None
        weights, stamps = self.stock_weights(), []
        for weight in weights:
            if not is_plain(weight, torch.float32) or (latest := stamp(weight)) is None:
                self._packed = {}
                return None
            stamps.append((id(weight), latest))
        entry = self._packed.get(dtype)
        if entry is None or entry[0] != stamps:
            entry = self._packed[dtype] = stamps, pack(dtype, *weights)
        return entry[1]

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights are opaque and tied to this CPU, so a copy packs its own."""
        return vars(self) | {"_packed": {}}

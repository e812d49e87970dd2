"""What the tuned modules share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Packed = TypeVar("Packed")


def ambient_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel that computes in `dtype` can read it."""
    return is_dense(x) and x.numel() > 0 and x.dtype in (dtype, torch.float32)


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
    def obstacle(dtype: torch.dtype) -> str | None:
        """Why the stock operator has to run in this dtype, if it has to."""
        raise NotImplementedError

    def usable_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype | None:
        """The dtype to run the tuned operator in, or None for the stock one."""
        dtype = ambient_dtype()
        usable = (
            is_plain(x, dtype)
            and is_dense(weight)
            and weight.numel() > 0
            and weight.dtype == torch.float32
            and not self.training
            and self.obstacle(dtype) is None
        )
        return dtype if usable else None

    def packed(self, dtype: torch.dtype, pack: Callable[[torch.dtype], Packed]) -> Packed:
        """`pack(dtype)`, remembered until the weights change, as after `load_state_dict`."""
        weights = [weight for weight in self._parameters.values() if weight is not None]
        stamp = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
        remembered = self.__dict__.setdefault("_packed", {})
        key = dtype, pack.__name__
        if key not in remembered or remembered[key][0] != stamp:
            with torch.no_grad():
                # Holding the storage stops new weights from turning up at the same address.
                remembered[key] = stamp, pack(dtype), [w.untyped_storage() for w in weights]
        return remembered[key][1]

    def forget_packed(self) -> None:
        self.__dict__.pop("_packed", None)

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights are opaque and tied to this CPU, so a copy packs its own."""
        return {key: value for key, value in super().__getstate__().items() if key != "_packed"}

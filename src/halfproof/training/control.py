"""The control: FP32 with the rounding of a healthy 16-bit loop, and none of its faults.

Its distance from plain FP32 is how far rounding alone moves this loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halfproof.hardware.precision import PRECISIONS
from halfproof.tensors import is_plain
from halfproof.training.audit import MATMULS, LoopMode
from halfproof.training.errors import RunErrors
from halfproof.training.history import RunHistory, local

_KEPT_IN_FP32 = "logsumexp"  # by attention's kernels, in any precision


class Control(LoopMode):
    """Rounds what goes into and comes out of each matmul, forwards and backwards.

    That takes in the data, the activations, the gradients and every weight, frozen or not. It keeps
    FP32's range, since an overflow or an underflow is a fault.
    """

    def __init__(self, low: RunHistory, errors: RunErrors, attempt: int) -> None:
        """The first attempt rounds as `low` did. Each later one rounds to another grid."""
        super().__init__()
        self._grid = (1 + attempt / 7) * 2 / torch.finfo(PRECISIONS[low.precision].dtype).eps
        self._rounded_weights = {  # the dtype of each, by its position
            position: parameter.dtype
            for position, parameter in enumerate(low.parameters)
            if parameter.name in errors.tensors and errors.tensors[parameter.name].is_16_bit
        }
        self._generator = torch.Generator().manual_seed(attempt)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not isinstance(func, torch._ops.OpOverload) or func._schema.name not in MATMULS:
            return func(*args, **(kwargs or {}))
        operands = []
        for declared, value in zip(func._schema.arguments, args, strict=False):
            is_kept = declared.name == _KEPT_IN_FP32 or declared.is_write
            operands.append(value if is_kept else tree_map_only(Tensor, self._rounded, value))
        result = func(*operands, **(kwargs or {}))
        outputs = result if isinstance(result, tuple) else (result,)
        for declared, output in zip(func._schema.returns, outputs, strict=False):
            if declared.name != _KEPT_IN_FP32 and _is_fp32(output):
                output.copy_(self._rounded(output))
        return result

    def _rounded(self, tensor: Tensor) -> Tensor:
        if not _is_fp32(tensor):
            return tensor
        mantissa, _ = torch.frexp(tensor)
        rounded = tensor * ((mantissa * self._grid).round() / (mantissa * self._grid))
        return torch.where(rounded.isfinite(), rounded, tensor)  # zeros and masks stay as they are

    def round_weight(self, position: int, parameter: Tensor) -> None:
        """Call it after a step. A weight that was kept in 16 bits is rounded up or down at random.

        That is the noisiest way to store it that loses no part of the steps on average.
        """
        if position not in self._rounded_weights:
            return
        weights = local(parameter)
        _, exponent = torch.frexp(weights)
        gap = torch.exp2(exponent - 1) * torch.finfo(self._rounded_weights[position]).eps
        dice = torch.rand(weights.shape, generator=self._generator, device="cpu").to(weights.device)
        weights.copy_((weights / gap + dice).floor() * gap)


def _is_fp32(value: object) -> bool:
    return is_plain(value) and value.dtype == torch.float32
